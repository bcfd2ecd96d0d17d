"""Reading a dataset's image for a network."""

from __future__ import annotations

from typing import NamedTuple

from xrayprep.dataset import Sample, digest_of
from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.images import Pixels
from xrayprep.loading import decode_sample, non_finite, sample_bytes
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.preprocessing import Prepared, prepare_frame


class LoadedImage(NamedTuple):
    """An image as read and as prepared, the hash of its file, and any warnings about it.

    It is `enhanced` if it was so before it was read. With `doubts`, it cannot be judged, whatever
    is found in it.
    """

    sample: Sample
    pixels: Pixels
    prepared: Prepared
    digest: str
    findings: list[Finding]
    enhanced: bool = False
    doubts: tuple[str, ...] = ()


def load_image(
    sample: Sample,
    preprocessing: Preprocessing,
    encoding: str | None,
    *,
    enhanced: bool = False,
    training: TrainingInfo | None = None,
    data: bytes | None = None,
) -> LoadedImage:
    """Read and prepare a sample's image, or raise `FileError`. See `prepare_frame`.

    `data` are the file's bytes, if the caller has them already.
    """
    data = sample_bytes(sample, encoding) if data is None else data
    pixels, header = decode_sample(sample, data)
    enhanced = enhanced or header.recipe is not None
    try:
        prepared, was_enhanced = prepare_frame(
            pixels, preprocessing, training or TrainingInfo(), enhanced=enhanced
        )
    except ValueError as error:
        message = f"cannot treat it as the training images were: {error}"
        raise FileError(finding("image-unreadable", sample.path, message)) from error
    if training and training.corrected and not (was_enhanced or sample.header.correction):
        message = "the model was trained on corrected frames, and this one has no calibration"
        fix = "Give today's --dark and --flat; if the camera corrects, a --dark frame of zeros."
        raise FileError(Finding("image-unreadable", "error", str(sample.path), message, fix))
    findings = non_finite(pixels, sample.path)
    message = ""
    if was_enhanced and not enhanced:
        message = "it names no recipe, but looks enhanced; it is used as it is"
    elif header.recipe is not None and not preprocessing.expects(header.recipe):
        how = "another recipe" if preprocessing.enhancement else "raw images"
        message = f"it is enhanced, but the model was trained with {how}; it is used as it is"
    if message:
        fix = "Give the raw image instead."
        findings.append(Finding("already-enhanced", "warning", str(sample.path), message, fix))
    return LoadedImage(sample, pixels, prepared, digest_of(data), findings, was_enhanced)
