"""Count the good and the spoilt frames that are left undecided. It needs no trained model.

Usage: python benchmarks/spoilt_frames.py TRAINING_IMAGES OTHER_IMAGES
"""

import sys
from pathlib import Path

import cv2
import numpy as np

import xrayprep
from xrayprep.images import read_image
from xrayprep_detector.checkpoints.appearance import Reference, measure
from xrayprep_detector.inspection.history import RecentFrames, RecentGrain
from xrayprep_detector.inspection.spoilt import misread

TRAINING_FRAMES = 500
SPOILT_FRAMES = 30


def rows(frame):
    return np.arange(len(frame))[:, None] / len(frame)


def band(frame, rng, height):
    top = rng.uniform(0.15, 0.75)
    return (rows(frame) >= top) & (rows(frame) < top + height)


def smeared(frame, rng, length):
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    turn = cv2.getRotationMatrix2D((length // 2, length // 2), rng.uniform(0, 180), 1)
    line = cv2.warpAffine(line, turn, line.shape)
    return cv2.filter2D(frame, -1, line / line.sum())


def moved(frame, rng, length):
    """A part that moves is smeared, but the detector's noise is not."""
    part = cv2.bilateralFilter(frame, 5, 4 * float(np.median(abs(np.diff(frame)))) + 1, 2)
    return smeared(part, rng, length) + frame - part


def covered(frame, rng, absorbed):
    shadow, (height, width) = np.zeros_like(frame), frame.shape
    centre = (rng.uniform(0.2, 0.8, 2) * (width, height)).astype(int).tolist()
    cv2.ellipse(shadow, centre, (width // 4, height // 7), rng.uniform(0, 180), 0, 360, 1, -1)
    return frame * (1 - absorbed * cv2.GaussianBlur(shadow, (0, 0), 2))


def stuck(frame, rng):
    lines = band(frame, rng, 0.04)
    return np.where(lines, frame[lines.argmax()], frame)


FAULTS = {
    "tube off": lambda a, _, rng: rng.normal(0.01 * a.max(), 0.004 * a.max(), a.shape),
    "a quarter of the dose": lambda a, *_: a / 4,
    "1.6 times the gain": lambda a, *_: a * 1.6,
    "four times the dose": lambda a, *_: a * 4,
    "inverted": lambda a, *_: a.max() + a.min() - a,
    "last 3% unwritten": lambda a, *_: a * (rows(a) < 0.97),
    "lower half from the last frame": lambda a, last, _: np.where(rows(a) < 0.5, a, last),
    "4% of the rows stuck": lambda a, _, rng: stuck(a, rng),
    "rows a pixel too long": lambda a, *_: np.resize(a, (len(a), a.shape[1] + 1)),
    "a band shifted": lambda a, _, rng: np.where(band(a, rng, 0.2), np.roll(a, 20, 1), a),
    "noise of 4% of the range": lambda a, _, rng: a + rng.normal(0, 0.04 * np.ptp(a), a.shape),
    "blurred by 1.5 pixels": lambda a, *_: cv2.GaussianBlur(a, (0, 0), 1.5),
    "smeared by 5 pixels": lambda a, _, rng: smeared(a, rng, 5),
    "the part moved 11 pixels": lambda a, _, rng: moved(a, rng, 11),
    "the part moved 21 pixels": lambda a, _, rng: moved(a, rng, 21),
    "a tenth under a fixture": lambda a, _, rng: covered(a, rng, 0.95),
    "a tenth under a hand": lambda a, _, rng: covered(a, rng, 0.5),
    "30% lag from the last frame": lambda a, last, _: 0.7 * a + 0.3 * last,
}


def paths_in(folder):
    return sorted(Path(each.path) for each in xrayprep.load(folder).samples)


def read(path):
    return read_image(path, grey=True).pixels


def is_doubted(frame, earlier, reference):
    """Check a frame as a station does that has just seen some others."""
    recent, grain = RecentFrames(), RecentGrain()
    for each in earlier:
        recent.add(each)
        grain.add(each)
    alone = not reference.fits(measure(frame)) or bool(misread(frame))
    return alone or recent.is_partly_old(frame) or grain.add(frame)


def main(training, other):
    reference = Reference.of([measure(read(each)) for each in paths_in(training)[:TRAINING_FRAMES]])
    frames = [read(each) for each in paths_in(other)]
    pairs = [(each, [frames[at - n] for n in range(8, 0, -1)]) for at, each in enumerate(frames)]
    print(f"good: {sum(is_doubted(*pair, reference) for pair in pairs)} of {len(pairs)}")
    pairs = [(frame, earlier) for frame, earlier in pairs if frame.shape == earlier[-1].shape]
    pairs = pairs[:: max(1, len(pairs) // SPOILT_FRAMES)][:SPOILT_FRAMES]
    for name, fault in FAULTS.items():
        rng, doubted = np.random.default_rng(0), 0
        for frame, earlier in pairs:
            spoilt = fault(frame.astype(np.float32), earlier[-1].astype(np.float32), rng)
            spoilt = np.rint(spoilt).clip(0, np.iinfo(frame.dtype).max).astype(frame.dtype)
            doubted += is_doubted(spoilt, earlier, reference)
        print(f"{name}: {doubted} of {len(pairs)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
