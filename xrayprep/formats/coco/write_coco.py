"""Writing COCO files that pycocotools loads and rasterises."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from xrayprep.dataset.model import Annotation, Dataset, Sample
from xrayprep.dataset.packed import PackedDefects
from xrayprep.dataset.regions import areas, outlines, rasterise
from xrayprep.findings import Finding
from xrayprep.formats.coco import rle
from xrayprep.formats.origin import ORIGIN_KEY, Origin, origin_of
from xrayprep.formats.registry import Format, Placed, in_split

FORMAT_VERSION = 1
RESERVED_KEY = "xrayprep_reserved"
"""An image's `__ignore__` and `_background_` shapes. As annotations they would need a class."""

_IMAGES_AT_ONCE = 64


class _Written(msgspec.Struct, gc=False):
    id: int
    image_id: int
    category_id: int
    bbox: Sequence[float]
    area: float
    iscrowd: int
    segmentation: Any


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
    }
    # In batches, so that nothing but the file itself grows with the dataset.
    batches = [
        (at + 1, named[at : at + _IMAGES_AT_ONCE]) for at in range(0, len(named), _IMAGES_AT_ONCE)
    ]
    images = ([_image(n, *pair) for n, pair in enumerate(batch, first)] for first, batch in batches)
    ids = itertools.count(1)
    annotations = (_annotations(first, batch, ids, class_ids) for first, batch in batches)
    file = io.BytesIO()
    file.write(_escaped(msgspec.json.encode(content))[:-1])
    for key, lists in ((b"images", images), (b"annotations", annotations)):
        file.write(b',"%s":[' % key)
        for number, items in enumerate(filter(None, lists)):
            file.write(b"," if number else b"")
            file.write(memoryview(_escaped(msgspec.json.encode(items)))[1:-1])
        file.write(b"]")
    file.write(b"}\n")
    return file.getvalue()


def _annotations(
    first_image: int,
    named: Sequence[tuple[str, Sample]],
    ids: Iterator[int],
    class_ids: dict[str, int],
) -> list[Any]:
    samples = [sample for _, sample in named]
    sizes = iter(
        areas([a for s in samples if type(s.defects) is not PackedDefects for a in s.defects])
    )
    written: list[Any] = []
    for image, sample in enumerate(samples, first_image):
        if isinstance(defects := sample.defects, PackedDefects):
            written += [
                _Written(next(ids), image, class_ids[label], xywh, round(area, 6), 0, (ring,))
                for label, xywh, area, ring in defects.measured()
            ]
            continue
        for each in defects:
            measures = (
                each.xywh,
                round(next(sizes), 6),
                int(each.crowd),
                _segmentation(each, sample),
            )
            own = _Written(next(ids), image, class_ids[each.label], *measures)
            more = ({"difficult": True} if each.difficult else {}) | (each.extra or {})
            written.append(msgspec.structs.asdict(own) | more if more else own)
    return written


def _escaped(data: bytes) -> bytes:
    """Return JSON as ASCII, since pycocotools opens files in the locale's encoding."""
    if data.isascii():
        return data
    return re.sub(r"[^\x00-\x7f]+", lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()


def _image(number: int, file_name: str, sample: Sample) -> dict[str, Any]:
    image: dict[str, Any] = {
        "id": number,
        "file_name": file_name,
        "width": sample.width,
        "height": sample.height,
    }
    if sample.extra:
        image |= sample.extra
    if (origin := origin_of(sample)) != Origin():
        image[ORIGIN_KEY] = origin
    if sample.reserved:
        image[RESERVED_KEY] = encode_reserved(sample)
    return image


def encode_reserved(sample: Sample) -> list[dict[str, Any]]:
    """Return an image's `__ignore__` and `_background_` shapes as `RESERVED_KEY` holds them."""
    return [
        {"label": each.label, "bbox": each.xywh, "segmentation": _segmentation(each, sample)}
        for each in sample.reserved
    ]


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
