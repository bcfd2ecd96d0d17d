"""Running a model over many images, one answer at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Generator
from contextlib import ExitStack, closing
from typing import get_args

import numpy as np
from msgspec.structs import replace

from xrayprep.dataset import Dataset
from xrayprep.errors import FileError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src
from xrayprep.images import decode_image, encode_image
from xrayprep.parallel import guarded
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Heatmap
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inspection.acceptance import Limits, Verdict
from xrayprep_detector.inspection.ahead import map_ahead
from xrayprep_detector.inspection.doubts import cap_doubts, failed_exposure
from xrayprep_detector.inspection.intake import Item, arriving, listed
from xrayprep_detector.inspection.measuring import Scale, measured
from xrayprep_detector.inspection.outcome import Outcome as Outcome
from xrayprep_detector.inspection.saving import Known, Look, To, open_saver

_TOLERATED_SCALE = 2
_MOST_DECODERS = 4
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
    kinds = _kinds(to, output, heatmap)
    run, read, scale = run or RunOptions(), read or ReadOptions(), scale or Scale()
    detector = model if isinstance(model, Detector) else Detector.load(model)
    card, threshold = detector.card, detector.threshold(threshold)
    if limits is not None:
        limits.check_classes(card.classes)
    if output is not None:
        check_apart(source, output)
    known = None
    if isinstance(source, str | os.PathLike | Dataset | Collection):
        known = Known(source, listed(source, read))
        items = iter(known.items)
    else:
        items = arriving(source, read)
    # A model that cannot draw heat maps is to say so before anything is written or promised.
    if heatmap or not known:
        _warm_up(detector, heatmap)

    def answer(item: Item, look: Look | Finding) -> Outcome:
        if isinstance(look, Finding):
            verdict = None if limits is None else Verdict("undecided", (look.message,))
            return Outcome(item.path, error=look.message, verdict=verdict, findings=(look,))
        [found] = detector.find([look.seen.prepared])
        spacing, verdict = scale.spacing(look.sample.header), None
        detections = [measured(each, spacing) for each in detector.describe(found, threshold)]
        if limits is not None:
            doubts = (
                *look.doubts,
                *cap_doubts(detector, found, threshold, look.seen.prepared.original),
            )
            verdict = limits.judge(detections, scaled=spacing is not None, doubts=doubts)
        findings = tuple(look.seen.findings)
        return Outcome(item.path, detections, None, spacing, verdict, findings=findings)

    with ExitStack() as stack:
        saver = None
        if output is not None:
            saver = stack.enter_context(open_saver(output, kinds, card.classes, known, read, run))
        looked = guarded(functools.partial(_look, card=card, read=read))
        decoders = run.workers or min(run.runner.count, _MOST_DECODERS)
        looks = map_ahead(lambda item: (item, looked(item)), items, decoders)
        for done, (item, look) in enumerate(stack.enter_context(closing(looks)), 1):
            outcome = answer(item, look)
            if saver and isinstance(look, Finding):
                outcome = saver.save(item, None, outcome)
            elif saver and isinstance(look, Look):
                image = look.seen.prepared
                heat = heatmap and detector.heatmap(image, threshold=threshold, kind=heatmap)
                outcome = saver.save(item, look, outcome, heat)
            yield replace(outcome, sent=item.sent)
            if run.progress and known:
                run.progress("detect", done, len(known.items))


def _kinds(to: To | Collection[To], output: StrPath | None, heatmap: Heatmap | None) -> set[To]:
    kinds: set[To] = {to} if isinstance(to, str) else set(to)
    for kind in kinds - set(choices := get_args(To)):
        raise UsageError(
            f"--to takes {', '.join(choices)}, not {kind!r}{near_match(kind, choices)}"
        )
    if output is None and (kinds or heatmap):
        raise UsageError(
            f"{'--to writes files' if kinds else '--heatmap draws'}, so it needs -o OUT"
        )
    return kinds | {"pictures"} if heatmap or not kinds else kinds


def _warm_up(detector: Detector, heatmap: Heatmap | None) -> None:
    """Pay for imports and compiling now, so that the first part takes no longer than the rest."""
    width, height = detector.card.preprocessing.canvas
    noise = np.random.default_rng(0).integers(4096, size=(height, width), dtype=np.uint16)
    pixels = decode_image(encode_image(noise, ".tif"), "noise", grey=True).pixels
    detector.detect(pixels)
    if heatmap:
        detector.heatmap(detector.prepare(pixels), kind=heatmap)


def _look(item: Item, card: ModelCard, read: ReadOptions) -> Look:
    """Read an image. One that shows nothing is refused, lest it pass as sound."""
    sample = item.sample(read.page)
    seen = load_image(sample, card.preprocessing, read.encoding)
    if not np.fmin.reduce(seen.pixels, None) < np.fmax.reduce(seen.pixels, None):
        blank = finding("image-blank", item.path, "it shows nothing: no two pixels differ")
        raise FileError(replace(blank, severity="error"))
    side = max(seen.prepared.original)
    least, most = card.training.long_sides or (side, side)
    # Tiles keep their scale whatever the image's size.
    resized = card.preprocessing.tiling is None
    if resized and not least / _TOLERATED_SCALE <= side <= most * _TOLERATED_SCALE:
        message = f"it is {side} pixels long, but the training images were {least} to {most}"
        seen.findings.append(finding("scale-differs", item.path, message))
    if failed := failed_exposure(seen.pixels, item.path):
        others = [each for each in seen.findings if each.code != failed.code]
        return Look(sample, seen._replace(findings=[failed, *others]), (failed.message,))
    return Look(sample, seen)
