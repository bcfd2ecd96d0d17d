"""Reading a dataset's image for a network."""

from __future__ import annotations

from typing import NamedTuple

from xrayprep.dataset import Sample, digest_of
from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.images import Pixels
from xrayprep.loading import decode_sample, non_finite, sample_bytes
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.preprocessing import Prepared, prepare_image


class LoadedImage(NamedTuple):
    """An image as read and as prepared, the hash of its file, and any warnings about it.

    With `doubts`, it cannot pass an inspection whatever is found in it.
    """

    sample: Sample
    pixels: Pixels
    prepared: Prepared
    digest: str
    findings: list[Finding]
    doubts: tuple[str, ...] = ()


def load_image(
    sample: Sample, preprocessing: Preprocessing, encoding: str | None, *, enhanced: bool = False
) -> LoadedImage:
    """Read and prepare a sample's image, or raise `FileError`."""
    data = sample_bytes(sample, encoding)
    pixels, header = decode_sample(sample, data)
    try:
        prepared = prepare_image(
            pixels, preprocessing, enhanced=enhanced or header.recipe is not None
        )
    except ValueError as error:
        message = f"cannot treat it as the training images were: {error}"
        raise FileError(finding("image-unreadable", sample.path, message)) from error
    findings = non_finite(pixels, sample.path)
    if header.recipe is not None and not preprocessing.expects(header.recipe):
        how = "another recipe" if preprocessing.enhancement else "raw images"
        message = f"it is enhanced, but the model was trained with {how}; it is used as it is"
        fix = "Give the raw image instead."
        findings.append(Finding("already-enhanced", "warning", str(sample.path), message, fix))
    return LoadedImage(sample, pixels, prepared, digest_of(data), findings)
