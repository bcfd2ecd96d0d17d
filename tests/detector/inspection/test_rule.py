"""Limits on outlines: sizes, porosity and spacing."""

import math
import tomllib

import numpy as np
import pytest
import shapely
from shapely import affinity

from xrayprep.errors import UsageError
from xrayprep.images import Spacing
from xrayprep_detector import Detection, Limits, load_limits
from xrayprep_detector.inspection.bounds import from_table
from xrayprep_detector.inspection.crowding import clusters, gaps, worst_square
from xrayprep_detector.inspection.measuring import measured

BLANK = np.zeros((100, 100), np.uint8)


def defect(label, region):
    return Detection.from_arrays(label, 0.9, region.bounds, region.exterior.coords[:-1])


def pore(x, y, diameter, label="pore"):
    return defect(label, shapely.Point(x, y).buffer(diameter / 2, quad_segs=32))


def square(x, y, side, label="pore"):
    return Detection(label, 0.9, (x, y, side, side))


def crack(degrees, length=40):
    return defect("crack", affinity.rotate(shapely.box(30, 50, 30 + length, 50.5), degrees))


def assess(text, detections, spacing=None):
    found = [measured(each, spacing) for each in detections]
    return from_table(tomllib.loads(text), Limits).assess(found, BLANK, spacing)


@pytest.mark.parametrize("key", ["max-length", "max-size"])
@pytest.mark.parametrize("degrees", [0, 20, 45, 90, 135])
def test_a_crack_has_its_length_at_any_angle(key, degrees):
    assert assess(f"{key} = '39.9px'", [crack(degrees)]).verdict.result == "reject"
    assert assess(f"{key} = '40.1px'", [crack(degrees)]).verdict.result == "pass"


def in_box(detection, bbox):
    return Detection(detection.label, 0.9, bbox, outline=detection.outline)


def piece(left, right, y=50, label="crack"):
    return defect(label, shapely.box(left, y, right, y + 1))


@pytest.mark.parametrize(
    "text, found, result",
    [
        ("max-length = '30px'", [in_box(piece(10, 25), (10, 47, 40, 6))], "undecided"),
        ("max-length = '41px'", [in_box(piece(10, 25), (10, 47, 40, 6))], "pass"),
        ("max-length = '14px'", [in_box(piece(10, 25), (10, 47, 40, 6))], "reject"),
        ("max-area = '39px2'", [in_box(piece(10, 25), (10, 47, 40, 6))], "undecided"),
        ("max-area = '41px2'", [in_box(piece(10, 25), (10, 47, 40, 6))], "pass"),
        # Across a box of 40 by 40, it is 57 long.
        ("max-length = '50px'", [in_box(crack(45, 20), (20, 30, 40, 40))], "undecided"),
        ("max-length = '30px'", [piece(0, 20), piece(26, 46)], "undecided"),
        ("max-size = '60px'", [piece(0, 20), piece(52, 72), piece(26, 46)], "undecided"),
        ("max-length = '47px'", [piece(0, 20), piece(26, 46)], "pass"),
        ("max-length = '30px'", [piece(0, 20), piece(41, 61)], "pass"),
        ("max-length = '22px'", [piece(0, 20), piece(2, 22, y=60)], "pass"),
        ("max-length = '22px'", [piece(0, 20), piece(26, 46, label="pore")], "pass"),
        ("max-size = '15px'", [square(0, 0, 10, "crack"), square(9, 9, 10, "crack")], "undecided"),
        ("max-length = '11px'", [pore(20, 20, 10), pore(32, 20, 10)], "pass"),
        ("ignore-below = '25px'", [piece(0, 20), piece(26, 46)], "undecided"),
    ],
)
def test_a_part_passes_only_with_its_defects_at_their_largest(text, found, result):
    verdict = assess(text, found).verdict
    assert verdict.result == result
    assert result != "undecided" or "may be longer" in verdict.reasons[0]
    in_mm = text.replace("px", "mm")
    assert assess(in_mm, found, Spacing(1, 1, "part")).verdict.result == result


def test_the_outlines_of_labels_are_whole():
    found = [piece(0, 20), piece(26, 46)]
    assert Limits(max_length="30px").assess(found, BLANK, None, exact=True).verdict == ("pass", ())


def test_ignoring_small_defects_lets_no_diagonal_crack_through():
    assert assess("ignore-below = '35px'", [crack(45)]).verdict.result == "reject"


PAIR = [square(10, 10, 10), square(25, 10, 10)]
"""5 pixels apart, which is 0.44 of their diameter of 11.3."""
SPACED = "min-spacing = 0.45\n"
SQUARE = "reference-square = '20px'\n"


@pytest.mark.parametrize(
    ("text", "found", "reasons"),
    [
        ("max-diameter = '10.1px'", [pore(50, 50, 10), crack(45)], []),
        (
            "max-diameter = '9px'",
            [pore(50, 50, 10)],
            ["pore: 1 over 9 px in diameter, up to 10 px"],
        ),
        ("max-area = '100px2'", PAIR, []),
        ("max-area = '99 px²'", PAIR, ["pore: 2 over 99 px2 in area, up to 100 px2"]),
        (
            "max-length = '14.1px'",
            PAIR[:1],
            ["pore: 1 over 14.1 px in length, up to 14.14 px"],
        ),
        # A class's own limit replaces the general one of that measure, and no other.
        ("max-area = '1px2'\nclasses.pore.max-area = '100px2'", PAIR, []),
        ("max-area = '1px2'\nclasses.pore.max-length = '20px'", PAIR, ["in area"]),
        ("max-area = '99px2'\nignore-below = '11px'", PAIR, ["in area"]),
        ("min-spacing = 0.44\nmax-count = 2", PAIR, []),
        (
            SPACED + "max-count = 2",
            PAIR,
            ["pore: 1 cluster with a spacing under 0.45 × diameter, 0 allowed"],
        ),
        (SPACED + "max-count = 1\nmax-area = '200px2'", PAIR, []),
        (SPACED + "max-area = '199px2'", PAIR, ["up to 200 px2 in a cluster of 2"]),
        (SPACED + "max-length = '26px'", PAIR, ["up to 26.9 px in a cluster of 2"]),
        (SPACED + "max-area = '200px2'\nmax-clusters = 0", PAIR, ["all classes: 1 cluster"]),
        (SPACED + "max-count = 1\nmax-clusters = 1", PAIR, []),
        (SPACED + "max-area = '100px2'", [PAIR[0], square(25, 10, 9)], []),
        (
            SPACED + "max-area = '900px2'\nclasses.crack.max-area = '150px2'",
            [PAIR[0], square(25, 10, 10, "crack")],
            ["crack: 1 over 150 px2"],
        ),
        (
            "max-area = '100px2'\nclasses.pore.min-spacing = 1",
            [PAIR[0], square(25, 10, 10, "crack")],
            [],
        ),
        (SQUARE + "max-porosity = '38%'", PAIR, []),
        (
            SQUARE + "max-porosity = '37%'",
            PAIR,
            ["all classes: 37.5% porosity in a square of 20 px, 37% allowed"],
        ),
        (SQUARE + "max-porosity = '37%'\nignore-below = '11px'", PAIR, ["37.5% porosity"]),
        (SQUARE + "max-porosity = '1%'\nclasses.pore.ignore = true", PAIR, []),
        (SQUARE + "classes.pore.max-porosity = '25%'", PAIR[:1] * 2, []),
        (SQUARE + "classes.pore.max-porosity = '25%'", [crack(0)], ["crack: 1 found, 0 allowed"]),
    ],
)
def test_limits(text, found, reasons):
    verdict = assess(text, found).verdict
    assert verdict.result == ("reject" if reasons else "pass")
    assert all(part in whole for part, whole in zip(reasons, verdict.reasons, strict=True))


def test_oblong_pixels_change_gaps_and_squares():
    text = "min-spacing = 0.5\nmax-area = '20mm2'"
    assert assess(text, PAIR, Spacing(0.2, 0.8, "part")).verdict.result == "pass"
    assert assess(text, PAIR, Spacing(0.8, 0.2, "part")).verdict.result == "reject"
    text = "reference-square = '8mm'\nmax-porosity = '1%'"
    [breach] = assess(text, PAIR, Spacing(0.8, 0.2, "part")).breaches
    assert (breach.measure, breach.found, breach.detections) == ("porosity", "50%", (0, 1))
    assert np.ptp(breach.outlines[0], axis=0) == pytest.approx((40, 10))


@pytest.mark.parametrize("text", ["max-area = '9mm2'", "reference-square = '9mm'"])
def test_millimetres_need_a_pixel_size(text):
    assert assess(text, []).verdict.result == "undecided"


def scattered(seed, count=25):
    rng = np.random.default_rng(seed)
    return [shapely.Point(rng.uniform(0, 100, 2)).buffer(rng.uniform(0.3, 6)) for _ in range(count)]


@pytest.mark.parametrize(("seed", "side"), [(0, 8), (1, 15), (2, 30), (3, 50), (4, 200)])
def test_the_worst_square_is_that_of_a_search_of_every_position(seed, side):
    regions = [*scattered(seed), shapely.LineString([(0, 3), (100, 90)]).buffer(0.4)]
    whole, per_unit = shapely.union_all(regions), 5
    grid = (np.arange(120 * per_unit) + 0.5) / per_unit - 10
    shapely.prepare(whole)
    mask = np.pad(shapely.contains_xy(whole, grid, grid[:, None]), (1, 0))
    sums, n = mask.cumsum(0).cumsum(1), min(side, 120) * per_unit
    most = (sums[n:, n:] - sums[:-n, n:] - sums[n:, :-n] + sums[:-n, :-n]).max()
    share, found = worst_square(regions, side)
    assert share == pytest.approx(most / (side * per_unit) ** 2, 0.01)
    assert share == pytest.approx(found.intersection(whole).area / side**2)


@pytest.mark.parametrize("seed", range(3))
def test_clusters_are_the_connected_groups_of_close_pairs(seed):
    from scipy.sparse.csgraph import connected_components

    regions = scattered(seed, 40)
    close = [
        [a.distance(b) < 1.5 * 2 * math.sqrt(min(a.area, b.area) / math.pi) for a in regions]
        for b in regions
    ]
    count, numbers = connected_components(np.array(close))
    found = clusters(range(40), [pair[:2] for pair in gaps(regions, 1.5)])
    assert sorted(found) == [np.flatnonzero(numbers == each).tolist() for each in range(count)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-area = '3mm'", "an area is a number with its unit, such as 3mm2"),
        ("max-diameter = '3mm2'", "a size is a number with its unit"),
        ("max-porosity = 0.03", "max-porosity takes a share with its unit"),
        ("max-porosity = '3%'", "needs a reference-square"),
        ("classes.pore.max-porosity = '3%'", "needs a reference-square"),
        ("reference-square = '0mm'", "larger than 0"),
        ("max-clusters = 1", "needs a min-spacing"),
        ("min-spacing = '2mm'", "a number without quotes"),
        ("min-spacing = nan", "diameters over 0"),
        ("max-turn = 200", "from 0 to 180"),
        ("zones.hub.max-count = 1", "zones need `references`"),
        ("zones.hub.max-cont = 1", "under [zones.hub], unknown setting 'max-cont'"),
        ("zones.hub.pore.max-count = 1", "did you mean [zones.hub.classes.pore]?"),
        ("zones.hub.classes.pore.max-area = 1", "under [zones.hub.classes.pore], max-area"),
        ("zones.hub = {ignore = true, max-count = 1}", "a zone that is ignored"),
        ("references = 'nowhere'", "nowhere"),
        ("references = ''", "references"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(tmp_path, text, message):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(UsageError, match=r"limits\.toml") as error:
        load_limits(tmp_path / "limits.toml")
    assert message in str(error.value)


def test_the_manual_and_the_example_hold():
    from manual import ROOT, blocks

    text = next(text for language, _, text in blocks("inspection.md") if language == "toml")
    page, spacing = (ROOT / "docs/inspection.md").read_text("utf-8"), Spacing(0.1, 0.1, "part")
    close, spaced = [pore(20, 20, 15), pore(45, 20, 15)], "min-spacing = 1.5\n"
    for rule, found in (
        (text, [pore(50, 50, 25)]),
        (text, [defect("crack", shapely.Polygon([(0, 0), (30, 40), (1, 0)]))]),
        (text, [pore(15 * n, 50, 10, "pore" if n % 2 else "void") for n in range(6)]),
        (spaced + "max-diameter = '2mm'", close),
        (spaced + "max-diameter = '2.5mm'\nmax-clusters = 0", close),
    ):
        [reason] = assess(rule, found, spacing).verdict.reasons
        assert f"`{reason}`" in page
    example = (ROOT / "examples/limits.toml").read_text()
    results = [assess(example, each, spacing).verdict.result for each in (close[:1], close)]
    assert results == ["pass", "reject"]
