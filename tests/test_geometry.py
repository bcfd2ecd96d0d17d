import itertools
import random

import cv2
import numpy as np
import pytest

from helpers import texture
from xrayprep.dataset import annotate, areas, make_shape, rasterise
from xrayprep.dataset.shapes import clip
from xrayprep.geometry import Transform, transform_annotations, transform_image

W, H = 61, 37
ORIENTATIONS = list(itertools.product([False, True], repeat=3))
RING = np.pad(np.zeros((2, 3), bool), ((1, 2), (3, 1)), constant_values=True)
SHAPES = [
    make_shape("rectangle", [40, 30, 3, 5]),
    make_shape("polygon", [2.2, 3.1, 50.3, 4.4, 48.1, 30.2, 30.4, 8.3, 4.3, 33.1]),
    make_shape("circle", [57.2, 20.1, 57.2, 29.4]),
    make_shape("linestrip", [5.1, 30.3, 20.2, 10.1, 55.3, 2.2]),
    make_shape("point", [1.2, 2.3]),
    make_shape("mask", [50, 28], mask=RING),
]


def matrix(transform):
    """The same move as a plain affine matrix on pixel indices."""
    width, height = (H, W) if transform.transpose else (W, H)
    move = np.eye(3)[[1, 0, 2]] if transform.transpose else np.eye(3)
    if transform.flip_x:
        move = np.array([[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]]) @ move
    if transform.flip_y:
        move = np.array([[1, 0, 0], [0, -1, height - 1], [0, 0, 1]]) @ move
    return (np.array([[1, 0, transform.dx], [0, 1, transform.dy], [0, 0, 1]]) @ move)[:2]


def warped(pixels, transform, fill=0):
    size = transform.size_after(W, H)
    return cv2.warpAffine(
        pixels, matrix(transform), size, flags=cv2.INTER_NEAREST, borderValue=fill
    )


def painted(annotations, width, height):
    canvas = np.zeros((height, width), np.uint8)
    for annotation in annotations:
        left, top, patch = rasterise(annotation)
        canvas[top : top + patch.shape[0], left : left + patch.shape[1]] |= patch
    return canvas


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32, np.float64])
def test_pixels_move_exactly_as_an_affine_matrix_moves_them(orientation, dtype):
    pixels = texture(0, W, H, dtype)
    transform = Transform(*orientation, dx=5, dy=-3)
    moved = transform_image(pixels, transform)
    assert moved.dtype == dtype
    assert np.array_equal(moved, warped(pixels, transform, float(np.median(pixels))))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.float64])
def test_a_quarter_turn_of_colour_equals_numpys(dtype):
    pixels = np.dstack([texture(seed, W, H, dtype) for seed in range(3)])
    turned = transform_image(pixels, Transform(transpose=True, flip_y=True))
    assert np.array_equal(turned, np.rot90(pixels))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.kind)
def test_a_label_covers_exactly_the_moved_pixels_of_its_defect(shape):
    annotation = clip(annotate("pore", [shape]), W, H)
    before = painted([annotation], W, H)
    rng = random.Random(0)
    for orientation in ORIENTATIONS * 4:
        transform = Transform(*orientation, dx=rng.randint(-20, 20), dy=rng.randint(-20, 20))
        moved = transform_annotations([annotation], transform, W, H)
        assert np.array_equal(
            painted(moved, *transform.size_after(W, H)), warped(before, transform)
        )


def test_a_cut_outline_gets_the_box_of_what_is_left():
    wedge = annotate("crack", [make_shape("polygon", [0, 0, 40, 20, 0, 20])])
    (moved,) = transform_annotations([wedge], Transform(dx=-30), W, H)
    assert moved.box == (0, 15, 10, 20)


def test_a_turned_circle_stays_a_circle_of_its_size():
    pore = annotate("pore", [make_shape("circle", [20, 10, 23, 14])])
    (moved,) = transform_annotations([pore], Transform(transpose=True, flip_x=True), W, H)
    assert moved.shapes[0].kind == "circle"
    assert moved.xywh == (H - 15, 15, 10, 10)


def test_a_bow_tie_across_a_tile_edge_keeps_both_lobes():
    bow = annotate("crack", [make_shape("polygon", [10, 10, 30, 30, 30, 10, 10, 30])])
    assert areas([bow]) == [200]
    (tile,) = transform_annotations([bow], Transform.crop(0, 0, 25, H), W, H)
    assert len(tile.shapes) == 2
    assert areas([tile]) == [125]
