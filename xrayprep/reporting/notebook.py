"""Samples and datasets as a notebook shows them."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from xrayprep.dataset.model import Annotation, Dataset, Sample, Shape
from xrayprep.dataset.regions import outlines
from xrayprep.drawing import draw_annotations, window
from xrayprep.errors import FileError
from xrayprep.geometry import scale_image
from xrayprep.images.pixels import Pixels
from xrayprep.loading.pixels import sample_pixels
from xrayprep.reporting.previews import data_uri
from xrayprep.reporting.templating import template

_SIDE = 800
_THUMBNAIL_SIDE = 240
_THUMBNAILS = 12
_MAX_ZOOM = 4
_QUALITY = 85


def annotated_png(
    pixels: Pixels,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    *,
    captions: Sequence[str] | None = None,
) -> bytes:
    """Return what `draw_annotations` draws, as a PNG of a size that suits a notebook."""
    return _picture(pixels, annotations, classes, captions, _SIDE, "png")


def sample_png(sample: Sample) -> bytes:
    """Return a sample's image with its defects outlined and named."""
    return annotated_png(sample_pixels(sample), sample.defects, ())


def dataset_html(dataset: Dataset) -> str:
    """Return a dataset's summary, and thumbnails of a few samples from all over it."""
    positions = np.linspace(0, len(dataset) - 1, min(len(dataset), _THUMBNAILS)).round()
    figures: list[tuple[Sample, str | None, str]] = []
    for sample in (dataset[int(position)] for position in positions):
        try:
            pixels = sample_pixels(sample, dataset.encoding)
        except FileError as error:
            figures.append((sample, None, error.finding.message))
            continue
        unnamed = [""] * len(sample.defects)
        jpeg = _picture(pixels, sample.defects, dataset.classes, unnamed, _THUMBNAIL_SIDE, "jpeg")
        figures.append((sample, data_uri(jpeg), sample.summary))
    return template("notebook.html").render(dataset=dataset, figures=figures, side=_THUMBNAIL_SIDE)


def _picture(
    pixels: Pixels,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    captions: Sequence[str] | None,
    side: int,
    format: str,
) -> bytes:
    """Scale an image and then draw on it, so that outlines and names stay legible."""
    height, width = pixels.shape[:2]
    scale = min(side / max(width, height), _MAX_ZOOM)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    scaled = [_scaled(each, scale) for each in annotations]
    drawn = draw_annotations(scale_image(window(pixels), size), scaled, classes, captions=captions)
    file = io.BytesIO()
    Image.fromarray(drawn).save(file, format, quality=_QUALITY, subsampling=0)
    return file.getvalue()


def _scaled(defect: Annotation, scale: float) -> Annotation:
    left, top, right, bottom = (edge * scale for edge in defect.box)
    box = left, top, right, bottom
    rings = (np.multiply(ring, scale).tolist() for ring in outlines(defect)[0])
    shapes = [Shape("rectangle", box)] if defect.box_only else [Shape("polygon", r) for r in rings]
    return Annotation(defect.label, box, tuple(shapes))
