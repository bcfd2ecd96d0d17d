import itertools

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import save, shape, texture, write_labelme
from xrayprep.dataset import annotate, make_shape
from xrayprep_detector import Detector, ModelCard, TrainOptions
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.input_settings import Preprocessing, Tiling
from xrayprep_detector.inference.merging import average_mirrors, join_tiles
from xrayprep_detector.inference.tiling import cover, views_of
from xrayprep_detector.models import TINY
from xrayprep_detector.training.framing import choose_framing
from xrayprep_detector.training.settings import make_plan

TILING = Tiling(overlap=32, reduction=0.25)
GREY, WHITE = 150, 255


class Blobs:
    """Stands in for a network: every connected blob that is grey, or white, is a defect."""

    description = "connected components"

    def __init__(self):
        self.shapes = set()
        self._rng = np.random.default_rng(0)

    def run(self, images):
        self.shapes.add(images.shape[1:])
        return [self._found(image[0]) for image in images]

    def heat(self, image, choose, kind):
        found, heat = self._found(image[0]), np.zeros(image.shape[1:], np.float32)
        boxes = found.boxes[choose(found._replace(scores=np.ones_like(found.scores)))]
        for left, top, right, bottom in np.rint(boxes * np.tile(heat.shape[::-1], 2)).astype(int):
            heat[top:bottom, left:right] = 1
        return heat

    def _found(self, image):
        white = image >= 0.8
        # Scaling gives a white blob a grey rim.
        rim = cv2.dilate(white.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
        masks = [(image > 0.3) & ~rim, white]
        rows = [cv2.connectedComponentsWithStats(m.astype(np.uint8))[2][1:, :4] for m in masks]
        boxes = np.concatenate(rows).astype(float)
        boxes[:, 2:] += boxes[:, :2]
        scores = np.sort(self._rng.uniform(0.6, 1, len(boxes)))[::-1]
        return Detections(
            boxes / np.tile(image.shape[::-1], 2), scores, np.zeros(len(boxes), np.int64)
        )


def detector(tiling=TILING, canvas=(128, 96), **keys):
    preprocessing = Preprocessing(canvas, tiling=tiling)
    card = ModelCard(name="blobs", config=TINY, classes=("pore",), preprocessing=preprocessing)
    return Detector(card, Blobs(), **keys)


def check(size, boxes, model=None, shades=None):
    image = np.zeros(size[::-1], np.uint8)
    for (x, y, width, height), shade in zip(boxes, shades or [WHITE] * len(boxes), strict=True):
        image[y : y + height, x : x + width] = shade
    found = np.array([each.bbox for each in (model or detector()).detect(image, threshold=0.3)])
    assert len(found) == len(boxes), (boxes, found)
    for box in boxes:
        # Only a defect longer than the overlap may come from the reduced view.
        slack = 8 if max(box[2:]) > 24 else 0.01
        assert abs(found - box).max(1).min() <= slack, (box, found)


@pytest.mark.parametrize("sides", [(2, 2), (9, 6), (30, 31), (45, 40), (150, 12), (200, 170)])
def test_a_defect_is_found_once_wherever_the_seams_fall(sides):
    for shift in range(0, 130, 3):
        check((420, 330), [(60 + shift, 20 + shift, *sides)])


def test_neighbours_stay_apart():
    for shift in range(60, 140, 2):
        check((420, 330), [(shift + 7 * i, shift + 7 * j, 6, 6) for i in range(3) for j in (0, 1)])


def test_a_small_defect_inside_a_large_one_stays():
    for shift in range(0, 100, 7):
        boxes = [(40 + shift, 30 + shift, 150, 140), (100 + shift, 90 + shift, 8, 8)]
        check((420, 330), boxes, shades=[GREY, WHITE])


def test_a_crack_is_followed_along_a_film():
    # One pixel wide, it has faded from the reduced view.
    check((6000, 90), [(700, 40, 2100, 1), (5990, 3, 5, 5), (0, 80, 4, 4)])


def test_hundreds_of_pores_up_to_the_stated_cap():
    pores = [(10 + 25 * i, 10 + 25 * j, 5, 5) for i in range(16) for j in range(12)]
    check((420, 330), pores)
    assert detector().max_detections == 300
    image = np.kron(np.indices((80, 80)).prod(0) % 2 * 255, np.ones((6, 6))).astype(np.uint8)
    assert len(detector(limit=50).detect(image)) == 50


@pytest.mark.parametrize("size", [(40, 30), (128, 96), (129, 97), (96, 128), (1000, 20)])
@pytest.mark.parametrize("tiling", [TILING, None])
@pytest.mark.parametrize("flips", [False, True])
def test_the_network_only_ever_gets_its_canvas(size, tiling, flips):
    model = detector(tiling, flips=flips)
    image = np.zeros(size[::-1], np.uint8)
    image[2:12, 3:19] = WHITE
    [found] = model.detect(image)
    assert found.bbox == pytest.approx((3, 2, 16, 10), abs=0.01 if tiling else 1 + max(size) / 100)
    assert model.engine.shapes == {(1, 96, 128)}


def test_heat_lies_only_on_what_is_reported():
    image = np.zeros((96, 300), np.uint8)
    for left in (20, 50, 100, 250):
        image[40:46, left : left + 6] = WHITE
    model = detector(limit=1)
    [found] = model.detect(image)
    model = detector(limit=1)
    heat = model.heatmap(model.prepare(image))
    assert cv2.boundingRect((heat > 0).astype(np.uint8)) == pytest.approx(found.bbox, abs=4)


def test_tiles_cover_everything_and_overlap():
    rng = np.random.default_rng(0)
    for side, overlap in zip(rng.integers(1, 3000, 200), rng.integers(1, 64, 200), strict=True):
        lefts = [view.left for view in cover((side, 1), (128, 128), overlap)]
        assert lefts[0] == 0 and lefts[-1] == max(0, side - 128)
        assert all(0 < b - a <= 128 - overlap for a, b in itertools.pairwise(lefts))


def look(*rows):
    table = np.array(rows, float).reshape(-1, 5)
    return Detections(table[:, :4], table[:, 4], np.zeros(len(table), np.int64))


def test_tiles_that_hold_a_defect_whole_vote_on_it():
    preprocessing = Preprocessing((128, 96), tiling=TILING)
    views = views_of((192, 96), preprocessing)
    assert [(view.left, view.reduced) for view in views] == [(0, False), (64, False), (0, True)]
    alone, disputed = (10, 0, 20, 10, 0.7), (90, 20, 100, 30, 0.8)
    left = look((90, 40, 100, 50, 0.9), disputed, alone, (100, 60, 128, 70, 0.1))
    right = look((36, 60, 70, 70, 0.5), (26, 40, 36, 50, 0.3))
    joined = join_tiles([left, right, look()], views, preprocessing, (192, 96), 10)
    assert joined.boxes[:, 1].tolist() == [0, 40, 60, 20]
    assert joined.scores == pytest.approx([0.7, 0.6, 0.5, 0.4])


def test_flips_average_mirrors():
    looks = [look((50, 0, 60, 9, 0.9), (0, 0, 10, 10, 0.6)), look((3, 0, 13, 10, 0.3))]
    voted = average_mirrors([*looks, look((1, 0, 11, 10, 0.3)), look()])
    assert voted.scores == pytest.approx([0.3, 0.225])
    assert voted.boxes == pytest.approx(np.array([(1, 0, 11, 10), (50, 0, 60, 9)]))


def samples_of(folder, size, side, count=2):
    for number in range(count):
        path = save(folder / f"{number}.png", texture(number, *size, dtype=np.uint8))
        pore = shape(points=((20, 20), (20 + side, 20 + side)))
        write_labelme(path.with_suffix(".json"), path.name, [pore], size)
    return xrayprep.load(folder).samples


@pytest.mark.parametrize(
    ("size", "side", "canvas", "scale"),
    [
        ((1024, 1024), 8, (256, 256), 1),
        ((3000, 100), 10, (256, 128), 1),
        ((3000, 600), 40, (256, 256), 0.5),
        ((1024, 768), 120, (192, 160), None),
        ((400, 300), 5, (384, 288), None),
    ],
)
def test_tiles_are_chosen_where_scaling_would_lose_defects(tmp_path, size, side, canvas, scale):
    framing = choose_framing(samples_of(tmp_path, size, side), None, None, on_cpu=True)
    assert (framing.canvas, framing.tiling and framing.tiling.scale) == (canvas, scale)


def test_defects_that_scaling_loses_are_counted_and_kept(tmp_path):
    samples = samples_of(tmp_path, (1024, 1024), 6)
    plan = make_plan(TrainOptions(tile=False), samples, on_cpu=True)
    assert "2 of 2 defects are under 4 pixels" in plan.framing.describe(samples)[-1]
    tiled = make_plan(TrainOptions(model="wheel-n"), samples, on_cpu=True)
    assert "warning" not in "".join(tiled.framing.describe(samples))
    assert tiled.per_epoch == 2 * 16 / tiled.batch


def test_the_checkpoint_remembers_its_tiles(quick, tmp_path):
    samples_of(tmp_path / "data/train", (300, 200), 6)
    model = Detector.load(quick(tmp_path / "data", image_size=64, allow_leaks=True).best)
    assert model.card.preprocessing.tiling.scale == 1
    image = model.prepare(texture(0, 200, 90))
    assert image.size == (200, 90) and model.heatmap(image).shape == (90, 200)
    assert max(each.bbox[0] for each in model.detect(texture(0, 900, 70), threshold=0)) > 64


@pytest.mark.parametrize(("box", "scale"), [((9, 9, 80, 80), 0.25), ((9, 9, 694, 13), 1)])
def test_whole_frames_are_scaled_as_far_as_their_defects_stay_wide(tmp_path, box, scale):
    [sample, *_] = samples_of(tmp_path, (1024, 1024), 6)
    defect = annotate("pore", [make_shape("rectangle", box)])
    plan = make_plan(TrainOptions(), [replace(sample, annotations=(defect,))], on_cpu=True)
    assert plan.framing.tiling.scale == scale
