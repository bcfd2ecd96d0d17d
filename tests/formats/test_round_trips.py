import itertools

import numpy as np
import pytest
import tifffile

import xrayprep
from formats.files import (
    FORMATS,
    boxes,
    codes,
    every_shape,
    image,
    mask_of,
    messages,
    overlap,
    put,
    read,
    split_source,
    voc_object,
    voc_text,
)
from helpers import contents, labelled, parts, shape

ORDER = ("气孔", "unused", "pore", "crack")


@pytest.fixture(scope="module", params=["boxes", "outlines"])
def source(request, tmp_path_factory):
    corners = np.random.default_rng(0).uniform(0, 67, (9, 2, 2)).tolist()
    rectangles = [shape(("pore", "crack", "气孔")[n % 3], points=c) for n, c in enumerate(corners)]
    shapes = rectangles if request.param == "boxes" else every_shape()
    folder = split_source(tmp_path_factory.mktemp("source"), shapes)
    return xrayprep.load(folder, xrayprep.ReadOptions(labels=ORDER))


def label_files(folder):
    return {name: data for name, data in contents(folder).items() if "manifest" not in name}


def assert_same_boxes(found, expected):
    assert list(boxes(found)) == list(boxes(expected))
    for ours, theirs in zip(found.samples, expected.samples, strict=True):
        assert ours.labelled
        for a, b in zip(ours.defects, theirs.defects, strict=True):
            assert a.label == b.label and a.box == pytest.approx(b.box, abs=1e-6)


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(FORMATS, 2)))
def test_repeated_conversions_do_not_drift(source, tmp_path, first, second):
    dataset = source
    for step, to in enumerate([first, second] * 3):
        xrayprep.convert(dataset, tmp_path / "written", to=to)
        dataset = read((tmp_path / "written").rename(tmp_path / f"moved{step}"))
        assert (dataset.format, dataset.classes, codes(dataset)) == (to, ORDER, [])
        assert_same_boxes(dataset, source)
    assert label_files(tmp_path / "moved3") == label_files(tmp_path / "moved5")
    if "voc" not in (first, second):
        for a, b in zip(dataset.samples[0].defects, source.samples[0].defects, strict=True):
            assert len(a.shapes) == len(b.shapes)
            assert overlap(mask_of(a), mask_of(b)) >= (0.9 if b.shapes[0].kind == "mask" else 0.98)


@pytest.mark.parametrize("to", ["coco", "voc", "yolo"])
def test_classes_and_splits_need_no_manifest(source, tmp_path, to):
    xrayprep.convert(source, tmp_path, to=to)
    (tmp_path / "xrayprep-manifest.jsonl").unlink()
    assert read(tmp_path).classes == ORDER
    assert_same_boxes(read(tmp_path), source)


@pytest.mark.parametrize(
    ("to", "lost"),
    [
        ("coco", []),
        ("labelme", []),
        ("voc", ["outlines", "crowd", "control characters", "__ignore__"]),
        ("yolo", ["cannot mix", "holes", "crowd", "difficult", "__ignore__"]),
    ],
)
def test_what_a_format_cannot_hold_is_reported(tmp_path, to, lost):
    marked = shape("odd\x01", flags={"iscrowd": True, "difficult": True})
    split_source(tmp_path / "in", [*every_shape(), marked, shape("__ignore__")])
    findings = xrayprep.convert(tmp_path / "in", tmp_path / "out", to=to).findings
    assert [item.code for item in findings] == ["not-kept"] * len(lost)
    assert all(word in item.message for word, item in zip(lost, findings, strict=True))
    assert codes(read(tmp_path / "out")) == []


@pytest.mark.parametrize("to", ["yolo", "voc"])
def test_ignored_regions_survive_a_format_that_has_none(tmp_path, to):
    ring = [(20, 20), (40, 22), (30, 40)]
    labelled(tmp_path / "in/a.png", 0, [shape("__ignore__", "polygon", ring), shape()])
    labelled(tmp_path / "in/b.png", 1, [shape("_background_")])
    labelled(tmp_path / "more/c.png", 2, [shape()])
    for batch in ("in", "more"):
        xrayprep.convert(tmp_path / batch, tmp_path / "out", to=to)
    (tmp_path / "out/xrayprep-manifest.jsonl").unlink()
    a, b, c = read(tmp_path / "out")
    assert [each.shapes[0].points for each in a.ignored_regions] == [[20, 20, 40, 22, 30, 40]]
    assert ([each.label for each in b.reserved], b.annotations, c.reserved) == (
        ["_background_"],
        (),
        (),
    )
    assert len(a.defects) == 1 and len(read(tmp_path / "out").classes) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_yolo_refuses_floats_before_it_writes_and_names_the_way_out(tmp_path, cli, dtype):
    labelled(tmp_path / "in/a.tif", 0, [shape()])
    pixels = xrayprep.read_image(tmp_path / "in/a.tif").pixels
    tifffile.imwrite(tmp_path / "in/a.tif", (pixels / 4).astype(dtype))
    refused = cli("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", "yolo")
    assert refused.code == 2 and "a.tif" in refused.err and "enhance --to yolo" in refused.err
    assert not (tmp_path / "out").exists()
    assert cli("enhance", tmp_path / "in", "-o", tmp_path / "out", "--to", "yolo").code == 0


@pytest.mark.parametrize(
    ("to", "name", "inside"), [("voc", "labels.txt", ""), ("yolo", "data.yaml", "labels")]
)
def test_a_class_table_is_found_in_capitals(tmp_path, to, name, inside):
    labelled(tmp_path / "in/a.png", 0, [shape("pore")])
    order = xrayprep.ReadOptions(labels=["pore", "crack"])
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to=to, read=order)
    (tmp_path / "out/xrayprep-manifest.jsonl").unlink()
    (tmp_path / "out" / name).rename(tmp_path / "out" / name.upper())
    assert read(tmp_path / "out" / inside).classes == ("pore", "crack")


def test_labelme_cannot_hold_the_class_order(source, tmp_path):
    xrayprep.convert(source, tmp_path / "coco", to="coco")
    assert "order" in messages(xrayprep.convert(tmp_path / "coco", tmp_path / "out", to="labelme"))


@pytest.mark.parametrize("to", FORMATS)
def test_sound_images_stay_and_unlabelled_ones_do_not_become_sound(tmp_path, cli, to):
    labelled(tmp_path / "in/sound.png", 0, [])
    image(tmp_path / "in/unseen.png")
    outcome = cli("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", to)
    assert outcome.code == 0 and "unseen.png" in outcome.err
    assert [(s.path.stem, s.annotations) for s in read(tmp_path / "out").samples] == [("sound", ())]


@pytest.mark.parametrize("to", FORMATS)
def test_equal_file_names_never_overwrite_each_other(tmp_path, to):
    labelled(tmp_path / "in/foo/0000.tif", 0)
    labelled(tmp_path / "in/bar/0000.tif", 1, [])
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to=to)
    assert boxes(read(tmp_path / "out")) == boxes(read(tmp_path / "in"))


@pytest.mark.parametrize("to", ["labelme", "voc", "yolo"])
def test_images_that_would_share_a_label_file_are_refused(tmp_path, to):
    for name in ("a.png", "a.tif"):
        image(tmp_path / "in" / name)
        put(tmp_path / f"in/{name}.xml", voc_text(voc_object(), filename=name))
    with pytest.raises(xrayprep.OutputError, match="share a name"):
        xrayprep.convert(tmp_path / "in", tmp_path / "out", to=to)


@pytest.mark.parametrize("to", FORMATS)
def test_classes_are_renamed_merged_and_dropped(tmp_path, cli, to):
    labelled(tmp_path / "in/a.png", 0, [shape("pore-1"), shape("pore-2"), shape("Riss")])
    labelled(tmp_path / "in/b.png", 1, [shape("dirt")])
    cli("convert", tmp_path / "in", "-o", tmp_path / "middle", "--to", to)
    command = ("convert", tmp_path / "middle", "-o", tmp_path / "out")
    assert (
        cli(*command, "--rename", "pore-*=pore", "--rename", "Riss=crack", "--drop", "dirt").code
        == 0
    )
    dataset = read(tmp_path / "out")
    assert dataset.classes == ("crack", "pore")
    assert [[a.label for a in s.annotations] for s in dataset.samples] == [
        ["pore", "pore", "crack"],
        [],
    ]
    assert "did you mean 'dirt'" in cli(*command, "--drop", "dirty").err


@pytest.mark.parametrize("form", ["voc", "yolo"])
@pytest.mark.parametrize(
    ("command", "images"),
    [(["enhance"], 10), (["augment"], 30), (["split"], 10), (["prepare", "--copies", "0"], 10)],
)
def test_every_command_works_to_and_on_voc_and_yolo(tmp_path, cli, form, command, images):
    parts(tmp_path / "labelme")
    cli("convert", tmp_path / "labelme", "-o", tmp_path / form, "--to", form)
    for name in ("labelme", form):
        out = tmp_path / f"from_{name}"
        assert cli(*command, tmp_path / name, "-o", out, "--to", form).code == 0
        assert (read(out).format, codes(read(out))) == (form, [])
    assert cli("stats", out, "--json").json["images"] == images
    assert cli("validate", out).code == 0
    assert_same_boxes(read(out), read(tmp_path / "from_labelme"))


@pytest.mark.parametrize(
    "files",
    [
        {
            "data.yaml": "names: [pore]\ntrain: fit.txt\nval: check.txt",
            "fit.txt": "images/a.png",
            "check.txt": "images/b.png",
            "labels/a.txt": "0 0.5 0.5 0.2 0.2",
            "labels/b.txt": "",
        },
        {
            "ImageSets/Main/train.txt": "a",
            "ImageSets/Main/val.txt": "b",
            "annotations/a.xml": voc_text(voc_object()),
            "annotations/b.xml": voc_text(),
        },
    ],
    ids=["yolo", "voc"],
)
def test_enhance_keeps_a_foreign_layout_and_its_splits(tmp_path, files):
    for name, text in files.items():
        put(tmp_path / "in/set" / name, text)
    for seed, name in enumerate("ab"):
        image(tmp_path / f"in/set/images/{name}.png", seed)
    xrayprep.enhance(tmp_path / "in", tmp_path / "out", format="png")
    assert (tmp_path / "out/set/images/a.png").is_file()
    dataset = read(tmp_path / "out")
    assert dataset.splits == ("train", "val") and codes(dataset) == []
    assert boxes(dataset) == boxes(read(tmp_path / "in"))


@pytest.mark.parametrize("command", ["convert", "enhance"])
@pytest.mark.parametrize(
    ("form", "to"), [("labelme", to) for to in FORMATS] + [("yolo", "yolo"), ("voc", "voc")]
)
def test_piped_batches_add_up(tmp_path, cli, monkeypatch, command, form, to):
    for seed, label in enumerate(("pore", "crack")):
        labelled(tmp_path / f"drawn/{label}.png", seed, [shape(label)])
    xrayprep.convert(tmp_path / "drawn", tmp_path / "in", to=form)
    monkeypatch.chdir(tmp_path / "in")
    for label in ("pore", "crack"):
        paths = "\n".join(map(str, (tmp_path / "in").rglob(f"{label}.*")))
        assert cli(command, "-", "-o", tmp_path / "out", "--to", to, stdin=paths).code == 0
    dataset = read(tmp_path / "out")
    assert [(s.path.stem, s.defects[0].label) for s in dataset.samples] == [
        ("crack",) * 2,
        ("pore",) * 2,
    ]
    assert codes(dataset) == []


def test_piped_batches_do_not_mix_boxes_and_outlines_unnoticed(tmp_path):
    box = labelled(tmp_path / "in/a.png", 0)
    outline = labelled(tmp_path / "in/b.png", 1, [shape("pore", "circle")])
    options = {"to": "yolo", "read": xrayprep.ReadOptions(images=tmp_path / "in")}
    xrayprep.convert([outline], tmp_path / "one", **options)
    xrayprep.convert([box], tmp_path / "one", **options)
    assert len((tmp_path / "one/labels/a.txt").read_text().split()) == 9
    xrayprep.convert([box], tmp_path / "two", **options)
    assert "earlier batch" in messages(xrayprep.convert([outline], tmp_path / "two", **options))
