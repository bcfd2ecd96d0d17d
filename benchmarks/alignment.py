"""How well zones follow a part, and whether a wrong part or view is refused.

    python benchmarks/alignment.py [FOLDER]

Simulated wheels are exposed anew in another pose, so the oblique beam sees them a little
differently. FOLDER holds a folder of real images for each part, as GDXray's castings do. The first
image of each is moved behind a round field that stays put, at another dose and with added noise.
An error is the largest at four points, each halfway from the centre to a corner.
"""

import dataclasses
import math
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import shapely

from xrayprep.images import read_image
from xrayprep.simulation.casting import VIEWS, Design, Pose, thickness_map
from xrayprep.simulation.exposure import Exposure, record, transmit
from xrayprep.simulation.wheel import _checked_grid
from xrayprep_detector.inspection.alignment import Template, best_fits

SIZE, DESIGNS, TRIALS = 1024, range(100, 120), 3
TURN, SHIFT = 5, 0.05


def turned(angle):
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def wheel(number, view, rng=None):
    """Return a frame and the map from its pixels to the wheel; with `rng`, out of place."""
    setup, grid = np.random.default_rng(number), _checked_grid(SIZE)
    design = Design.draw(setup)
    pose, exposure = Pose.draw(design, view, setup), Exposure.draw(setup)
    pitch = pose.pixel_size(grid)
    if rng:
        angle, shift = math.radians(rng.uniform(-TURN, TURN)), rng.uniform(-SHIFT, SHIFT, 2)
        pose = dataclasses.replace(
            pose,
            turn=pose.turn + angle,
            centre=tuple((pose.centre + shift * SIZE * pitch).tolist()),
            lean=tuple((turned(angle) @ pose.lean).tolist()),
        )
    rng = rng or setup
    _, mean = transmit(thickness_map(design, pose, grid, rng), grid, exposure)
    to_wheel = np.eye(3)
    to_wheel[:2, :2] = pitch * turned(pose.turn)
    to_wheel[:2, 2] = pose.centre - to_wheel[:2, :2] @ (SIZE / 2, SIZE / 2)
    return record(grid.enlarge(mean), exposure, int(rng.integers(2**31))), to_wheel


def wheels(view, rng):
    for number in DESIGNS:
        reference, first = wheel(number, view)
        moved = (wheel(number, view, rng) for _ in range(TRIALS))
        yield reference, [(frame, np.linalg.inv(own) @ first) for frame, own in moved]


def castings(folder, rng):
    for series in sorted(each for each in Path(folder).iterdir() if each.is_dir()):
        pixels = read_image(min(series.glob("*.png")), grey=True).pixels
        height, width = pixels.shape
        y, x = np.mgrid[:height, :width]
        field = np.hypot(x - width / 2, y - height / 2) < 0.47 * width
        trials = []
        for _ in range(TRIALS):
            warp = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-TURN, TURN), 1)
            warp[:, 2] += rng.uniform(-SHIFT, SHIFT, 2) * (width, height)
            frame = cv2.warpAffine(pixels, warp, (width, height), borderMode=cv2.BORDER_REPLICATE)
            frame = frame * field * rng.uniform(0.8, 1.2) + rng.normal(0, 2, frame.shape)
            warp[:, 2] += 0.5 - warp[:, :2].sum(1) / 2
            trials.append((frame, np.vstack([warp, (0, 0, 1)])))
        yield pixels * field, trials


def report(name, parts):
    """Print how the moved frames fare, and return each part's template and one of its frames."""
    errors, tried, seconds, kept = [], 0, 0, []
    for reference, trials in parts:
        template, (height, width) = Template(reference, shapely.Polygon()), reference.shape
        best_fits([template], reference, 1, 15)
        points = np.array([[x * width / 4, y * height / 4, 1] for x in (1, 3) for y in (1, 3)]).T
        for frame, truth in trials:
            start = time.process_time()
            [fits] = best_fits([template], frame, 1, 15)
            tried, seconds = tried + 1, seconds + time.process_time() - start
            errors += [np.linalg.norm((f.matrix - truth) @ points, axis=0).max() for f in fits[:1]]
        kept.append((template, trials[0][0]))
    print(
        f"{name}: {len(errors)} of {tried} aligned; error {np.median(errors):.1f} px, "
        f"at worst {max(errors):.1f}; {1000 * seconds / tried:.0f} ms of CPU each"
    )
    return kept


def refusals(name, kept):
    templates, taken = [template for template, _ in kept], []
    for own, (_, frame) in enumerate(kept):
        fits = best_fits(templates, frame, 1, 15)
        taken += [(own, other) for other, each in enumerate(fits) if each and other != own]
    print(f"{name}: {len(taken)} of {len(kept) * (len(kept) - 1)} wrong pairs fit", *taken)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    rng = np.random.default_rng(0)
    refusals("wheels", [each for view in VIEWS for each in report(view, wheels(view, rng))])
    for folder in sys.argv[1:]:
        refusals("real", report("real", castings(folder, rng)))
