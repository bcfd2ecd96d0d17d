"""Writing masks as 8-bit grey PNG: 0 is the background, and the classes count from 1."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from xrayprep.dataset.model import RESERVED_LABELS, Annotation, Dataset, Sample
from xrayprep.dataset.regions import rasterise
from xrayprep.dataset.shapes import box_differs
from xrayprep.errors import UsageError
from xrayprep.findings import Finding
from xrayprep.formats.origin import ORIGIN_KEY, Origin, origin_matters, origin_of
from xrayprep.formats.registry import Format, Placed, defects_not_kept, in_split, not_kept

IGNORE, BACKGROUND = RESERVED_LABELS
CLASS_LIST = "class_names.txt"
VOID = 255
"""The value of `__ignore__`, as in Pascal VOC and LabelMe."""


def place(sample: Sample) -> Placed:
    """Put the image under `images/<split>` and its mask under `masks/<split>`."""
    name = in_split(sample)
    return Placed(sample, f"images/{name}", f"masks/{posixpath.splitext(name)[0]}.png")


def label_files(placed: Sequence[Placed], dataset: Dataset) -> Iterator[bytes]:
    """Yield each image's mask; a sound image's is all 0."""
    from PIL import Image, PngImagePlugin

    values = {name: value for value, name in enumerate(dataset.classes, 1)} | {IGNORE: VOID}
    for sample, _, _ in placed:
        pixels = np.zeros((sample.height, sample.width), np.uint8)
        # Small defects go on top, so that a large one does not hide them.
        defects = sorted(sample.defects, key=lambda each: -each.xywh[2] * each.xywh[3])
        for each in (*(each for each in sample.reserved if each.label == IGNORE), *defects):
            left, top, patch = rasterise(each)
            if not patch.any():  # It lies between pixel centres, and must not vanish.
                patch[patch.shape[0] // 2, patch.shape[1] // 2] = True
            window = pixels[top : top + patch.shape[0], left : left + patch.shape[1]]
            window[patch[: window.shape[0], : window.shape[1]]] = values[each.label]
        text, file = PngImagePlugin.PngInfo(), io.BytesIO()
        origin = origin_of(sample) if origin_matters(sample) else Origin()
        text.add_text(ORIGIN_KEY, msgspec.json.encode(origin).decode())
        Image.fromarray(pixels).save(file, "PNG", pnginfo=text, compress_level=3)
        yield file.getvalue()


def index_files(placed: Sequence[Placed], dataset: Dataset) -> dict[str, bytes]:
    """Return the list whose line numbers, from 0, are the pixel values."""
    lines = (" ".join(name.splitlines()).strip() or "_" for name in (BACKGROUND, *dataset.classes))
    return {CLASS_LIST: "".join(f"{line}\n" for line in lines).encode(errors="replace")}


def losses(dataset: Dataset) -> Iterator[Finding]:
    """Yield what masks cannot hold, or raise `UsageError` if there are too many classes."""
    if len(dataset.classes) >= VOID:
        raise UsageError(f"masks hold at most {VOID - 1} classes, not {len(dataset.classes)}")
    yield from defects_not_kept(
        dataset,
        {
            "masks have no boxes, so boxes are filled": lambda each: each.box_only,
            "in a mask each piece is a defect of its own": lambda each: len(each.shapes) > 1,
            "masks take a box from its outline, so one that differs is lost": box_differs,
            "masks have no crowd or difficult mark": lambda each: each.crowd or each.difficult,
        },
    )
    what = "in a mask, defects that touch merge or cover each other"
    yield from not_kept(dataset, lambda sample: _touching(sample.defects), what)
    what = f"masks have no place for `{BACKGROUND}` shapes"
    yield from not_kept(dataset, lambda s: sum(a.label == BACKGROUND for a in s.reserved), what)


def _touching(defects: Sequence[Annotation]) -> int:
    """Count the defects that overlap an earlier one, or touch one of their class."""
    if len(defects) < 2:
        return 0
    import cv2

    patches = [(each.label, *rasterise(each)) for each in defects]
    width = max(left + patch.shape[1] for _, left, _, patch in patches)
    height = max(top + patch.shape[0] for _, _, top, patch in patches)
    painted = np.zeros((height + 2, width + 2), np.uint8)
    values: dict[str, int] = {}
    count = 0
    for label, left, top, patch in patches:
        value, inside = values.setdefault(label, len(values) + 1), np.pad(patch, 1)
        window = painted[top : top + inside.shape[0], left : left + inside.shape[1]]
        around = cv2.dilate(inside.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        count += bool(window[inside].any() or (window[around] == value).any())
        window[inside] = value
    return count


FORMAT = Format(
    "masks", place, losses, label_files, index_files, index_paths=lambda _: {CLASS_LIST}
)
