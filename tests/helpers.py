"""Small pictures and label files, written without xrayprep."""

import json
from pathlib import Path

import cv2
import numpy as np
import tifffile


def texture(seed=0, w=96, h=64, dtype=np.uint16):
    """A smooth scene with noise of its own; 12 bits unless `dtype` is uint8."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.random((4, 5)), (w, h), interpolation=cv2.INTER_CUBIC)
    scene = np.clip(0.25 + 0.5 * smooth + rng.normal(0, 0.03, (h, w)), 0, 1)
    return (scene * (255 if dtype == np.uint8 else 4095)).round().astype(dtype)


def save(path, pixels, **tiff_options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".tif", ".tiff"):
        tifffile.imwrite(path, pixels, **tiff_options)
    else:
        path.write_bytes(cv2.imencode(path.suffix.lower(), pixels)[1])
    return path


def opened(path):
    path = Path(path)
    if path.suffix.lower() in (".tif", ".tiff"):
        return tifffile.imread(path)
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def shape(label="pore", kind="rectangle", points=((10, 10), (14, 14)), **keys):
    points = [list(point) for point in points]
    return {
        "label": label,
        "points": points,
        "group_id": None,
        "shape_type": kind,
        "flags": {},
    } | keys


def write_labelme(path, image_path, shapes, size=(96, 64), **keys):
    content = {
        "version": "5.5.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": str(image_path),
        "imageData": None,
        "imageHeight": size[1],
        "imageWidth": size[0],
    }
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | keys, ensure_ascii=False, indent=2), encoding="utf-8")
    return path


def labelled(path, seed=0, shapes=None, size=(96, 64)):
    """An image with a LabelMe file beside it; one pore unless `shapes` says otherwise."""
    path = Path(path)
    dtype = np.uint16 if path.suffix in (".tif", ".png") else np.uint8
    save(path, texture(seed, *size, dtype))
    write_labelme(
        path.with_suffix(".json"), path.name, [shape()] if shapes is None else shapes, size
    )
    return path


def parts(folder, count=10, classes=("crack", "pore")):
    """Distinct labelled images; every fifth is sound."""
    for number in range(count):
        shapes = [] if number % 5 == 4 else [shape(classes[number % len(classes)])]
        labelled(Path(folder) / f"part{number:02}.tif", number, shapes)
    return Path(folder)


def contents(folder):
    """Every visible file's bytes, by relative path."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
