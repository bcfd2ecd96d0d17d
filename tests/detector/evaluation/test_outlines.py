import math

import numpy as np
import pytest
from skimage.measure import points_in_poly

from detector.spots import SIZE, spotted
from helpers import shape, write_labelme
from xrayprep_detector import evaluate


def ellipse(x, y, across, down, angle=0.0):
    turns = np.linspace(0, 2 * math.pi, 24, endpoint=False)
    ring = (across * np.cos(turns) + 1j * down * np.sin(turns)) * np.exp(1j * angle)
    return np.column_stack([x + ring.real, y + ring.imag])


def polygon(ring, label="pore"):
    return shape(label, "polygon", points=ring.tolist())


def detection(ring, score=0.9, label="pore"):
    bbox = *ring.min(0), *np.ptp(ring, axis=0)
    return {"label": label, "score": score, "bbox": np.array(bbox), "outline": ring}


def scored(folder, labels, answers, **keys):
    for at, shapes in enumerate(labels):
        path = spotted(folder / f"{at}.png")
        write_labelme(path.with_suffix(".json"), path.name, shapes, SIZE)
    answers = iter(answers)
    return evaluate(folder, lambda _: next(answers), group_by="none", **keys)


def pixels(rings):
    centres = np.indices(SIZE).reshape(2, -1).T + 0.5
    return np.any([points_in_poly(centres, ring) for ring in rings], 0)


def test_dice_is_over_the_pixels_of_all_images(tmp_path):
    rng = np.random.default_rng(0)
    true = [[ellipse(*rng.uniform(20, 44, 2), *rng.uniform(3, 15, 3)) for _ in "ab"] for _ in "abc"]
    # Some overlap each other, one leaves the image, and one is under the threshold.
    ours = [[*(ring + rng.normal(0, 2, 2) for ring in own), ellipse(93, 9, 9, 7)] for own in true]
    faint = detection(ellipse(70, 50, 9, 9), 0.1)
    answers = [[*map(detection, own), faint] for own in ours]
    result = scored(tmp_path, [list(map(polygon, own)) for own in true], answers, threshold=0.5)
    a, b = (np.array(list(map(pixels, each))) for each in (true, ours))
    assert result.outlines.dice == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
    low, high = result.intervals["outlines.dice"]
    assert low < result.outlines.dice < high


def test_errors_are_medians_over_matched_defects(tmp_path):
    sizes = [(10, 8, 3, 1.1), (30, 9, 4, 0.95), (55, 8, 5, 1.2), (75, 3, 2, 1.3), (88, 3, 2, 1.3)]
    true = [polygon(ellipse(x, 20, a, b, 0.6)) for x, a, b, _ in sizes]
    ours = [detection(ellipse(x, 20, a * k, b * k, 0.6)) for x, a, b, k in sizes]
    result = scored(tmp_path, [[*true, polygon(ellipse(40, 50, 6, 6))]], [ours]).outlines
    for own, expected in (
        (result.errors, (5, 0.2, 0.2, 0.44)),
        (result.errors_from_8px, (3, 0.1, 0.1, 0.21)),
    ):
        assert (own.defects, own.diameter, own.length, own.area) == pytest.approx(expected, 1e-4)


def test_what_has_no_true_outline_is_left_out(tmp_path):
    ring = ellipse(20, 20, 8, 6)
    boxes = [
        shape(name, points=((x, 10), (x + 20, 30)))
        for name, x in (("pore", 40), ("__ignore__", 70))
    ]
    ours = [detection(ring + np.array([x, 0])) for x in (0, 30, 60)]
    result = scored(tmp_path / "a", [[polygon(ring), *boxes]], [ours]).outlines
    assert (result.dice, result.errors.defects) == (1, 1)
    assert scored(tmp_path / "b", [boxes], [ours]).outlines is None
    plain = [each | {"outline": None} for each in ours]
    assert scored(tmp_path / "c", [[polygon(ring)]], [plain]).outlines is None


def test_an_indication_beside_a_slanting_crack_is_not_on_it(tmp_path):
    crack = polygon(ellipse(40, 32, 35, 2, math.pi / 4))
    on, beside = detection(ellipse(30, 22, 3, 3)), detection(ellipse(55, 17, 3, 3))
    result = scored(tmp_path, [[crack], [crack]], [[on], [beside]])
    assert (result.recall, result.on_defect.recall, result.on_defect.precision) == (0, 0.5, 0.5)
