"""Zones follow the part, and an image that cannot be aligned does not pass."""

import json

import cv2
import numpy as np
import pytest
import shapely

from detector import spots
from helpers import save, shape, write_labelme
from xrayprep.errors import UsageError
from xrayprep.images import Spacing
from xrayprep.simulation import simulate_wheel
from xrayprep_detector import Detection, load_limits
from xrayprep_detector.inspection.alignment import Template, best_fits
from xrayprep_detector.inspection.pictures import draw_outcome

spot = spots.spot

SIZE = (240, 180)
ZONES = {"strict": ((60, 40), (120, 140)), "lax": ((120, 40), (180, 140))}
RULE = """
[zones.strict]
max-size = "4px"
[zones.lax]
max-size = "20px"
"""


def pose(degrees=0, shift=(0, 0)):
    """Return a motion on continuous coordinates."""
    matrix = cv2.getRotationMatrix2D((SIZE[0] / 2, SIZE[1] / 2), degrees, 1)
    matrix[:, 2] += shift
    return matrix


def seen(scene, matrix=None):
    """Return the middle of a larger scene, after a motion."""
    back = cv2.invertAffineTransform(pose() if matrix is None else matrix)
    points = (np.dstack(np.meshgrid(*map(np.arange, SIZE))) + 0.5) @ back[:, :2].T + back[:, 2]
    points += np.subtract(scene.shape[::-1], SIZE) / 2 - 0.5
    return cv2.remap(scene, np.float32(points), None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def wheel(design=0, rng=0, view="hub"):
    return simulate_wheel(400, rng=rng, design=design, view=view, defects=0).pixels


def star(spokes, hole=False):
    """A wheel about the centre of the image, the same at every spoke but for one hole."""
    y, x = np.mgrid[:400, :400] - 199.5
    angle, radius = np.arctan2(y, x), np.hypot(x, y)
    metal = (np.cos(spokes * angle) > 0) | (radius < 25) | (abs(radius - 85) < 8)
    metal &= ~(hole & (np.hypot(x - 55, y) < 9))
    return cv2.GaussianBlur(np.float32(3000 - 2000 * metal), (0, 0), 1.5).astype(np.uint16)


def draw_zones(folder, name, pixels, zones=ZONES):
    path = save(folder / f"zones/{name}.png", pixels)
    shapes = [shape(label, points=points) for label, points in zones.items()]
    write_labelme(path.with_suffix(".json"), path.name, shapes, pixels.shape[::-1])


def limits_of(folder, text=RULE):
    (folder / "limits.toml").write_text("references = 'zones'\n" + text)
    return load_limits(folder / "limits.toml")


def pore(x, y, matrix=None, side=6, label="pore"):
    x, y = (pose() if matrix is None else matrix) @ (x, y, 1)
    return Detection(label, 0.9, (x - side / 2, y - side / 2, side, side))


def error(fit, matrix):
    corners = np.array([[0, 0, 240, 240], [0, 180, 0, 180], [1, 1, 1, 1]])
    return abs((fit.matrix[:2] - matrix) @ corners).max()


def fits(reference, image, aspect=1):
    return best_fits([Template(reference, shapely.Polygon())], image, aspect, 15)[0]


@pytest.mark.parametrize("design", range(6))
def test_a_part_is_found_where_it_was_put_at_any_dose(design):
    rng, view = np.random.default_rng(design), ("hub", "spoke")[design % 2]
    matrix = pose(rng.uniform(-14, 14), rng.uniform(-25, 25, 2))
    # The image is the middle of the scene, which must not be just a straight spoke.
    first, second = (cv2.resize(wheel(design, each, view), (280, 280)) for each in (0, 1))
    found = fits(seen(first), seen(second, matrix) * rng.uniform(0.5, 2) + 300)
    errors = [error(fit, matrix) for fit in found]
    assert errors[0] < 0.5 and max(errors) < 5


@pytest.mark.parametrize("radius", [150, 1e5])
def test_a_bare_rim_may_have_slid_along_itself(tmp_path, radius):
    y, x = np.mgrid[:400, :400] - 199.5
    across = np.hypot(x, y - radius) - radius
    rim = 2000 - 1000 * np.exp(-((across / 30) ** 4)) - 400 * np.exp(-((across / 4 - 3) ** 2))
    reference, image = seen(rim) + np.random.default_rng(0).normal(0, 10, (2, 180, 240))
    draw_zones(tmp_path, "front", reference.astype(np.uint16))
    limits = limits_of(tmp_path, "max-count = 1" + RULE)
    found = [limits.assess([pore(130, 90, side=side)], image, None) for side in (3, 6)]
    assert [each.verdict.result for each in found] == ["pass", "undecided"]


@pytest.mark.parametrize("x", [80, 107, 133, 147, 164])
def test_a_weld_may_have_slid_any_allowed_way_under_a_narrow_zone(tmp_path, x):
    weld = 2000 - 1000 * np.exp(-(((np.mgrid[:400, :400][0] - 200) / 30) ** 4))
    reference, image = seen(weld) + np.random.default_rng(0).normal(0, 10, (2, 180, 240))
    draw_zones(tmp_path, "front", reference.astype(np.uint16), {"strict": ((120, 40), (121, 140))})
    limits = limits_of(tmp_path, "max-count = 1\n[zones.strict]\nmax-count = 0")
    assert limits.assess([pore(x, 90, side=1)], image, None).verdict.result == "undecided"


def test_a_defect_at_the_very_edge_of_a_zone_may_be_in_it(tmp_path):
    draw_zones(tmp_path, "front", seen(wheel()))
    limits, image = limits_of(tmp_path), seen(wheel(0, 1))
    results = [limits.assess([pore(x, 90)], image, None).verdict.result for x in (122, 123.2, 125)]
    assert results == ["reject", "undecided", "pass"]


def test_a_faint_shadow_that_the_reference_lacks_does_not_pass(tmp_path):
    draw_zones(tmp_path, "front", seen(wheel()))
    limits, image = limits_of(tmp_path), seen(wheel(0, 1))
    hand = cv2.blur(
        cv2.ellipse(np.zeros(image.shape), (150, 90), (40, 20), 0, 0, 360, 1, -1), (5, 5)
    )
    verdicts = [limits.assess([], image * (1 - share * hand), None).verdict for share in (0, 0.3)]
    assert [each.result for each in verdicts] == ["pass", "undecided"]
    assert "differs from the reference picture front" in verdicts[1].reasons[0]


def test_a_turn_is_rigid_on_the_part_and_not_on_oblong_pixels():
    matrix, scene = pose(10, (5, -4)), wheel()
    reference, image = (cv2.resize(seen(scene, each), (480, 180)) for each in (None, matrix))
    [fit] = fits(reference, image, aspect=2)
    assert fit.matrix @ (200, 50, 1) == pytest.approx((*matrix @ (100, 50, 1) * (2, 1), 1), abs=1)


def test_the_edge_of_a_round_field_does_not_hold_the_part_back():
    y, x = np.mgrid[:180, :240]
    field, matrix, scene = np.hypot(x - 122, y - 89) < 110, pose(4, (3, 2)), wheel(view="spoke")
    [fit] = fits(seen(scene) * field, seen(scene, matrix) * field)
    assert error(fit, matrix) < 0.5


def test_zones_follow_the_part_and_tell_the_view(tmp_path):
    draw_zones(tmp_path, "front", seen(wheel(0)))
    draw_zones(tmp_path, "back", seen(wheel(1, view="spoke")), {})
    limits, matrix = limits_of(tmp_path), pose(8, (20, 5))
    image = seen(wheel(0, 1), matrix)
    # In a frame that is taken as it comes, the first would lie in the lax zone.
    found = limits.assess([pore(112, 90, matrix), pore(170, 90, matrix)], image, None)
    assert found.verdict == ("reject", ("zone strict, pore: 1 over 4 px, up to 6 px",))
    assert found.view == "front"
    assert {z.name: z.detections for z in found.zones} == {"strict": (0,), "lax": (1,)}
    assert limits.assess([pore(170, 90, matrix)], image, None).verdict.result == "pass"
    other = limits.assess([], seen(wheel(1, 1, "spoke"), matrix), None)
    assert (other.view, other.verdict.result) == ("back", "pass")


def test_another_part_or_view_is_undecided(tmp_path):
    draw_zones(tmp_path, "front", reference := seen(wheel()))
    limits = limits_of(tmp_path)
    for image in (
        *(seen(wheel(design)) for design in range(1, 5)),
        seen(wheel(view="spoke")),
        seen(wheel(), pose(30)),
        seen(wheel(), pose(0, (75, 0))),
        reference[:, ::-1],
        reference[:, :200],
        ~reference,
        np.zeros_like(reference),
        np.full(reference.shape, np.nan, np.float32),
        np.random.default_rng(0).normal(size=reference.shape),
    ):
        result, [reason] = limits.assess([], image, None).verdict
        assert result == "undecided" and "cannot be aligned" in reason


@pytest.mark.parametrize(
    ("text", "found", "reasons"),
    [
        (RULE, [pore(122, 90)], ["zone strict, pore: 1 over 4 px"]),
        (RULE, [pore(179, 90)], ["zone elsewhere, pore: 1 found, 0 allowed"]),
        (RULE + "[zones.elsewhere]\nmax-count = 1", [pore(179, 90)], []),
        (RULE + "[zones.elsewhere]\nignore = true", [pore(30, 90), pore(58, 90)], ["zone strict"]),
        ("max-count = 1" + RULE, [pore(150, 60), pore(30, 90)], ["all classes: 2 found"]),
        ("max-size = '5px'" + RULE, [pore(150, 90)], ["pore: 1 over 5 px"]),
        ("classes.pore.max-size = '9px'" + RULE, [pore(90, 90)], ["zone strict"]),
        ("classes.pore.ignore-below = '9px'" + RULE, [pore(90, 90)], ["zone strict"]),
        ("classes.pore.ignore = true" + RULE, [pore(90, 90)], []),
        ("ignore-below = '7px'" + RULE + "max-count = 0", [pore(150, 90), pore(30, 90)], []),
        (
            "classes.pore.ignore = true" + RULE + "classes.pore.max-count = 0",
            [pore(150, 90)],
            ["zone lax, pore: 1 found"],
        ),
        (
            "max-count = 0\nzones.lax.ignore = true\nzones.strict = {}",
            [pore(150, 90), pore(122, 90)],
            ["all classes: 1 found"],
        ),
        # A cluster that reaches into a zone is that zone's, whole.
        (
            "min-spacing = 2" + RULE,
            [pore(117, 90, side=3), pore(124, 90, side=3)],
            ["zone strict, pore: 1 over 4 px, up to 10.4 px in a cluster of 2"],
        ),
        ("min-spacing = 2" + RULE, [pore(140, 90), pore(150, 90)], []),
        (
            "max-size = '9px'\nzones.lax.min-spacing = 2\nzones.strict = {}",
            [pore(140, 90), pore(150, 90)],
            ["zone lax, pore: 1 cluster"],
        ),
        (
            "reference-square = '10px'" + RULE + "max-porosity = '30%'",
            [pore(150, 90)],
            ["zone lax, all classes: 36% porosity"],
        ),
    ],
)
def test_a_defect_meets_the_limits_of_the_image_and_of_each_zone_it_touches(
    tmp_path, text, found, reasons
):
    draw_zones(tmp_path, "front", image := seen(star(5)))
    verdict = limits_of(tmp_path, text).assess(found, image, None).verdict
    assert verdict.result == ("reject" if reasons else "pass")
    assert all(got.startswith(start) for start, got in zip(reasons, verdict.reasons, strict=True))


def test_a_shape_inside_another_is_a_hole_in_it(tmp_path):
    zones = {"strict": ((40, 20), (200, 160)), "lax": ((100, 70), (140, 110))}
    draw_zones(tmp_path, "front", image := seen(star(5)), zones)
    limits = limits_of(tmp_path)
    results = [limits.assess([pore(x, 90)], image, None).verdict.result for x in (120, 139, 170)]
    assert results == ["pass", "reject", "reject"]


@pytest.mark.parametrize(
    ("scene", "max_turn", "degrees", "results"),
    [
        (star(5), 15, 5, ["reject", "pass"]),
        (star(5), 180, 5, ["undecided", "undecided"]),
        (star(5, hole=True), 180, 77, ["reject", "pass"]),
        (star(5, hole=True), 15, 77, ["undecided", "undecided"]),
        (star(18), 15, 10, ["reject", "undecided"]),
    ],
    ids=["held", "free", "marked", "marked and a spoke further", "fine spokes"],
)
def test_a_symmetric_part_must_pass_however_it_may_lie(tmp_path, scene, max_turn, degrees, results):
    draw_zones(tmp_path, "front", seen(scene))
    limits, matrix = limits_of(tmp_path, f"max-turn = {max_turn}" + RULE), pose(degrees, (3, 2))
    found = [limits.assess([pore(x, 55, matrix)], seen(scene, matrix), None) for x in (114, 126)]
    assert [each.verdict.result for each in found] == results


@pytest.mark.parametrize("spokes", [3, 7, 20])
def test_every_position_of_a_free_wheel_is_found(spokes):
    template = Template(seen(star(spokes)), shapely.Polygon())
    [found] = best_fits([template], seen(star(spokes), pose(130, (3, 2))), 1, 180)
    for spoke in range(spokes):
        assert min(error(fit, pose(130 + 360 * spoke / spokes, (3, 2))) for fit in found) < 1


def test_symmetry_is_no_doubt_where_the_verdict_is_the_same(tmp_path):
    draw_zones(tmp_path, "front", seen(star(5)))
    limits, image = limits_of(tmp_path, "max-turn = 180" + RULE), seen(star(5), pose(40))
    found = [limits.assess([pore(130, 90, side=side)], image, None) for side in (3, 21)]
    assert [each.verdict.result for each in found] == ["pass", "reject"]


def test_what_the_reference_or_the_image_does_not_show_does_not_pass(tmp_path):
    draw_zones(tmp_path, "front", seen(wheel()), {"strict": ((0, 40), (60, 140))})
    limits = limits_of(tmp_path, "max-size = '20px'\nzones.strict.max-size = '4px'")
    result, reasons = limits.assess([pore(8, 90)], seen(wheel(), pose(0, (20, 0))), None).verdict
    assert result == "undecided" and "beyond the edge" in reasons[0]
    far = limits.assess([pore(15, 176)], seen(wheel(), pose(0, (20, -10))), None)
    assert far.verdict.result == "pass"
    verdict = limits.assess([], seen(wheel(), pose(0, (-20, 0))), None).verdict
    assert verdict == ("undecided", ("much of zone strict lies outside the image",))


def test_what_is_fixed_to_the_machine_can_be_left_out(tmp_path):
    reference, image = seen(wheel()), seen(wheel(), pose(5, (8, 8)))
    for pixels in (reference, image):
        pixels[20:50, 20:220] = np.arange(200) // 10 % 2 * reference.max()
    for fixed, result in (({}, "undecided"), ({"__ignore__": ((16, 16), (224, 54))}, "pass")):
        draw_zones(tmp_path, "front", reference, ZONES | fixed)
        assert limits_of(tmp_path).assess([], image, None).verdict.result == result


def test_zones_and_limits_must_agree(tmp_path):
    draw_zones(tmp_path, "front", seen(star(5)))
    with pytest.raises(UsageError, match=r"front\.json has the zone 'lax' .*'Lax'"):
        limits_of(tmp_path, RULE.replace("lax", "Lax"))
    with pytest.raises(UsageError, match="'rim' is not drawn"):
        limits_of(tmp_path, RULE + "[zones.rim]")
    with pytest.raises(UsageError, match="names the class 'poor'"):
        limits_of(tmp_path, RULE + "classes.poor.max-count = 1").check_classes(["pore"])
    save(tmp_path / "zones/side.png", seen(star(6)))
    with pytest.raises(UsageError, match=r"side\.png has no LabelMe file"):
        limits_of(tmp_path)
    draw_zones(tmp_path, "side", np.full((180, 240), 7, np.uint8))
    with pytest.raises(UsageError, match=r"side\.png shows nothing"):
        limits_of(tmp_path)
    (tmp_path / "zones/side.json").write_text("{")
    with pytest.raises(UsageError, match=r"side\.json"):
        limits_of(tmp_path)


def test_the_stated_limits_change_with_the_zones(tmp_path):
    stated = []
    for right in (180, 181):
        draw_zones(tmp_path, "front", seen(star(5)), ZONES | {"lax": ((120, 40), (right, 140))})
        stated.append(json.loads(json.dumps(limits_of(tmp_path).as_json())))
    first, second = (each["views"]["front"] for each in stated)
    assert first["picture"] == second["picture"] and first["zones"] != second["zones"]
    assert stated[0]["zones"] == {"strict": {"max-size": "4px"}, "lax": {"max-size": "20px"}}


def test_the_picture_shows_zones_and_reasons_but_hides_no_defect(tmp_path):
    draw_zones(tmp_path, "front", image := seen(star(5)))
    found, classes = [pore(120, 90)], ["pore"]
    assessment = limits_of(tmp_path).assess(found, image, Spacing(1, 1, "part"))
    picture, bare = (
        draw_outcome(image, found, classes, assessment),
        draw_outcome(image, [], classes),
    )
    changed = (picture[:180] != bare).any(2)
    assert changed[130, 179:181].any() and changed[130, 119:121].any()
    assert not changed[87:93, 117:123].any()
    assert len(picture) > 180 and picture[180:].std((0, 1)).min() > 0


def test_flags_add_to_a_file_with_zones(spot, tmp_path):
    pixels = spots.spot_pixels(spots.PORE, spots.CRACK)
    draw_zones(tmp_path, "front", pixels, {"strict": ((2, 2), (30, 60))})
    limits_of(tmp_path, "zones.strict.max-length = '8px'")
    save(tmp_path / "a.png", pixels)
    result = spot("detect", "a.png", "--limits", "limits.toml", "--ignore-class", "crack")
    assert result.json["reasons"] == ["zone strict, pore: 1 over 8 px in length, up to 8.94 px"]
    assert result.code == 1
