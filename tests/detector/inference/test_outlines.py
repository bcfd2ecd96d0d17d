import numpy as np
import pytest
import shapely
from shapely import affinity
from skimage.measure import find_contours

from xrayprep.errors import XrayprepError
from xrayprep_detector import Detector, ModelCard
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.input_settings import Preprocessing, Tiling
from xrayprep_detector.inference.merging import join_masks
from xrayprep_detector.inference.outlines import with_outlines
from xrayprep_detector.inference.preprocessing import Prepared, network_inputs
from xrayprep_detector.inference.tiling import views_of
from xrayprep_detector.measures import measure, outline_region
from xrayprep_detector.models import FcnConfig


def ellipse(x, y, long, short, degrees=0):
    return affinity.rotate(
        affinity.scale(shapely.Point(x, y).buffer(0.5), long, short), degrees, (x, y)
    )


def logits(region, size=(160, 120)):
    """A sure network's mask: four times the signed distance to the region's edge."""
    xs, ys = np.meshgrid(np.arange(size[0]) + 0.5, np.arange(size[1]) + 0.5)
    away = shapely.distance(region.boundary, shapely.points(xs, ys))
    return np.float32(4 * np.where(shapely.contains_xy(region, xs, ys), away, -away))


def found_at(*boxes, labels=None):
    scores = np.linspace(0.9, 0.5, len(boxes))
    return Detections(np.array(boxes, float), scores, np.array(labels or [0] * len(boxes)))


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_an_outline_has_the_true_size_at_any_angle(seed, follow):
    rng = np.random.default_rng(seed)
    long = rng.uniform(8, 80)
    truth = ellipse(*rng.uniform(55, 65, 2), long, rng.uniform(4, 8), rng.uniform(0, 180))
    mask = logits(truth)
    [outline] = with_outlines(found_at(truth.bounds), mask, 0.1, follow=follow).outlines
    region = outline_region(outline)
    assert measure(region)[1:] == pytest.approx(measure(truth)[1:], rel=0.05)
    [reference] = find_contours(mask, 0)
    assert region.hausdorff_distance(shapely.Polygon(reference[:, ::-1] + 0.5)) < 0.8


def test_neighbours_keep_their_own_outlines():
    one, other = ellipse(40, 40, 12, 12), ellipse(54, 40, 12, 12)
    found = with_outlines(found_at(one.bounds, other.bounds), logits(one | other), 0.1, follow=True)
    for outline, truth in zip(found.outlines, (one, other), strict=True):
        assert outline_region(outline).hausdorff_distance(truth) < 0.5


def test_a_crack_found_in_pieces_is_one_detection_of_its_whole_length():
    crack = ellipse(80, 60, 140, 6)
    pieces = found_at((20, 56, 60, 64), (90, 56, 130, 64), (70, 54, 82, 66), labels=[0, 0, 1])
    found = with_outlines(pieces, logits(crack), 0.1, follow=True)
    assert found.labels.tolist() == [0, 1]
    assert found.boxes[0] == pytest.approx(crack.bounds, abs=2)
    assert measure(outline_region(found.outline(0))).length == pytest.approx(140, abs=3)
    unfollowed = with_outlines(pieces, logits(crack), 0.1, follow=False)
    assert np.array_equal(unfollowed.boxes, pieces.boxes)


def test_a_defect_that_the_mask_hardly_shows_keeps_its_box():
    found = found_at((20, 20, 80, 80), (100, 20, 120, 40), (0, 0, 0.1, 0.1))
    outlined = with_outlines(found, logits(ellipse(50, 50, 6, 6)), 0.1, follow=True)
    assert outlined.outlines == (None, None, None)
    assert outlined.outline(0).tolist() == [[20, 20], [80, 20], [80, 80], [20, 80]]


def frames(scale=1.0, max_side=128):
    return Preprocessing(
        (64, 64), tiling=Tiling(scale=scale, overlap=32, reduction=1, max_side=max_side)
    )


@pytest.mark.parametrize("size", [(31, 17), (128, 100), (129, 300), (1000, 40)])
def test_the_masks_of_tiles_join_into_the_whole(size):
    whole = np.random.default_rng(0).random(size[::-1], np.float32)
    views, padded = views_of(size, frames()), np.pad(whole, (0, 128))
    assert all(max(view.canvas) <= 128 for view in views)
    assert (len(views) == 1) == (max(size) <= 128)
    parts = [padded[v.top :, v.left :][: v.canvas[1], : v.canvas[0]] for v in views]
    assert np.array_equal(join_masks([found_at()._replace(mask=m) for m in parts], views), whole)


class Thresholder:
    """A stand-in network: what is bright is one defect."""

    description = "bright"

    def run(self, images):
        return [self._found(image[0]) for image in images]

    @staticmethod
    def _found(grey):
        rows, columns = np.nonzero(grey > 0.5)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else []
        boxes = np.reshape(box, (-1, 4)) / np.tile(grey.shape[::-1], 2)
        count = len(boxes)
        return Detections(boxes, np.full(count, 0.9), np.zeros(count, int), None, 20 * grey - 10)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize(("scale", "max_side"), [(1, 512), (0.5, 512), (1, 128)])
def test_detect_gives_outlines_in_the_images_own_pixels(scale, max_side, flips):
    truth = ellipse(130, 70, 150, 14, 25)
    image = np.uint8(255 * (0.5 + logits(truth, (301, 170)) / 8).clip(0, 1))
    card = ModelCard(
        name="bright",
        config=FcnConfig(exact_outlines=True),
        classes=("crack",),
        preprocessing=frames(scale, max_side),
    )
    [found] = Detector(card, Thresholder(), flips=flips).detect(image)
    assert found.region.hausdorff_distance(truth) < 2
    assert found.area == pytest.approx(truth.area, rel=0.04)


def test_a_crack_does_not_swallow_a_faint_defect_whose_box_it_grazes():
    crack, beside = ellipse(80, 60, 140, 6, 30), (88, 34, 118, 64)
    found = with_outlines(found_at(crack.bounds, beside), logits(crack), 0.1, follow=True)
    assert len(found.boxes) == 2 and tuple(found.boxes[1]) == beside


def test_a_lesser_piece_does_not_stand_for_a_defect_that_runs_out_of_its_box():
    main, lesser = shapely.box(0, 0, 160, 52), ellipse(50, 57, 12, 5)
    found = with_outlines(found_at((40, 47, 60, 60)), logits(main | lesser), 0.1, follow=False)
    assert found.outlines == (None,)


class Fixed:
    """A stand-in network that sees a crack in three weak pieces, and a weaker pore."""

    description = "fixed"

    def __init__(self):
        self.mask = logits(ellipse(80, 30, 140, 6) | ellipse(40, 90, 12, 12), (160, 128))
        pieces = [(x, 26, x + 30, 34) for x in (20, 60, 100)]
        self.boxes = np.divide([*pieces, (34, 84, 46, 96)], (160, 128) * 2)

    def run(self, images):
        scores = np.array([0.3, 0.29, 0.28, 0.27])
        return [Detections(self.boxes, scores, np.zeros(4, int), None, self.mask)]

    def heat(self, image, choose, kind):
        return np.full(image.shape[1:], len(choose(self.run(image)[0])), np.float32)


def following(engine, **settings):
    config = FcnConfig(exact_outlines=True)
    card = ModelCard(name="fixed", config=config, classes=("a",), preprocessing=frames(1, 512))
    return Detector(card, engine, **settings)


BLANK = np.zeros((128, 160), np.uint8)


@pytest.mark.parametrize(("limit", "lengths"), [(1, [140]), (2, [140, 12]), (3, [140, 12])])
def test_the_pieces_of_a_crack_do_not_use_up_the_limit(limit, lengths):
    found = following(Fixed(), limit=limit).detect(BLANK, threshold=0.2)
    assert [each.length for each in found] == pytest.approx(lengths, abs=3)


def test_the_heat_map_is_hot_for_a_crack_whose_pieces_fall_short():
    detector = following(Fixed())
    assert len(detector.detect(BLANK, threshold=0.4)) == 1
    assert detector.heatmap(detector.prepare(BLANK), threshold=0.4).max() == 1


def test_a_mask_that_is_not_finite_is_refused():
    engine = Fixed()
    engine.mask[30, 80] = np.nan
    with pytest.raises(XrayprepError, match="not finite"):
        following(engine).detect(BLANK)


def test_the_mask_bears_a_detection_out_or_speaks_against_it():
    ragged = ellipse(60, 60, 40, 30)
    found = found_at((110, 10, 150, 50), ragged.bounds)._replace(scores=np.array([0.3, 0.2]))
    weighed = with_outlines(found, logits(ragged), 0.1, follow=True)
    assert weighed.boxes[0] == pytest.approx(ragged.bounds, abs=0.5)
    assert weighed.scores == pytest.approx([0.2**0.5, 0], abs=0.02)


def test_a_whole_frame_ends_in_no_step():
    ramp = np.uint8(np.add.outer(np.arange(50), np.arange(70)))
    [pixels] = network_inputs(Prepared(ramp, (70, 50)), views_of((70, 50), frames()))
    assert pixels.shape == (1, 64, 96)
    assert max(abs(np.diff(pixels, axis=axis)).max() for axis in (1, 2)) < 1.01 / 255


def test_a_bent_crack_that_thins_to_a_corner_is_not_given_its_hull():
    mask = np.full((120, 160), -6, np.float32)
    mask[20:24, 10:100] = mask[24:110, 100:104] = 2
    [outline] = with_outlines(found_at((40, 19, 80, 25)), mask, 0.1, follow=True).outlines
    assert np.ptp(outline, axis=0) == pytest.approx((94, 90), abs=2)
    assert shapely.Polygon(outline).area == pytest.approx((mask > 0).sum(), rel=0.3)
