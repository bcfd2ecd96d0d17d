"""Writing COCO files that pycocotools loads and rasterises."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from xrayprep.dataset.model import Annotation, Dataset, Sample
from xrayprep.dataset.regions import areas, outlines, rasterise
from xrayprep.findings import Finding
from xrayprep.formats.coco import rle
from xrayprep.formats.origin import ORIGIN_KEY, Origin, origin_of
from xrayprep.formats.registry import Format, Placed, in_split

FORMAT_VERSION = 1
RESERVED_KEY = "xrayprep_reserved"
"""An image's `__ignore__` and `_background_` shapes. As annotations they would need a class."""


def place(sample: Sample) -> Placed:
    """Put the image under `images/<split>`."""
    return Placed(sample, f"images/{in_split(sample)}", None)


def index_paths(placed: Sequence[Placed]) -> set[str]:
    """Return the annotation files' paths."""
    return set(map(_file_of, {each.sample.split for each in placed}))


def _file_of(split: str | None) -> str:
    return f"annotations/instances_{split}.json" if split else "annotations/instances.json"


def index_files(placed: Sequence[Placed], dataset: Dataset) -> dict[str, bytes]:
    """Return one annotation file per split, each with the whole class table."""
    files = {}
    for split in dict.fromkeys(each.sample.split for each in placed):
        folder = f"images/{split}" if split else "images"
        named = [
            (each.image.removeprefix(f"{folder}/"), each.sample)
            for each in placed
            if each.sample.split == split
        ]
        files[_file_of(split)] = encode(named, dataset, image_root=f"../{folder}")
    return files


def encode(named: Sequence[tuple[str, Sample]], dataset: Dataset, **own: str) -> bytes:
    """Return a COCO file. Ids of images, annotations and classes all start at 1.

    Args:
        named: Each image's `file_name`, and its sample.
        dataset: Gives the class table, and keys carried over from a COCO source.
        own: Facts for `info.xrayprep`. `image_root` is the folder that the names are relative
            to, from the file's folder.
    """
    carried = dataset.extra or {}
    class_ids = {name: number for number, name in enumerate(dataset.classes, 1)}
    content = {
        "info": {
            "description": "Written by xrayprep",
            **carried.get("info", {}),
            "xrayprep": {"version": FORMAT_VERSION, **own},
        },
        "licenses": carried.get("licenses", []),
        "categories": [
            {"id": number, "name": name, "supercategory": ""}
            | carried.get("categories", {}).get(name, {})
            for name, number in class_ids.items()
        ],
        "images": [_image(number, *pair) for number, pair in enumerate(named, 1)],
        "annotations": list(_annotations([sample for _, sample in named], class_ids)),
    }
    return _escaped(msgspec.json.encode(content)) + b"\n"


def _annotations(samples: Sequence[Sample], class_ids: dict[str, int]) -> Iterator[msgspec.Raw]:
    """Yield each annotation already encoded, so that no dictionary is kept for it."""
    sizes = enumerate(areas([each for sample in samples for each in sample.defects]), 1)
    for image_id, sample in enumerate(samples, 1):
        for annotation, (number, area) in zip(sample.defects, sizes, strict=False):
            content = {
                "id": number,
                "image_id": image_id,
                "category_id": class_ids[annotation.label],
                "bbox": annotation.xywh,
                "area": round(area, 6),
                "iscrowd": int(annotation.crowd),
                "segmentation": _segmentation(annotation, sample),
            }
            if annotation.difficult:
                content["difficult"] = True
            if annotation.extra:
                content |= annotation.extra
            yield msgspec.Raw(msgspec.json.encode(content))


def _escaped(data: bytes) -> bytes:
    """Return JSON as ASCII, since pycocotools opens files in the locale's encoding."""
    if data.isascii():
        return data
    return re.sub(r"[^\x00-\x7f]+", lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()


def _image(number: int, file_name: str, sample: Sample) -> dict[str, Any]:
    image = {"id": number, "file_name": file_name, "width": sample.width, "height": sample.height}
    origin = origin_of(sample)
    reserved = [
        {"label": each.label, "bbox": each.xywh, "segmentation": _segmentation(each, sample)}
        for each in sample.reserved
    ]
    return (
        image
        | (sample.extra or {})
        | ({} if origin == Origin() else {ORIGIN_KEY: origin})
        | ({RESERVED_KEY: reserved} if reserved else {})
    )


def _segmentation(annotation: Annotation, sample: Sample) -> Any:
    shapes = annotation.shapes
    if len(shapes) == 1 and shapes[0].kind == "polygon":
        return (shapes[0].points,)
    if all(shape.mask is None for shape in shapes):
        rings, holes = outlines(annotation)
        if not holes:
            return rings
    counts = rle.encode(*rasterise(annotation), sample.width, sample.height)
    return {"size": [sample.height, sample.width], "counts": counts}


def losses(dataset: Dataset) -> Iterator[Finding]:
    """Yield nothing, since COCO holds every shape and mark."""
    yield from ()


FORMAT = Format("coco", place, losses, index_files=index_files, index_paths=index_paths)
