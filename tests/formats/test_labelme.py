import json

import numpy as np
import pytest

import xrayprep
from formats.files import boxes, codes, image, mask_of, messages, png_text, put, read, ring_mask
from helpers import save, shape, texture, write_labelme

SIZE = (100, 50)
PORE = [("pore", 10, 10, 4, 4)]


def labelled(folder, *shapes, stated="a.png", **keys):
    image(folder / "a.png")
    write_labelme(folder / "a.json", stated, list(shapes), SIZE, **keys)
    return folder


def as_coco(folder, tmp_path):
    xrayprep.convert_labelme_to_coco(folder, tmp_path / "out.json")
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize(
    ("kind", "points", "box"),
    [
        ("polygon", [(10, 10), (30, 12), (20, 25.5)], (10, 10, 20, 15.5)),
        ("oriented_rectangle", [(20, 10), (30, 20), (25, 25), (15, 15)], (15, 10, 15, 15)),
        ("rotation", [(20, 10), (30, 20), (25, 25), (15, 15)], (15, 10, 15, 15)),
        ("quadrilateral", [(10, 10), (30, 11), (28, 20), (12, 19)], (10, 10, 20, 10)),
        (
            "cuboid",
            [(10, 10), (20, 10), (20, 20), (10, 20), (14, 6), (24, 6), (24, 16), (14, 16)],
            (10, 6, 14, 14),
        ),
        ("line", [(10, 20), (40, 20)], (10, 15, 30, 10)),
        ("point", [(20, 20)], (15, 15, 10, 10)),
    ],
)
def test_shape_types(tmp_path, kind, points, box):
    dataset = read(labelled(tmp_path, shape("pore", kind, points)))
    assert (boxes(dataset), codes(dataset)) == ({"a.png": [("pore", *box)]}, [])


TRIANGLE = {"label": "pore", "points": [[10, 10], [14, 10], [14, 14]]}
VERSIONS = {
    "2.x": {"shapes": [TRIANGLE], "lineColor": [0, 255, 0, 128]},
    "3.16": {
        "version": "3.16.2",
        "fillColor": [255, 0, 0, 128],
        "shapes": [TRIANGLE | {"shape_type": "polygon", "line_color": None, "fill_color": None}],
    },
    "4.5": {"version": "4.5.6", "flags": None, "shapes": [shape()]},
    "5.4": {"version": "5.4.1", "shapes": [shape(description=None, mask=None)]},
    "7.9": {"version": "7.9.1", "shapes": [shape(locked=True)]},
    "AnyLabeling": {"version": "0.3.3", "text": "", "shapes": [shape(text="")]},
    "X-AnyLabeling": {
        "version": "4.0.2",
        "imageWidth": -1,
        "imageHeight": -1,
        "checked": False,
        "shapes": [shape(flags=None, score=None, difficult=False, attributes={}, kie_linking=[])],
    },
}


@pytest.mark.parametrize("version", VERSIONS)
def test_versions_and_forks(tmp_path, version):
    image(tmp_path / "a.png")
    put(tmp_path / "a.json", json.dumps({"imagePath": "a.png"} | VERSIONS[version]))
    dataset = read(tmp_path)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": PORE}, [])


def test_unknown_keys_survive_a_rewrite(tmp_path):
    source = labelled(tmp_path / "in", shape(description="deep", flags={"ok": True}), kv=120)
    xrayprep.convert(source, tmp_path / "out")
    content = json.loads((tmp_path / "out/a.json").read_text())
    assert content["kv"] == 120
    assert content["shapes"][0]["description"] == "deep"
    assert content["shapes"][0]["flags"] == {"ok": True}
    assert "notes and flags" in messages(xrayprep.convert(source, tmp_path / "c", to="coco"))


def test_shapes_past_the_edge_are_clipped_reported_or_dropped(tmp_path):
    corners = [[(90, 40), (100.06, 50)], [(95, 10), (130, 20)], [(120, 10), (130, 20)]]
    dataset = read(labelled(tmp_path, *(shape(points=each) for each in corners)))
    assert boxes(dataset) == {"a.png": [("pore", 90, 40, 10, 10), ("pore", 95, 10, 5, 10)]}
    found = [(item.code, item.shape) for item in dataset.findings]
    assert found == [("shape-overshoots", 1), ("shape-outside", 2)]


def test_a_bow_tie_across_the_edge_keeps_both_lobes(tmp_path):
    labelled(tmp_path, shape("pore", "polygon", [(70, 10), (110, 30), (110, 10), (70, 30)]))
    mask = mask_of(xrayprep.load(tmp_path).samples[0].defects[0], SIZE)
    assert mask[20, 75] and mask[20, 98] and not mask[11, 90]


def test_a_bow_tie_is_named_by_file_and_shape(tmp_path, cli):
    labelled(tmp_path, shape(), shape("pore", "polygon", [(20, 10), (60, 30), (60, 10), (20, 30)]))
    findings = cli("validate", tmp_path, "--json").json["findings"]
    (found,) = [each for each in findings if each["code"] == "shape-self-crossing"]
    assert found["path"].endswith("a.json") and found["shape"] == 1


def test_rectangle_corners_in_any_order(tmp_path):
    corners = [[(10, 10), (14, 14)], [(14, 10), (10, 14)]]
    shapes = [shape(points=each[::step]) for each in corners for step in (1, -1)]
    assert boxes(read(labelled(tmp_path, *shapes))) == {"a.png": PORE * 4}


def test_four_point_rectangles_are_written_back_with_two(tmp_path):
    corners = [(14, 14), (10, 14), (10, 10), (14, 10)]
    xrayprep.convert(labelled(tmp_path / "in", shape(points=corners, flags=None)), tmp_path / "out")
    (written,) = json.loads((tmp_path / "out/a.json").read_text())["shapes"]
    assert written["points"] == [[10, 10], [14, 14]]


def test_a_circle_is_a_centre_and_a_rim_point(tmp_path):
    source = labelled(tmp_path / "in", shape("pore", "circle", [(20, 20), (25, 20)]))
    (annotation,) = as_coco(source, tmp_path)["annotations"]
    assert annotation["bbox"] == [15, 15, 10, 10]
    assert annotation["area"] == pytest.approx(np.pi * 25, rel=0.02)
    assert len(annotation["segmentation"][0]) >= 24


def test_lines_and_points_are_thickened_by_the_stated_width(tmp_path):
    strip = shape("crack", "linestrip", [(10, 20), (20, 20), (40, 20)])
    source = labelled(tmp_path / "in", strip, shape("pore", "point", [(60, 20)]))
    thin = [("crack", 10, 18, 30, 4), ("pore", 58, 18, 4, 4)]
    assert boxes(read(source, line_width=4)) == {"a.png": thin}
    xrayprep.convert(source, tmp_path / "out", read=xrayprep.ReadOptions(line_width=4))
    assert boxes(read(tmp_path / "out")) == {"a.png": thin}
    assert all(len(a["segmentation"][0]) >= 6 for a in as_coco(source, tmp_path)["annotations"])


def test_a_mask_is_placed_and_clipped_and_keeps_its_hole(tmp_path):
    patch = shape("pore", "mask", [(91.4, 9.6), (101.4, 17.6)], mask=png_text(ring_mask()))
    as_coco(labelled(tmp_path / "in", patch), tmp_path)
    expected = np.zeros((50, 100), bool)
    expected[10:19, 91:] = ring_mask()[:, :9]
    for source in (tmp_path / "in", tmp_path / "out.json"):
        assert (mask_of(xrayprep.load(source).samples[0].defects[0], SIZE) == expected).all()


def test_every_degenerate_shape_is_listed_and_can_be_skipped(tmp_path, cli):
    bad = [
        shape(kind="polygon"),
        shape(points=[]),
        shape(points=[(5, 5), (5, 9)]),
        shape(kind="points"),
        shape(kind="spline"),
        shape(kind="mask", mask="bm90IGEgcG5n"),
    ]
    command = ("convert", labelled(tmp_path / "in", *bad, shape()), "-o", tmp_path / "out")
    refused = cli(*command)
    assert refused.code == 2 and not (tmp_path / "out").exists()
    assert [item.shape for item in read(tmp_path / "in").findings] == list(range(6))
    assert cli(*command, "--skip-bad").code == 0
    assert boxes(read(tmp_path / "out")) == {"a.png": PORE}


def test_instances_merge_only_on_equal_label_and_group(tmp_path):
    far = [(30, 30), (34, 34)]
    shapes = [shape(), shape(), shape(group_id=0), shape(points=far, group_id=0)]
    labelled(tmp_path, *shapes, shape("crack", group_id=0))
    expected = [*PORE, *PORE, ("pore", 10, 10, 24, 24), ("crack", 10, 10, 4, 4)]
    assert boxes(read(tmp_path)) == {"a.png": expected}


def test_merging_classes_does_not_merge_their_instances(tmp_path, cli):
    source = labelled(tmp_path / "in", shape(group_id=1), shape("void", group_id=1))
    cli("convert", source, "-o", tmp_path / "out", "--rename", "void=pore")
    assert boxes(read(tmp_path / "out")) == {"a.png": PORE * 2}


def test_labels_stay_whole_and_unlisted_ones_get_a_hint(tmp_path):
    labelled(tmp_path, shape("tab_cut_left"), shape("pore-1"))
    assert read(tmp_path).classes == ("pore-1", "tab_cut_left")
    dataset = read(tmp_path, labels=["tab_cut_left", "pore"])
    assert codes(dataset) == ["class-unknown"] and "did you mean 'pore'" in messages(dataset)


def test_reserved_names_are_never_classes(tmp_path):
    labelled(tmp_path, shape("__ignore__"), shape())
    dataset = read(tmp_path, labels=["__ignore__", "_background_", "pore"])
    assert (dataset.classes, boxes(dataset)) == (("pore",), {"a.png": PORE})


def test_the_image_file_is_preferred_to_stale_embedded_data(tmp_path):
    embedded = texture(7, *SIZE, np.uint8)
    labelled(tmp_path, shape(), imageData=png_text(embedded))
    assert not read(tmp_path).samples[0].embedded
    (tmp_path / "a.png").unlink()
    dataset = read(tmp_path)
    assert codes(dataset) == ["image-embedded"]
    assert (xrayprep.sample_pixels(dataset.samples[0]) == embedded).all()


def test_windows_and_outdated_image_paths(tmp_path):
    image(tmp_path / "images/a.png")
    write_labelme(tmp_path / "json/a.json", "..\\images\\a.png", [shape()], SIZE)
    assert codes(read(tmp_path)) == []
    write_labelme(tmp_path / "json/a.json", "D:\\old\\a.tif", [shape()], SIZE)
    assert codes(read(tmp_path)) == ["image-relocated"]
    image(tmp_path / "more/a.png", 1)
    assert codes(read(tmp_path)) == ["image-ambiguous"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_legacy_encodings_need_the_option_and_unicode_does_not(tmp_path, encoding):
    path = labelled(tmp_path, shape("气孔")) / "a.json"
    put(path, path.read_text("utf-8"), encoding)
    assert read(tmp_path, encoding="gbk").classes == ("气孔",)
    found = [(item.path, "--encoding" in item.message) for item in read(tmp_path).findings]
    assert found == ([(str(path), True)] if encoding == "gbk" else [])


@pytest.mark.parametrize(
    ("flags", "sound"),
    [({"crack": True}, False), ({"NG": True}, False), ({"crack": False, "checked": True}, True)],
)
def test_a_flag_that_names_a_defect_is_no_sound_part(tmp_path, flags, sound):
    save(tmp_path / "a.png", np.zeros((8, 8), np.uint8))
    content = {"imagePath": "a.png", "shapes": [], "flags": flags}
    (tmp_path / "a.json").write_text(json.dumps(content))
    loaded = xrayprep.load(tmp_path, skip_bad=True)
    assert any(sample.labelled for sample in loaded.samples) == sound
