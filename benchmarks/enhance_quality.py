"""Measure how well each recipe shows pores, against a plain min-max stretch to 8 bits.

Usage: python benchmarks/enhance_quality.py [--size 1024] [--count 6] [--seed 0] [--onto FOLDER]

Every scene is enhanced with and without its pores, with the same noise. A pore's contrast is the
mean difference between the two over the pixels that reach half of its peak. Noise is measured
around the pore by enhancing the sound scene once more with further noise added. The stretch's
contrast and noise are taken before rounding, which is in its favour.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from xrayprep.enhancement import RECIPES, enhance_image
from xrayprep.simulation import VIEWS, simulate_wheel

Method = Callable[[np.ndarray], np.ndarray]


class Scene(NamedTuple):
    """An image with and without pores, the deviation of its noise, and a box for each pore."""

    pixels: np.ndarray
    sound: np.ndarray
    noise: np.ndarray
    boxes: list[tuple[slice, slice]]


class Scores(NamedTuple):
    """Each pore's contrast and contrast-to-noise ratio, as multiples of the stretch's."""

    gain: np.ndarray
    cnr: np.ndarray


def to_uint16(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 65535).astype(np.uint16)


def box_around(x: float, y: float, reach: float) -> tuple[slice, slice]:
    return np.s_[
        max(0, int(y - reach)) : int(y + reach) + 1, max(0, int(x - reach)) : int(x + reach) + 1
    ]


def wheels(size: int, count: int, seed: int) -> Iterator[Scene]:
    """Yield simulated wheels with 20 gas pores each."""
    for index in range(count):
        wheel = simulate_wheel(
            size,
            rng=np.random.default_rng([seed, index]),
            view=VIEWS[index % len(VIEWS)],
            defects=20,
            kinds=["pore"],
        )
        boxes = [
            box_around(*pore.outline.mean(axis=0), np.ptp(pore.outline, axis=0).max() / 2 + 1)
            for pore in wheel.defects
        ]
        noise = np.sqrt(wheel.exposure.gain * wheel.sound_pixels + wheel.exposure.read_noise**2)
        yield Scene(wheel.pixels, wheel.sound_pixels, noise, boxes)


def plant(
    sound: np.ndarray, noise: np.ndarray, spots: Iterable[tuple[int, int, float, float]]
) -> Scene:
    """Add the shadows of spheres, each given as x, y, radius and peak in grey levels."""
    pixels = sound.astype(np.float64)
    height, width = sound.shape
    boxes = []
    for x, y, radius, peak in spots:
        box = box_around(x, y, radius + 1)
        rows, columns = np.arange(height)[box[0]], np.arange(width)[box[1]]
        distance = np.hypot(columns - x, rows[:, None] - y)
        pixels[box] += peak * np.sqrt(np.clip(1 - (distance / radius) ** 2, 0, None))
        boxes.append(box)
    return Scene(to_uint16(pixels), sound, noise, boxes)


def wedges(size: int, count: int, seed: int) -> Iterator[Scene]:
    """Yield step wedges, which share no code with the wheels, with pores in every step.

    They take turns to stand in the direct beam, to fill the frame, and to fill it and carry a
    small boss that is thicker than any step and has a pore of its own.
    """
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        depths = np.linspace(rng.uniform(3, 8), rng.uniform(35, 65), 5)
        border = size // 10 if index % 3 == 0 else 0
        inner = size - 2 * border
        thickness = np.pad(np.tile(depths[np.arange(inner) * 5 // inner], (inner, 1)), border)
        centres = [
            (int(border + inner * (step + rng.uniform(0.25, 0.75)) / 5), border + inner * row // 6)
            for step in range(5)
            for row in (1, 2, 4, 5)
        ]
        radii = rng.uniform(2, 9, len(centres)).tolist()
        if index % 3 == 2:
            thickness[box_around(size * 0.9, size / 2, 16)] += 25
            centres.append((int(size * 0.9), size // 2))
            radii.append(4)
        mean = cv2.GaussianBlur(rng.uniform(2e4, 5e4) * np.exp(-0.05 * thickness), (0, 0), 1)
        noise = np.sqrt(mean + 100)
        yield plant(
            to_uint16(rng.normal(mean, noise)),
            noise,
            [
                (x, y, radius, mean[y, x] * np.expm1(0.05 * rng.uniform(0.3, 1.5)))
                for (x, y), radius in zip(centres, radii, strict=True)
            ],
        )


def planted(folder: Path, seed: int) -> Iterator[Scene]:
    """Yield a folder's 16-bit TIFFs with pores and inclusions of 2% of the range planted in.

    Their places are spread evenly over the image's ranks of brightness, from end to end.
    """
    rng = np.random.default_rng(seed)
    for path in sorted(folder.glob("*.tif")):
        sound = tifffile.imread(path)
        span = float(np.ptp(sound))
        height, width = sound.shape
        ys, xs = np.mgrid[24 : height - 24 : 40, 24 : width - 24 : 40].reshape(2, -1)
        peaks = 0.02 * span * rng.choice([-1, 1], ys.size)
        levels = cv2.medianBlur(sound, 5)[ys, xs] + peaks
        storable = np.flatnonzero((levels > 0) & (levels < 65535))
        ranked = storable[np.argsort(levels[storable])]
        chosen = ranked[np.linspace(0, ranked.size - 1, 20).astype(int)]
        spots = [(xs[i], ys[i], rng.uniform(2, 9), peaks[i]) for i in chosen]
        yield plant(sound, np.full(sound.shape, max(1, 0.005 * span)), spots)


def measure(method: Method, scenes: Iterable[Scene]) -> Scores:
    """Score a method that turns 16-bit images into 8-bit ones."""
    rng = np.random.default_rng(0)
    gains, ratios = [], []
    for scene in scenes:
        noisier = to_uint16(scene.sound + scene.noise * rng.standard_normal(scene.sound.shape))
        stretch = 255 / float(np.ptp(scene.pixels))
        sound = method(scene.sound).astype(np.float32)
        signal_out, noise_out = (method(image) - sound for image in (scene.pixels, noisier))
        signal_in, noise_in = (
            (image.astype(np.float32) - scene.sound) * stretch for image in (scene.pixels, noisier)
        )
        for box in scene.boxes:
            size = np.abs(signal_in[box])
            core = size >= size.max() / 2
            gains.append(signal_out[box][core].mean() / signal_in[box][core].mean())
            y, x = ((part.start + part.stop) / 2 for part in box)
            around = box_around(x, y, 12)
            ratios.append(gains[-1] * noise_in[around].std() / max(noise_out[around].std(), 1e-6))
    return Scores(np.array(gains), np.array(ratios))


def through_jpeg(method: Method) -> Method:
    def saved(image: np.ndarray) -> np.ndarray:
        _, data = cv2.imencode(".jpg", method(image), [cv2.IMWRITE_JPEG_QUALITY, 95])
        return cv2.imdecode(data, cv2.IMREAD_GRAYSCALE)

    return saved


def clahe(image: np.ndarray) -> np.ndarray:
    stretched = cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    return cv2.createCLAHE(2.0, (8, 8)).apply(stretched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024, help="side of each scene in pixels")
    parser.add_argument("--count", type=int, default=6, help="scenes of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--onto", type=Path, help="folder of real 16-bit TIFFs to plant pores in")
    args = parser.parse_args()

    groups = {
        "wheels": list(wheels(args.size, args.count, args.seed)),
        "wedges": list(wedges(args.size, args.count, args.seed)),
    }
    if args.onto:
        groups["planted"] = list(planted(args.onto, args.seed))
    methods = {name: partial(enhance_image, recipe=RECIPES[name]) for name in ("default", "strong")}
    print("| Scenes | Method | Pores | Median gain | Worst gain | Weakened | Median CNR kept |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for group, scenes in groups.items():
        for name, method in {**methods, "CLAHE": clahe}.items():
            gain, cnr = measure(through_jpeg(method), scenes)
            print(
                f"| {group} | {name} | {gain.size} | {np.median(gain):.1f}× | {gain.min():.2f}× "
                f"| {np.sum(gain < 1)} | {np.median(cnr):.2f} |"
            )


if __name__ == "__main__":
    main()
