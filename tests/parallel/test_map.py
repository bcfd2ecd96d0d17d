"""The ordered map on threads. Processes and clusters are tested under `faults`."""

import itertools
import random
import threading
import time

import cv2
import pytest

from xrayprep.parallel import map_ordered
from xrayprep.parallel.queues import TASKS_PER_WORKER, chunks


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
class TestEveryWay:
    def test_results_keep_the_order_of_their_items(self, workers, stream):
        delays = [random.Random(seed).random() / 1000 for seed in range(30)]
        results = map_ordered(lambda t: time.sleep(t) or t, delays, workers=workers, stream=stream)
        assert list(results) == delays

    def test_an_endless_source_is_drawn_only_a_little_ahead(self, workers, stream):
        source = itertools.count()
        results = map_ordered(str, source, workers=workers, stream=stream)
        assert list(itertools.islice(results, 5)) == list("01234")
        results.close()
        assert next(source) <= 5 + workers * TASKS_PER_WORKER

    def test_a_failure_comes_after_the_results_before_it(self, workers, stream):
        results = map_ordered(lambda n: 6 // n, [3, 2, 0, 1], workers=workers, stream=stream)
        assert [next(results), next(results)] == [2, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)

    def test_the_sources_failure_reaches_the_caller(self, workers, stream):
        with pytest.raises(ZeroDivisionError):
            list(map_ordered(str, (1 / n for n in (1, 0)), workers=workers, stream=stream))


def test_a_streams_result_does_not_wait_for_the_next_item():
    answered = threading.Event()

    def source():
        yield "first"
        yield answered.wait(30)

    results = map_ordered(lambda item: item, source(), workers=2, stream=True)
    assert next(results) == "first"
    answered.set()
    assert list(results) == [True]


def test_maps_that_overlap_leave_opencv_its_threads():
    usual = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        first, second = (map_ordered(str, range(20), workers=2) for _ in range(2))
        assert next(first) == next(second)
        assert list(first) == list(second)
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(usual)


@pytest.mark.parametrize("count", [0, 1, 127, 10_000])
@pytest.mark.parametrize("pixels", [0, 200**2, 16_000**2])
def test_chunks_hold_each_position_once(count, pixels):
    assert list(itertools.chain(*chunks(range(count), 3, pixels))) == list(range(count))
