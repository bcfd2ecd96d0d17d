import pytest
import torch

from detector.networks import CPU, SCAN_SHAPES, assert_matches_loop, scan_inputs
from xrayprep_detector.models.scan import portable
from xrayprep_detector.models.scan.operation import selective_scan
from xrayprep_detector.models.scan.orders import scan_orders


def test_orders_and_codes_on_a_small_grid():
    orders, codes = scan_orders(3, 4, CPU)
    assert orders.tolist() == [
        [11, 10, 9, 8, 4, 5, 6, 7, 3, 2, 1, 0],
        [0, 4, 8, 9, 5, 1, 2, 6, 10, 11, 7, 3],
        [0, 4, 1, 2, 5, 8, 9, 6, 3, 7, 10, 11],
        [3, 7, 2, 1, 6, 11, 10, 5, 0, 4, 9, 8],
    ]
    assert [code[order].tolist() for code, order in zip(codes, orders, strict=True)] == [
        [0, 2, 2, 2, 3, 1, 1, 1, 3, 2, 2, 2],
        [0, 4, 4, 1, 3, 3, 1, 4, 4, 1, 3, 3],
        [0, 1, 4, 1, 1, 4, 4, 1, 1, 1, 4, 4],
        [0, 1, 4, 1, 1, 4, 4, 1, 1, 1, 4, 4],
    ]


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 5), (6, 1), (4, 7), (7, 4)])
def test_each_path_visits_every_pixel_once_by_neighbours(height, width):
    for order in scan_orders(height, width, CPU).orders.numpy():
        assert sorted(order) == list(range(height * width))
        for axis in divmod(order, width):
            assert (abs(axis[1:] - axis[:-1]) <= 1).all()


@pytest.mark.parametrize("shape", SCAN_SHAPES)
def test_forward_and_backward_match_a_float64_loop(shape):
    assert_matches_loop(portable, scan_inputs(*shape))


def test_it_stays_in_float32_under_autocast():
    inputs = scan_inputs(1, 3, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = selective_scan(*inputs)
    assert torch.equal(out, selective_scan(*inputs))


def test_nan_is_not_swallowed():
    inputs = scan_inputs(1, 3, 4, 8)
    inputs[2][0, 0] = torch.nan
    assert selective_scan(*inputs)[..., 0].isnan().all()


def test_wrong_shapes_never_reach_a_kernel():
    signal, *others = scan_inputs(1, 3, 4, 8)
    with pytest.raises(ValueError, match="shapes"):
        selective_scan(signal[:, :5], *others)
