"""Samples and datasets as a notebook shows them."""

from __future__ import annotations

import io
import math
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

_SIDE = 720
_THUMBNAIL_SIDE = 220
_THUMBNAILS = 12
_MAX_ZOOM = 4
_MAX_STRETCH = 3
_MAX_CAPTIONS = 12
_QUALITY = 85


def annotated_png(
    pixels: Pixels,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    *,
    captions: Sequence[str] | None = None,
) -> bytes:
    """Return what `draw_annotations` draws, as a PNG of a size that suits a notebook.

    Where so many captions would hide the image, only each class's first defect has one.
    """
    texts = [each.label for each in annotations] if captions is None else captions
    if len(annotations) > _MAX_CAPTIONS:
        first = {each.label: at for at, each in reversed(list(enumerate(annotations)))}
        texts = [
            text if first[annotations[at].label] == at else "" for at, text in enumerate(texts)
        ]
    return _picture(pixels, annotations, classes, texts, _SIDE, "png")


def _shown_size(width: int, height: int, side: int = _SIDE) -> tuple[int, int]:
    """Return a size with about the area of a square of `side`, so that a long film shows too."""
    scale = min(
        side / math.sqrt(width * height), _MAX_STRETCH * side / max(width, height), _MAX_ZOOM
    )
    return max(1, round(width * scale)), max(1, round(height * scale))


def sample_png(sample: Sample) -> bytes:
    """Return a sample's image with its defects outlined and named."""
    return annotated_png(sample_pixels(sample), sample.defects, ())


def dataset_html(dataset: Dataset) -> str:
    """Return a dataset's summary, and thumbnails of a few samples from all over it."""
    positions = np.linspace(0, len(dataset) - 1, min(len(dataset), _THUMBNAILS)).round()
    figures: list[tuple[Sample, int, str | None, str]] = []
    for sample in (dataset[int(position)] for position in positions):
        width = max(_THUMBNAIL_SIDE, _shown_size(sample.width, sample.height, _THUMBNAIL_SIDE)[0])
        try:
            pixels = sample_pixels(sample, dataset.encoding)
        except FileError as error:
            figures.append((sample, width, None, error.finding.message))
            continue
        unnamed = [""] * len(sample.defects)
        jpeg = _picture(pixels, sample.defects, dataset.classes, unnamed, _THUMBNAIL_SIDE, "jpeg")
        figures.append((sample, width, data_uri(jpeg), sample.summary))
    return template("notebook.html").render(dataset=dataset, figures=figures)


def _picture(
    pixels: Pixels,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    captions: Sequence[str],
    side: int,
    format: str,
) -> bytes:
    """Scale an image and then draw on it, so that outlines and names stay legible."""
    height, width = pixels.shape[:2]
    size = _shown_size(width, height, side)
    scaled = [_scaled(each, max(size) / max(width, height)) for each in annotations]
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
