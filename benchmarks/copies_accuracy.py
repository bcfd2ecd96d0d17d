"""Precision, recall and speed of `xrayprep.copies`, on pictures with planted copies.

    python benchmarks/copies_accuracy.py FOLDER... [--overlapping FOLDER] [--half 1] [--wheels 60]
    python benchmarks/copies_accuracy.py --scale 10000 100000

Each folder is one set of different pictures. Copies are planted among them, and the set is
searched as a whole. Recall is the share of planted pairs that end in one group. Precision is the
share of reported matches that join copies of one picture.
"""

from __future__ import annotations

import argparse
import runpy
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from xrayprep.copies import Match, find_copies, fingerprint
from xrayprep.copies.symmetry import SYMMETRIES, orient
from xrayprep.enhancement import RECIPES, enhance_image
from xrayprep.images import IMAGE_SUFFIXES, read_image
from xrayprep.images.pixels import Pixels
from xrayprep.simulation import simulate_wheel

FILLS = (cv2.BORDER_CONSTANT, cv2.BORDER_REFLECT_101, cv2.BORDER_REPLICATE)
FILTERS = (cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4)
KINDS = {
    "whole-pixel": ("jpeg", "tone", "turn", "shift", "crops", "enhance", "combined", "siblings"),
    "resampled": (
        "resize",
        "rotate",
        "resize rotate",
        "resize turn jpeg",
        "rotate turn jpeg",
        "enhance resize rotate",
        "crop resize jpeg",
        "enhance turn resize rotate jpeg",
    ),
}


def stretch(pixels: Pixels, clipped: float = 0.0, gamma: float = 1.0) -> Pixels:
    """Window to 8 bits, saturating `clipped` percent of the pixels at each end."""
    low, high = np.percentile(pixels[::2, ::2], (clipped, 100 - clipped))
    unit = np.clip((pixels.astype(np.float32) - float(low)) / float(high - low or 1), 0, 1)
    return np.rint(255 * unit**gamma).astype(np.uint8)


def as_8_bits(pixels: Pixels) -> Pixels:
    return pixels if pixels.dtype == np.uint8 else stretch(pixels)


def through_jpeg(pixels: Pixels, quality: int) -> Pixels:
    _, data = cv2.imencode(".jpg", as_8_bits(pixels), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))


def default_enhancers() -> list[Callable[[Pixels], Pixels]]:
    return [
        lambda pixels: enhance_image(pixels, RECIPES["default"]),
        lambda pixels: enhance_image(pixels, RECIPES["strong"]),
        lambda pixels: cv2.createCLAHE(3.0, (8, 8)).apply(as_8_bits(pixels)),
    ]


@dataclass
class Editor:
    """Draws the edits that make a copy."""

    rng: np.random.Generator
    enhancers: list[Callable[[Pixels], Pixels]] = field(default_factory=default_enhancers)

    def jpeg(self, pixels: Pixels) -> Pixels:
        return through_jpeg(pixels, int(self.rng.integers(60, 96)))

    def tone(self, pixels: Pixels) -> Pixels:
        toned = stretch(pixels, self.rng.uniform(0, 10), 2 ** self.rng.uniform(-1.2, 1.2))
        return 255 - toned if self.rng.random() < 0.5 else toned

    def turn(self, pixels: Pixels) -> Pixels:
        return np.ascontiguousarray(orient(pixels, int(self.rng.integers(1, 8))))

    def enhance(self, pixels: Pixels) -> Pixels:
        return self.enhancers[self.rng.integers(len(self.enhancers))](pixels)

    def shift(self, pixels: Pixels, least_shared: float = 0.8) -> Pixels:
        height, width = pixels.shape
        dy, dx = self._offset(height, width, least_shared) * self.rng.choice((-1, 1), 2)
        borders = (int(max(0, each)) for each in (dy, -dy, dx, -dx))
        padded = cv2.copyMakeBorder(pixels, *borders, int(self.rng.choice(FILLS)))
        return padded[max(0, -dy) :, max(0, -dx) :][:height, :width].copy()

    def crop(self, pixels: Pixels) -> Pixels:
        dy, dx = self._offset(*pixels.shape, 0.8)
        return pixels[dy:, dx:]

    def resize(self, pixels: Pixels) -> Pixels:
        zoom = 2 ** self.rng.uniform(-1, 1)
        size = [round(zoom * side) for side in pixels.shape[::-1]]
        return cv2.resize(pixels, size, interpolation=int(self.rng.choice(FILTERS)))

    def rotate(self, pixels: Pixels) -> Pixels:
        """Rotate by up to 15 degrees, within the frame or, one time in three, in a larger one."""
        size = np.array(pixels.shape[::-1])
        matrix = cv2.getRotationMatrix2D((size / 2).tolist(), self.rng.uniform(-15, 15), 1)
        frame = abs(matrix[:, :2]) @ size if self.rng.random() < 1 / 3 else size
        matrix[:, 2] += (frame - size) / 2
        fill = int(self.rng.choice(FILLS))
        return cv2.warpAffine(pixels, matrix, frame.astype(int).tolist(), borderMode=fill)

    def _offset(self, height: int, width: int, least_shared: float) -> Pixels:
        shared, along_y = self.rng.uniform(least_shared, 1), self.rng.random()
        return (
            np.array([height, width]) * (1 - shared ** np.array([along_y, 1 - along_y]))
        ).astype(int)

    def pair(self, kind: str, pixels: Pixels) -> tuple[Pixels, Pixels]:
        """Return two versions of a picture; the first is the picture itself for most kinds."""
        if kind == "crops":
            dy, dx = self._offset(*pixels.shape, 0.84)
            height, width = pixels.shape
            return pixels[: height - dy, : width - dx], pixels[dy:, dx:]
        if kind == "combined":
            return pixels, self.jpeg(self.shift(self.turn(self.enhance(pixels))))
        if kind == "siblings":
            enhanced = self.enhance(pixels)
            one, other = (self.jpeg(self.shift(self.turn(enhanced), 0.9)) for _ in range(2))
            return one, other
        copy = pixels
        for edit in kind.split():
            copy = getattr(self, edit)(copy)
        return pixels, copy


def folder_pictures(folder: Path, half: int | None) -> list[Pixels]:
    """Read a folder's images, or every second one; of many subfolders, every second subfolder."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if half is not None:
        parents = sorted({path.parent for path in paths})
        by_folder = [path for path in paths if path.parent in parents[half::2]]
        paths = by_folder if len(parents) > 4 else paths[half::2]
    return [read_image(path, grey=True).pixels for path in paths]


def wheel_pictures(count: int, size: int, seed: int) -> Iterator[Pixels]:
    """Yield castings of three designs, each in one pose; half of them have no defect.

    The second design also shares a detector's fixed pattern, about half as strong as the noise.
    The third shares burnt-in text and a frame.
    """
    rng = np.random.default_rng(seed)
    gain = rng.normal(1, 0.004, (size, size)) * rng.normal(1, 0.002, size)
    for index in range(count):
        defects = None if index % 2 else 0
        pixels = simulate_wheel(size, rng=rng, design=3 * seed + index % 3, defects=defects).pixels
        if index % 3 == 1:
            pixels = np.clip(pixels * gain, 0, 65535).astype(np.uint16)
        if index % 3 == 2:
            ink = np.zeros((size, size), np.uint8)
            for line in range(1, 4):
                corner = (size // 8, line * size // 10)
                cv2.putText(ink, "LINE 4 160 kV", corner, cv2.FONT_HERSHEY_SIMPLEX, size / 500, 255)
            cv2.rectangle(ink, (0, 0), (size - 1, size - 1), 255, size // 16)
            pixels = np.where(ink > 0, pixels.max(), pixels)
        yield pixels


def truly_overlap(one: Pixels, other: Pixels) -> bool:
    """Check, by other means than the product's, that two crops show one piece of surface.

    Whole-picture phase correlation must have a peak 12 deviations high. Stripes and the frame,
    which would give one by themselves, are filtered out first.
    """
    size = (2 * max(one.shape),) * 2

    def phases(pixels: Pixels) -> Pixels:
        detail = cv2.Sobel(pixels.astype(np.float64), -1, 1, 1)
        return np.exp(1j * np.angle(np.fft.rfft2(np.sign(detail), size)))

    band = np.hypot(np.fft.fftfreq(size[0])[:, None], np.fft.rfftfreq(size[1])) < 0.25
    reference = phases(one) * band
    surfaces = (
        np.fft.irfft2(reference * phases(orient(other, each)).conj()) for each in SYMMETRIES
    )
    return any(surface.max() > 12 * surface.std() for surface in surfaces)


def group_labels(count: int, matches: list[Match]) -> Pixels:
    labels = np.arange(count)
    for match in matches:
        labels[labels == labels[match.second]] = labels[match.first]
    return labels


def measure(
    name: str,
    sources: list[Pixels],
    editor: Editor,
    kinds: tuple[str, ...],
    planted: int,
    *,
    overlapping: bool = False,
) -> None:
    """Plant about `planted` pairs, at most one for each source and round, and print the scores."""
    tried: Counter[str] = Counter()
    found: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    seconds = np.zeros(2)
    while tried.total() < planted:
        pictures, origin, pairs = list(sources), list(range(len(sources))), []
        for source in editor.rng.permutation(len(sources))[: planted - tried.total()]:
            kind = kinds[tried.total() % len(kinds)]
            pictures[source], copy = editor.pair(kind, sources[source])
            pairs.append((kind, source, len(pictures)))
            pictures.append(copy)
            origin.append(source)
            tried[kind] += 1
        start = time.thread_time()
        fingerprints = [fingerprint(pixels) for pixels in pictures]
        middle = time.thread_time()
        matches = find_copies(fingerprints, pictures.__getitem__, workers=1)
        seconds += (middle - start, time.thread_time() - middle)
        labels = group_labels(len(pictures), matches)
        found.update(kind for kind, one, other in pairs if labels[one] == labels[other])
        counts.update(pictures=len(pictures), matches=len(matches))
        for one, other in ((origin[match.first], origin[match.second]) for match in matches):
            if one != other:
                real = overlapping and truly_overlap(sources[one], sources[other])
                counts["own" if real else "false"] += 1
    missed = ", ".join(f"{kind} {n}/{tried[kind]}" for kind, n in (tried - found).items())
    per_picture = 1000 * seconds / counts["pictures"]
    print(
        f"| {name} | {len(sources)} | {1 - counts['false'] / max(1, counts['matches']):.3f} "
        f"({counts['false']} false of {counts['matches']}, {counts['own']} own) "
        f"| {found.total() / planted:.3f} ({found.total()} of {planted}) | {missed or 'none'} "
        f"| {per_picture[0]:.2f} | {per_picture[1]:.2f} |",
        flush=True,
    )


def measure_scale(count: int, size: int, seed: int) -> None:
    """Time castings of one design in one pose, of which every hundredth is a copy of another."""
    wheel = simulate_wheel(size, rng=seed, design=seed, defects=0)
    mean = cv2.GaussianBlur(wheel.pixels.astype(np.float32), (0, 0), 1.5)
    noise = np.sqrt(wheel.exposure.gain * mean)
    loads = []

    def picture(index: int) -> Pixels:
        if index % 100 == 1:
            editor = Editor(np.random.default_rng([seed, index]))
            return editor.shift(editor.turn(picture(index - 1)))
        draws = np.random.default_rng([seed, index]).standard_normal(mean.shape, np.float32)
        return (mean + noise * draws).astype(np.uint16)

    def load(index: int) -> Pixels:
        loads.append(index)
        return picture(index)

    fingerprints, fingerprinting = [], 0.0
    for pixels in map(picture, range(count)):
        start = time.thread_time()
        fingerprints.append(fingerprint(pixels))
        fingerprinting += time.thread_time() - start
    start = time.thread_time()
    matches = find_copies(fingerprints, load, workers=1)
    searching = time.thread_time() - start
    right = sum(match.first % 100 == 0 and match.second == match.first + 1 for match in matches)
    print(
        f"{count} of {size}x{size}: fingerprints {fingerprinting:.2f} s, search {searching:.2f} s, "
        f"{len(loads)} loads, {right} of {(count + 98) // 100} found, {len(matches) - right} false",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path, help="sets of different pictures")
    parser.add_argument(
        "--overlapping", action="append", default=[], type=Path, help="a set of overlapping crops"
    )
    parser.add_argument("--wheels", type=int, default=0, help="simulated castings to add as a set")
    parser.add_argument("--size", type=int, default=512, help="the side of a simulated picture")
    parser.add_argument("--planted", type=int, default=400, help="pairs to plant in each set")
    parser.add_argument("--enhancer", type=Path, help="a script whose enhance(pixels) is used too")
    parser.add_argument("--scale", nargs="+", type=int, default=[], help="counts of wheels to time")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="0 to choose settings on, 1 to report on"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    cv2.setNumThreads(1)
    for count in options.scale:
        measure_scale(count, options.size, options.seed)
    editor = Editor(np.random.default_rng(options.seed))
    if options.enhancer:
        editor.enhancers.append(runpy.run_path(str(options.enhancer))["enhance"])
    if options.folders or options.overlapping or options.wheels:
        print("| Set | Pictures | Precision | Recall | Missed | Fingerprint, ms | Search, ms |")
        print("|---" * 7 + "|")

    def run(name: str, pictures: list[Pixels], *, overlapping: bool) -> None:
        for kinds in options.kinds:
            label = f"{name}, {kinds}"
            measure(label, pictures, editor, KINDS[kinds], options.planted, overlapping=overlapping)

    for folder in options.overlapping + options.folders:
        pictures = folder_pictures(folder, options.half)
        run(folder.name, pictures, overlapping=folder in options.overlapping)
    if options.wheels:
        wheels = list(wheel_pictures(options.wheels, options.size, options.seed))
        run(f"wheels of {options.size}", wheels, overlapping=False)


if __name__ == "__main__":
    main()
