import numpy as np
import pytest
import shapely

from xrayprep_detector.boxes import LEAST_SCORE, Detections, suppress


@pytest.mark.parametrize(("count", "limit"), [(0, 5), (1, 5), (400, 300), (400, 20)])
def test_it_equals_the_greedy_method_written_as_loops(count, limit):
    rng = np.random.default_rng(0)
    low = 20 * rng.random((count, 2))
    boxes = np.hstack([low, low + rng.uniform(5, 30, (count, 2))])
    found = Detections(boxes, np.sort(rng.random(count) ** 4)[::-1], rng.integers(2, size=count))
    shapes, kept = shapely.box(*boxes.T), []
    for index in np.flatnonzero(found.scores > LEAST_SCORE):
        rivals = shapes[[each for each in kept if found.labels[each] == found.labels[index]]]
        shared = shapely.area(shapely.intersection(rivals, shapes[index]))
        if (shared <= 0.4 * (shapely.area(rivals) + shapes[index].area - shared)).all():
            kept.append(index)
    assert suppress(found, 0.4, limit).tolist() == kept[:limit]
