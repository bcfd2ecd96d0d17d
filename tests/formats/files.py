"""Label files in each format, written without xrayprep, and ways to look at what was read."""

import base64
import json

import cv2
import numpy as np

from helpers import save, shape, texture, write_labelme
from xrayprep import ReadOptions
from xrayprep.dataset.regions import rasterise
from xrayprep.loading.source import inspect

FORMATS = ("coco", "labelme", "voc", "yolo")
SIZE = (101, 67)


def put(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def image(path, seed=0, size=(100, 50)):
    return save(path, texture(seed, *size, np.uint8))


def png_text(pixels):
    return base64.b64encode(cv2.imencode(".png", pixels)[1]).decode()


def ring_mask():
    mask = np.ones((9, 11), np.uint8)
    mask[3:6, 4:7] = 0
    return mask


def voc_object(name="pore", box=(11, 11, 14, 14), more=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def voc_text(*objects, filename="a.png", size=(100, 50)):
    return (
        f"<annotation><filename>{filename}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"{''.join(objects)}</annotation>"
    )


def coco_text(annotations=({},), names=("a.png",), categories=None, **keys):
    usual = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 4, 4]}
    content = {
        "images": [
            {"id": number, "file_name": name, "width": 100, "height": 50}
            for number, name in enumerate(names, 1)
        ],
        "categories": [{"id": k, "name": v} for k, v in (categories or {1: "pore"}).items()],
        "annotations": [{"id": n} | usual | each for n, each in enumerate(annotations, 1)],
    }
    return json.dumps(content | keys)


def every_shape():
    return [
        shape("pore", "rectangle", [(10, 10), (14, 14)]),
        shape("crack", "polygon", [(20.25, 5.5), (40.125, 8), (31, 22.75)]),
        shape("pore", "circle", [(60, 15), (68, 15)]),
        shape("crack", "line", [(10, 35), (40, 35)]),
        shape("crack", "linestrip", [(10, 55), (25, 50), (40, 57)]),
        shape("pore", "point", [(85, 12)]),
        shape("气孔", "mask", [(50, 30), (60, 38)], mask=png_text(ring_mask())),
        shape("气孔", "oriented_rectangle", [(70, 30), (80, 40), (74, 46), (64, 36)]),
        shape("crack", "polygon", [(50, 50), (60, 50), (55, 62)], group_id=0),
        shape("crack", "polygon", [(80, 52), (95, 52), (95, 63), (82, 60)], group_id=0),
    ]


def split_source(root, shapes):
    """LabelMe files in three splits, with a sound image, a subfolder and a repeated name."""
    layout = {"train/a": shapes, "train/sub/b": shapes[:1], "train/ok": [], "val/a": shapes[1:]}
    for seed, (name, own) in enumerate((layout | {"test/c": shapes[:2]}).items()):
        path = image(root / f"{name}.png", seed, SIZE)
        write_labelme(path.with_suffix(".json"), path.name, own, SIZE)
    return root


def read(source, **options):
    """The dataset with all its findings, whether or not they are errors."""
    return inspect(source, ReadOptions(**options))


def codes(dataset):
    return sorted(item.code for item in dataset.findings)


def messages(result):
    return "\n".join(item.message for item in result.findings)


def boxes(dataset):
    """Labels and boxes by split and name; None for an unlabelled image."""
    return {
        "/".join(filter(None, (sample.split, sample.name))): (
            [(each.label, *(round(n, 5) for n in each.xywh)) for each in sample.defects]
            if sample.labelled
            else None
        )
        for sample in dataset.samples
    }


def mask_of(annotation, size=SIZE):
    left, top, patch = rasterise(annotation)
    whole = np.zeros(size[::-1], bool)
    whole[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return whole


def overlap(first, second):
    first, second = np.asarray(first, bool), np.asarray(second, bool)
    return 1 - (first ^ second).sum() / max((first | second).sum(), 1)
