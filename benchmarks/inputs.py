"""Make the inputs of `speed.py` and `scale.py`.

Usage: python benchmarks/inputs.py FOLDER KIND ARGUMENT...
"""

import base64
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np

import xrayprep
from xrayprep.images import encode_image

CLASSES = ("crack", "inclusion", "pore", "shrinkage")
VERTICES = 12
SMALL_SIDE = 64
NOISE = 1.0  # in 8-bit grey levels


def wheels(folder, count):
    """Simulated 16-bit wheels of 2048×2048, with LabelMe files."""
    xrayprep.simulate(folder, count=int(count))


def enhanced(folder, source):
    """The wheels as JPEGs."""
    xrayprep.enhance(source, folder)


def unlabelled(folder, source):
    """The JPEGs of a source without their labels."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.json", "*.jsonl"))


def masks(folder, source):
    """The images of a source with their labels as masks, and without our manifest."""
    xrayprep.convert(source, folder, to="masks")
    (folder / "xrayprep-manifest.jsonl").unlink()


def polygons(folder, source, count, embed=""):
    """LabelMe files of five polygons, each beside a hard link to a wheel that it may embed."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    images = itertools.cycle(sorted(Path(source).glob("*.tif")))
    for number, image in zip(range(int(count)), images, strict=False):
        path = folder / f"{number:04}.tif"
        os.link(image, path)
        data = base64.b64encode(image.read_bytes()).decode() if embed else None
        _label(path, _shapes(rng, 5, 2048, 40), 2048, data, indent=2)


def small(folder, count):
    """Distinct 8-bit PNGs of 64×64 with ten polygons each."""
    rng = np.random.default_rng(0)
    for number in range(int(count)):
        path = _place(folder, number, int(count), ".png")
        scene = cv2.resize(rng.uniform(60, 190, (4, 4)), (SMALL_SIDE, SMALL_SIDE))
        noisy = scene + 6 * rng.standard_normal(scene.shape, np.float32)
        path.write_bytes(encode_image(noisy.clip(0, 255).astype(np.uint8), ".png"))
        _label(path, _shapes(rng, 10, SMALL_SIDE, 6, vertices=6), SMALL_SIDE)


def exposures(folder, source, count, bits):
    """The wheels exposed again and again: smoothed, then given noise of their own each time."""
    rng = np.random.default_rng(0)
    step, depth = {"8": (1, cv2.CV_8U), "16": (256, cv2.CV_16U)}[bits]
    # Rows that start anywhere in one long run cost far less than new random numbers.
    noise = NOISE * step * rng.standard_normal(2**23, np.float32)
    noise_rows = np.lib.stride_tricks.sliding_window_view(noise, 2048)
    samples = xrayprep.load(source).samples
    for index, sample in enumerate(samples[: int(count)]):
        smooth = cv2.GaussianBlur(xrayprep.sample_pixels(sample).astype(np.float32), (0, 0), 3)
        scene = cv2.normalize(smooth, None, 10 * step, 245 * step, cv2.NORM_MINMAX)
        shapes = json.loads(sample.label_path.read_text())["shapes"]
        for number in range(index, int(count), len(samples)):
            path = _place(folder, number, int(count), ".tif")
            rows = noise_rows[rng.integers(len(noise_rows), size=2048)]
            path.write_bytes(encode_image(cv2.add(scene, rows, dtype=depth), ".tif"))
            _label(path, shapes, 2048)


def huge(folder, source, side):
    """One wheel, enlarged, with new noise."""
    folder.mkdir()
    pixels = xrayprep.read_image(min(Path(source).glob("*.tif"))).pixels
    pixels = cv2.resize(pixels, (int(side), int(side)))
    rng = np.random.default_rng(0)
    for rows in np.array_split(pixels, 100):
        cv2.add(rows, rng.integers(100, size=rows.shape, dtype=np.uint16), rows)
    (folder / "wheel.tif").write_bytes(encode_image(pixels, ".tif"))


def _place(folder, number, count, suffix):
    """Each tenth of a set has a folder, so that `0` is the same set at a tenth of the size."""
    path = folder / str(10 * number // count) / f"{number:06}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _shapes(rng, count, side, radius, vertices=VERTICES):
    """Star-shaped polygons inside the image, with all the digits that LabelMe writes."""
    angles = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    centres = rng.uniform(radius, side - radius, (count, 1, 2))
    rings = centres + rays * rng.uniform(radius / 2, radius, (count, vertices, 1))
    return [
        {
            "label": CLASSES[kind],
            "points": ring,
            "group_id": None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
            "mask": None,
        }
        for kind, ring in zip(rng.integers(len(CLASSES), size=count), rings.tolist(), strict=True)
    ]


def _label(image, shapes, side, data=None, indent=None):
    content = {
        "version": "5.5.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image.name,
        "imageData": data,
        "imageHeight": side,
        "imageWidth": side,
    }
    image.with_suffix(".json").write_text(json.dumps(content, indent=indent))


if __name__ == "__main__":
    kinds = (wheels, enhanced, unlabelled, masks, polygons, small, exposures, huge)
    {kind.__name__: kind for kind in kinds}[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
