"""`detect`: running a model over many images, one answer at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Generator
from contextlib import closing, nullcontext

import numpy as np

from xrayprep.dataset import Dataset
from xrayprep.errors import FileError
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src
from xrayprep.images import decode_image, encode_image
from xrayprep.loading import sample_pixels
from xrayprep.parallel import map_ordered
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Heatmap
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage, load_image
from xrayprep_detector.inference.results import DetectionList
from xrayprep_detector.inspection.acceptance import Limits, Verdict
from xrayprep_detector.inspection.checks import cap_doubts, checked
from xrayprep_detector.inspection.inputs import InputFile, list_inputs, stream_inputs
from xrayprep_detector.inspection.measuring import Scale, measured
from xrayprep_detector.inspection.outcome import Outcome
from xrayprep_detector.inspection.saving import To, kinds_to_write, open_saver

_MAX_DECODERS = 4
"""By default. They feed one network, and each holds an image in memory."""


def detect(
    source: Src,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    to: To | Collection[To] = (),
    threshold: float | None = None,
    scale: Scale | None = None,
    limits: Limits | None = None,
    heatmap: Heatmap | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Generator[Outcome, None, None]:
    """Yield an outcome for every image, while the next ones are decoded. A bad one stops nothing.

    Args:
        source: An image, a folder, a list of paths, or a label file that names images; these are
            answered in the order of their paths. Or an iterator of paths, which is drawn on from
            another thread once the model is warm; each is answered without waiting for the next.
        model: A detector, or a model's path.
        output: A folder for the files that `to` names.
        to: `pictures` (the default), `labelme`, `coco` or `csv`, or several of them.
        threshold: The lowest score to report; by default the model's own.
        scale: The pixel size, if it is not only to be read from DICOM files.
        limits: Give each image a verdict; with `Limits()`, any defect rejects it.
        heatmap: Lay a Grad-CAM map of this kind over each picture.
        read: How to read the source.
        run: Workers, progress, and whether files that are not ours may be replaced.

    Raises:
        InputError: There is no image.
        OutputError: Names would collide, or files that are not ours be replaced.
        UsageError: Files were asked for without `output`, or a limit names an unknown class.
    """
    kinds = kinds_to_write(to, output, heatmap)
    run, read, scale = run or RunOptions(), read or ReadOptions(), scale or Scale()
    detector = model if isinstance(model, Detector) else Detector.load(model)
    card, threshold = detector.card, detector.card.threshold_or_own(threshold)
    if limits is not None:
        limits.check_classes(card.classes)
    if output is not None:
        check_apart(source, output)

    # 1. List the images, unless they arrive one by one.
    if isinstance(source, str | os.PathLike | Dataset | Collection):
        listed = list_inputs(source, read)
        files = iter(listed)
    else:
        listed, files = None, stream_inputs(source, read)
    # A model that cannot draw heat maps is to say so before anything is written or promised.
    if heatmap or not listed:
        _warm_up(detector, heatmap)

    # 2. Read, prepare and check each one, on other threads and a little ahead.
    def load(file: InputFile) -> tuple[InputFile, LoadedImage | Finding]:
        try:
            sample = file.sample(read)
            image = load_image(sample, card.preprocessing, read.encoding, training=card.training)
            return file, checked(image, card)
        except FileError as error:
            return file, error.finding

    decoders = run.workers or min(run.runner.count, _MAX_DECODERS)
    with (
        nullcontext()
        if output is None
        else open_saver(output, kinds, card.classes, source, listed, read, run) as saver,
        closing(map_ordered(load, files, workers=decoders, stream=True)) as images,
    ):
        for done, (file, image) in enumerate(images, 1):
            # 3. Find, measure and judge its defects.
            if isinstance(image, Finding):
                outcome = _unread(file, image, limits)
            else:
                outcome = _inspected(file, image, detector, threshold, scale, limits)

            # 4. Write its files, and only then answer.
            if saver and isinstance(image, Finding):
                outcome = saver.withdraw(file, outcome)
            elif saver and isinstance(image, LoadedImage):
                prepared = image.prepared
                heat = heatmap and detector.heatmap(prepared, threshold=threshold, kind=heatmap)
                outcome = saver.save(file, image, outcome, heat)
            yield outcome
            if run.progress and listed:
                run.progress("detect", done, len(listed))


def _inspected(
    file: InputFile,
    image: LoadedImage,
    detector: Detector,
    threshold: float,
    scale: Scale,
    limits: Limits | None,
) -> Outcome:
    [found] = detector.find_by_class([image.prepared])
    spacing, verdict = scale.spacing(image.sample.header), None
    detections = DetectionList(
        (measured(each, spacing) for each in detector.describe(found, threshold)),
        detector.card.classes,
        functools.partial(sample_pixels, image.sample),
    )
    if limits is not None:
        doubts = cap_doubts(detector, found, threshold, image.prepared.original)
        verdict = limits.judge(detections, scaled=spacing is not None, doubts=doubts)
        # What is found in a spoilt frame is no ground for scrapping a part either.
        if image.doubts:
            verdict = Verdict("undecided", (*image.doubts, *verdict.reasons))
    findings = tuple(image.findings)
    return Outcome(file.path, detections, None, spacing, verdict, findings=findings, sent=file.sent)


def _unread(file: InputFile, fault: Finding, limits: Limits | None) -> Outcome:
    verdict = None if limits is None else Verdict("undecided", (fault.message,))
    return Outcome(file.path, None, fault.message, None, verdict, findings=(fault,), sent=file.sent)


def _warm_up(detector: Detector, heatmap: Heatmap | None) -> None:
    """Pay for imports and compiling now, so that the first part takes no longer than the rest."""
    width, height = detector.card.preprocessing.canvas
    noise = np.random.default_rng(0).integers(4096, size=(height, width), dtype=np.uint16)
    pixels = decode_image(encode_image(noise, ".tif"), "noise", grey=True).pixels
    detector.detect(pixels)
    if heatmap:
        detector.heatmap(detector.prepare(pixels), kind=heatmap)
