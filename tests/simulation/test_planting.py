import cv2
import numpy as np
import pytest
import shapely
from scipy.spatial.distance import pdist

from xrayprep.errors import UsageError
from xrayprep.simulation import DEFECT_KINDS, kind_named, learn_habits, plant, simulate_wheel

NO_BOXES, NO_LABELS = np.zeros((0, 4)), np.zeros(0, np.int64)
SPOTS = np.array([(70, 30), (130, 60), (80, 100)])


def plate(seed, *, spots=0.0, margin=0.0, noise=0.004):
    """Black surround, a wedge of metal from x = 30 to 170, and open beam; spots are 10 wide."""
    y, x = np.mgrid[:131, :211] + 0.5
    scene = np.select([x < 30, x < 170], [0.02, 0.25 + x / 700], 0.9)
    scene = cv2.GaussianBlur(scene, (0, 0), 2)
    for left, top in SPOTS:
        chord = np.sqrt(np.maximum(1 - ((x - left) ** 2 + (y - top) ** 2) / 25, 0))
        scene *= np.exp(spots * chord)
    scene += np.random.default_rng(seed).normal(0, noise, scene.shape)
    reach = 5 + margin / 2
    boxes = np.hstack([SPOTS - reach, SPOTS + reach]) if spots else NO_BOXES
    return scene.astype(np.float32), boxes, np.zeros(len(boxes), np.int64)


def learnt(classes=("defect",), **settings):
    return learn_habits((plate(seed, **settings) for seed in range(3)), classes)


@pytest.fixture(scope="module")
def habits():
    return learnt(spots=0.15, margin=8)


def plantings(pixels, habits, boxes=NO_BOXES, times=15, **settings):
    rng = np.random.default_rng(1)
    return [plant(pixels, boxes, habits, rng, count=4, **settings) for _ in range(times)]


def inside(shape, boxes, margin=0):
    mask = np.zeros(shape, bool)
    for left, top, right, bottom in np.maximum(boxes + np.array([-1, -1, 1, 1]) * margin, 0):
        mask[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))] = True
    return mask


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("moved_share", [0, 1])
def test_each_label_marks_a_visible_change_and_nothing_else_changes(
    habits, dtype, white, moved_share
):
    pixels = (plate(9)[0] * white).astype(dtype)
    pixels.flags.writeable = False
    for result in plantings(pixels, habits, moved_share=moved_share):
        assert result.pixels.dtype == dtype
        assert result.moved == (bool(moved_share),) * 4
        change = (result.pixels.astype(float) - pixels) / white
        assert not change[~inside(pixels.shape, result.boxes, 4)].any()
        assert change.min() >= 0
        for box in result.boxes:
            own = change * inside(pixels.shape, box[None])
            # A matched filter's signal-to-noise ratio, at Rose's criterion of 3 to 5 or above.
            assert np.sqrt((own**2).sum()) / 0.004 > 4


def test_defects_range_from_barely_visible_to_glaring():
    pixels = plate(9)[0]
    peaks = [
        np.abs(result.pixels - pixels)[inside(pixels.shape, box[None])].max() / 0.004
        for result in plantings(pixels, learnt(), times=40)
        for box in result.boxes
    ]
    faint, plain = np.quantile(peaks, [0.1, 0.95])
    assert faint < 2.5 and plain > 15


def test_defects_keep_off_surround_air_text_labels_and_each_other(habits):
    pixels, boxes, _ = plate(9, spots=0.15)
    text = cv2.putText(np.zeros(pixels.shape, np.uint8), "LOT 7", (100, 110), 0, 0.6, 255) > 127
    pixels[text] = 0.6
    forbidden = text | inside(pixels.shape, boxes)
    forbidden[:, :24] = forbidden[:, 176:] = True
    results = plantings(pixels, habits, boxes, times=40)
    assert sum(len(each.boxes) for each in results) > 140
    for result in results:
        assert np.abs(result.pixels - pixels)[forbidden].max() < 0.004 / 10
        shapes = [*map(shapely.Polygon, result.outlines), *shapely.box(*boxes.T)]
        assert shapely.union_all(shapes).area == pytest.approx(shapely.area(shapes).sum())


def test_a_window_of_air_or_surround_alone_gets_nothing_and_one_of_metal_does(habits):
    noise = np.random.default_rng(0).normal(0, 0.004, (80, 80)).astype(np.float32)
    counts = [len(plantings(noise + level, habits)[0].boxes) for level in (0.02, 0.4, 0.9)]
    assert counts == [0, 4, 0]


def test_defects_lie_in_the_metal_of_simulated_wheels():
    wheels = [simulate_wheel(256, rng=seed, defects=0) for seed in range(8)]
    habits = learn_habits([(each.pixels, NO_BOXES, NO_LABELS) for each in wheels], ["pore"])
    walls = [
        wheel.thickness[int(top + bottom) // 2, int(left + right) // 2]
        for wheel in wheels
        for result in plantings(wheel.pixels, habits.for_whole(wheel.pixels), times=5)
        for left, top, right, bottom in result.boxes
    ]
    assert len(walls) > 100
    assert min(walls) > 0
    # With no collimator in view, the darkest area is the hub.
    assert max(walls) > 0.9 * max(wheel.thickness.max() for wheel in wheels)


@pytest.mark.parametrize("offset", [0, 6000])
def test_a_collimator_gets_none_even_where_the_panel_has_an_offset(offset):
    pixels = simulate_wheel(256, rng=1, defects=0).pixels // 2 + np.uint16(offset)
    pixels[:, :80] = np.random.default_rng(0).normal(offset + 300, 10, (256, 80))
    habits = learn_habits([(pixels, NO_BOXES, NO_LABELS)]).for_whole(pixels)
    results = plantings(pixels, habits)
    assert sum(len(each.boxes) for each in results) > 40
    assert all(np.array_equal(each.pixels[:, :76], pixels[:, :76]) for each in results)


@pytest.mark.parametrize("kind", DEFECT_KINDS)
@pytest.mark.parametrize("length", [8, 20, 45])
def test_an_exact_length_and_contrast_with_a_true_outline(kind, length):
    pixels = plate(9, noise=0.002)[0]
    habits = learn_habits([(pixels, NO_BOXES, NO_LABELS)], [kind])
    rng, errors = np.random.default_rng(0), []
    for _ in range(8):
        new = plant(pixels, NO_BOXES, habits, rng, count=1, length=length, contrast_to_noise=(6, 6))
        (outline,) = new.outlines
        change = np.abs(new.pixels - pixels)
        assert shapely.Polygon(outline).is_valid
        assert pdist(outline).max() == pytest.approx(length, rel=0.06)
        shadow = cv2.resize(change, None, fx=4, fy=4) >= 0.2 * change.max()
        errors.append((shapely.Polygon(outline).area * 16 / shadow.sum(), change.max() / 0.002 / 6))
    assert np.median(errors, axis=0) == pytest.approx([1, 1], abs=0.15)


def test_wanted_kinds_and_lengths_are_most_of_what_is_planted():
    pixels = plate(9)[0]
    habits = learn_habits([plate(0)], DEFECT_KINDS, kinds=["crack", "pore"], lengths=(10, 14))
    results = plantings(pixels, habits, times=30)
    lengths = np.array([pdist(each).max() for result in results for each in result.outlines])
    assert {DEFECT_KINDS[at] for result in results for at in result.labels} == {"crack", "pore"}
    assert np.mean((lengths > 8.5) & (lengths < 17)) > 0.65
    assert lengths.max() > 25


@pytest.mark.parametrize(("grain", "margin"), [(0, 0), (1, 9)])
def test_without_labels_boxes_are_tight_unless_the_image_is_unsharp(grain, margin):
    pixels = cv2.GaussianBlur(plate(9)[0], (0, 0), grain) if grain else plate(9)[0]
    result = plantings(pixels, learn_habits([(pixels, NO_BOXES, NO_LABELS)]), times=1, length=12)[0]
    spare = result.boxes[:, 2:] - result.boxes[:, :2] - [np.ptp(o, axis=0) for o in result.outlines]
    assert np.median(spare) == pytest.approx(margin, abs=0.5)


def test_the_change_is_a_factor_so_it_follows_the_exposure(habits):
    pixels = plate(9)[0]
    full, half = (
        plantings(each, habits.for_whole(each), times=1)[0] for each in (pixels, pixels / 2)
    )
    assert len(full.boxes) == 4
    np.testing.assert_allclose(half.pixels * 2, full.pixels, atol=1e-4)


def test_contrast_follows_the_noise(habits):
    def peak(noise):
        pixels = plate(9, noise=noise)[0][:, 45:155]
        return np.median([(each.pixels - pixels).max() for each in plantings(pixels, habits)])

    assert 2.5 < peak(0.008) / peak(0.002) < 5


@pytest.mark.parametrize("margin", [0, 12])
@pytest.mark.parametrize("spots", [0.15, -0.15])
def test_polarity_size_and_looseness_are_the_datasets(margin, spots):
    habits = learnt(spots=spots, margin=margin)
    assert len(habits.real) == 9
    pixels = plate(9)[0]
    sides, extents = [], []
    for result in plantings(pixels, habits):
        change = (result.pixels - pixels) * np.sign(spots)
        assert change.min() >= 0
        for box in result.boxes:
            own = change * inside(pixels.shape, box[None], 2)
            sides.append(box[2] - box[0])
            extents.append((own > 0.2 * own.max()).any(axis=0).sum())
    assert np.median(extents) == pytest.approx(10, abs=2.5)
    assert np.median(sides) == pytest.approx(10 + margin, abs=2)


def test_a_cut_defect_has_the_true_profile_and_none_of_the_noise_around_it(habits):
    for specimen in habits.real:
        y, x = np.indices(specimen.depth.shape)
        x, y = (axis - np.average(axis, weights=specimen.depth) for axis in (x, y))
        chord = np.sqrt(np.maximum(1 - (x * x + y * y) / 25, 0))
        assert np.corrcoef(chord.ravel(), specimen.depth.ravel())[0, 1] > 0.95
        assert specimen.depth[np.hypot(x, y) > 8].max(initial=0) < 0.03


def test_boxes_round_nothing_or_round_an_edge_give_no_real_defect():
    boxes = np.array([[60, 40, 80, 60], [160, 40, 180, 60], [-5, 3, 9, 9], [50, 50, 50, 50]])
    examples = [(plate(seed)[0], boxes, np.zeros(4, np.int64)) for seed in range(5)]
    assert learn_habits(examples).real == ()


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(["defect"], {0}), (["dent", "Gas_Porosity"], {1}), (["dent", "scratch"], set())],
)
def test_synthetic_defects_need_a_matching_name_or_an_only_class(classes, labels):
    habits = learnt(classes, spots=0.15)
    assert {each.label for each in habits.drawn} == labels
    result = plantings(plate(9)[0], habits, times=1, moved_share=0)[0]
    assert set(result.labels.tolist()) == (labels or {0})


def test_names_of_kinds():
    names = ["Cracks", "shrinkage porosity", "slag_2", "blow-hole", "gasket", "气孔"]
    assert list(map(kind_named, names)) == ["crack", "shrinkage", "inclusion", "pore", None, None]


@pytest.mark.parametrize("negative", [False, True])
def test_without_examples_cavities_let_more_through_and_inclusions_less(negative):
    habits = learn_habits([], ["pore", "inclusion"], negative=negative)
    pixels = 1 - plate(9)[0] if negative else plate(9)[0]
    signs = {
        (int(label), np.sign((result.pixels - pixels)[inside(pixels.shape, box[None])].sum()))
        for result in plantings(pixels, habits)
        for box, label in zip(result.boxes, result.labels, strict=True)
    }
    assert signs == ({(0, -1), (1, 1)} if negative else {(0, 1), (1, -1)})


def test_dark_defects_in_the_brightest_metal_show_a_film():
    def examples(turned):
        for seed in range(8):
            pixels, boxes, labels = plate(seed, spots=-0.15)
            pixels[:, 160:] = 0.1 if turned else 0.9
            yield pixels, boxes, labels

    assert [learn_habits(examples(each)).negative for each in (False, True)] == [False, True]


def test_the_bank_is_bounded():
    example = plate(0, spots=0.15)
    assert len(learn_habits(example for _ in range(100)).real) == 256


@pytest.mark.parametrize("shape", [(1, 1), (1, 90), (90, 3), (9, 9), (40, 40)])
def test_tiny_constant_and_non_finite_images(habits, shape):
    flat = np.full(shape, 100, np.uint8)
    assert not len(plantings(flat, learn_habits([(flat, NO_BOXES, NO_LABELS)]))[0].boxes)
    pixels = plate(9)[0][: shape[0], 60 : 60 + shape[1]].copy()
    pixels[0, 0] = np.nan
    for result in plantings(pixels, habits, scale=0.3):
        assert (np.isfinite(result.pixels) == np.isfinite(pixels)).all()


def test_bad_arguments_are_refused(habits):
    rng = np.random.default_rng(0)
    with pytest.raises(UsageError, match="grey"):
        plant(np.zeros((9, 9, 3)), NO_BOXES, habits, rng, count=1)
    with pytest.raises(UsageError, match="moved_share"):
        plant(np.zeros((9, 9)), NO_BOXES, habits, rng, count=1, moved_share=2)
    with pytest.raises(UsageError, match="above 0"):
        plant(np.zeros((9, 9)), NO_BOXES, habits, rng, length=float("nan"))
    with pytest.raises(UsageError, match="no kind"):
        learn_habits([], kinds=["dent"])
    with pytest.raises(UsageError, match="one label"):
        learn_habits([(np.zeros((9, 9)), np.ones((1, 4)), NO_LABELS)])


def test_long_thin_labels_give_long_cracks_but_no_pores_of_their_length():
    lines = np.array([[10.0, top, 190, top + 8] for top in (20, 60, 100)])
    habits = learn_habits([(plate(9)[0], lines, np.zeros(3, np.int64))])
    longest = {each.kind: each.lengths.max() for each in habits.drawn}
    assert longest["crack"] > 150 and longest["pore"] < 30
