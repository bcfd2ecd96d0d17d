"""Measure the recipes on real defects, hairline cracks, wires and step edges, beside CLAHE.

    python benchmarks/enhance_real.py WELDING [--films 1 2 ...] [--wires iqi_test_bef.tif]

WELDING is GDXray's folder of that name: films in W0001, and their masks in W0002. Contrast is a
region's mean less that of a ring 3 to 12 pixels around it. Grain is the deviation, in that ring, of
the picture from its blur of 3 pixels. Every picture but the plain stretch goes through JPEG.
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

from enhance_quality import through_jpeg, to_uint16
from xrayprep import read_image
from xrayprep.enhancement import RECIPES, enhance_image

SIZE_CLASSES = (8, 16, 32)
LEAST_VISIBLE = 1.5  # grey levels in the stretch
WIRE_COLUMNS = ((140, 190), (250, 310), (360, 420), (470, 520), (570, 620))


def stretch(image):
    return cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def clahe(image):
    tiles = max(1, image.shape[1] // 128), max(1, image.shape[0] // 128)
    return cv2.createCLAHE(3, tiles).apply(stretch(image))


def measure(picture, mask, least_area=20):
    """Return the diameter, contrast and grain of each region of a mask, as three rows."""
    picture = picture.astype(np.float32)
    fine = picture - cv2.GaussianBlur(picture, (0, 0), 3)
    numbers, _ = ndimage.label(mask, np.ones((3, 3)))
    found = []
    for number, bounds in enumerate(ndimage.find_objects(numbers), 1):
        area = tuple(slice(max(0, side.start - 16), side.stop + 16) for side in bounds)
        inside = numbers[area] == number
        away = cv2.distanceTransform(np.uint8(~inside), cv2.DIST_L2, 3)
        ring = (away > 3) & (away <= 12) & ~mask[area]
        if inside.sum() >= least_area and ring.sum() >= 30:
            contrast = picture[area][inside].mean() - picture[area][ring].mean()
            found.append((np.sqrt(4 * inside.sum() / np.pi), contrast, fine[area][ring].std()))
    return np.array(found).T


def cnr(picture, mask):
    _, contrast, grain = measure(picture, mask, least_area=10)
    return np.median(np.abs(contrast) / grain)


def with_cracks(image, seed=0):
    """Add dark lines 1 or 2 pixels wide and 2 to 5 grains deep; also return their mask."""
    rng = np.random.default_rng(seed)
    cracked, mask = image.astype(np.float32), np.zeros(image.shape, bool)
    fine = cracked - cv2.GaussianBlur(cracked, (0, 0), 3)
    y, x = np.mgrid[-30:31, -30:31]
    for top in range(15, image.shape[0] - 75, 80):
        for left in range(15, image.shape[1] - 75, 80):
            area = np.s_[top : top + 61, left : left + 61]
            angle, width = rng.uniform(0, np.pi), rng.choice([1, 2])
            across = np.abs(x * np.sin(angle) - y * np.cos(angle))
            line = np.clip(width / 2 + 0.5 - across, 0, 1) * (np.hypot(x, y) < 25)
            cracked[area] -= line * max(fine[area].std(), 0.5) * rng.uniform(2, 5)
            mask[area] = line >= 0.5
    return to_uint16(cracked), mask


def wire_mask(image):
    """Return short pieces of the five thickest wires of the indicator in `iqi_test_bef.tif`."""
    mask = np.zeros(image.shape, bool)
    for left, right in WIRE_COLUMNS:
        for top in range(70, 220, 30):
            profile = image[top : top + 28, left:right].mean(0)
            ridge = ndimage.gaussian_filter1d(profile, 1.5) - ndimage.gaussian_filter1d(profile, 8)
            column = left + ridge.argmax()
            mask[top : top + 28, column - 1 : column + 2] = True
    return mask


def halo(method, share):
    """Return the peak and the area of the overshoot at a step of this share of the range.

    Both are in grey levels; the area is summed over pixels across the edge. The step crosses a
    plate whose thickness changes slowly along it, so that the window is the same for any step.
    """
    rows = np.linspace(0, 34_000 * (1 - share), 1024)[:, None]
    scene = cv2.GaussianBlur(8000 + rows + 34_000 * share * (np.arange(512) >= 256), (0, 0), 1)
    picture = method(to_uint16(np.random.default_rng(0).normal(scene, 150)))
    profile = picture[256:768].mean(0)
    dark, bright = profile[96:128].mean(), profile[384:416].mean()
    overshoot = np.append(dark - profile[128:256], profile[256:384] - bright).clip(0)
    return overshoot.max(), overshoot.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("welding", type=Path)
    parser.add_argument("--films", type=int, nargs="+", default=[1, 2, 3, 4, 6, 8, 9])
    parser.add_argument("--wires", type=Path, help="the radiograph of a wire indicator")
    parser.add_argument("--recipes", nargs="+", default=["default", "strong", "fixed"])
    args = parser.parse_args()
    films, masks = (
        [
            read_image(args.welding / name / f"{name}_{n:04}.png", grey=True).pixels
            for n in args.films
        ]
        for name in ("W0001", "W0002")
    )

    def on_films(method):
        return np.hstack([measure(method(a), b > 0) for a, b in zip(films, masks, strict=True)])

    size, plain_contrast, plain_grain = on_films(stretch)
    visible = np.abs(plain_contrast) > LEAST_VISIBLE
    size_class = np.digitize(size[visible], SIZE_CLASSES)
    cracked = [with_cracks(film) for film in films]
    print(f"{visible.sum()} defects; size classes part at {SIZE_CLASSES} pixels")
    methods = {name: partial(enhance_image, recipe=RECIPES[name]) for name in args.recipes}
    for name, method in {**methods, "CLAHE": clahe}.items():
        method = through_jpeg(method)
        _, contrast, grain = on_films(method)
        gain = contrast[visible] / plain_contrast[visible]
        grain_gain = grain[visible] / plain_grain[visible]
        figures = {
            "median gain": np.median(gain),
            "5th percentile": np.percentile(gain, 5),
            "CNR kept": np.median(gain / grain_gain),
            "by size": [np.median(gain[size_class == each]) for each in np.unique(size_class)],
            "crack CNR": np.median([cnr(method(image), mask) for image, mask in cracked]),
        }
        if args.wires:
            wires = read_image(args.wires).pixels
            figures["wire CNR"] = cnr(method(wires), wire_mask(wires))
        figures |= {f"halo at {each:.0%}": halo(method, each) for each in (0.05, 0.2, 0.5)}
        print(name, *(f"{key} {np.round(value, 2)}" for key, value in figures.items()), sep="\n  ")


if __name__ == "__main__":
    main()
