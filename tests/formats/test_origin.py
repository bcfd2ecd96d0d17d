"""Provenance and part names survive every format, with no manifest."""

import json

import pytest
import yaml
from msgspec.structs import replace

import xrayprep
from formats.files import FORMATS, codes, read
from helpers import labelled, shape, write_labelme


def without_manifest(folder):
    (folder / "xrayprep-manifest.jsonl").unlink()
    return folder


@pytest.mark.parametrize("form", [*FORMATS, "masks"])
def test_provenance_and_part_survive(tmp_path, form):
    stated = {
        "a": ("Rad <1> & 气", ("augmented", "planted")),
        "b": (None, ("model-labelled",)),
        "c": ("SN2", ()),
        "d": (None, ()),
    }
    for seed, name in enumerate(stated):
        labelled(tmp_path / f"in/{name}.png", seed)
    source = xrayprep.load(tmp_path / "in")
    samples = [
        replace(sample, group=group, provenance=provenance)
        for sample, (group, provenance) in zip(source.samples, stated.values(), strict=True)
    ]
    xrayprep.convert(replace(source, samples=tuple(samples)), tmp_path / "out", to=form)
    back = read(without_manifest(tmp_path / "out"))
    assert {s.path.stem: (s.group, s.provenance) for s in back.samples} == stated
    assert codes(back) == []


@pytest.mark.parametrize("flag", [True, False])
def test_a_prelabel_with_no_shape_is_sound_only_once_checked(tmp_path, flag):
    for name, shapes in (("a", [shape()]), ("b", [])):
        labelled(tmp_path / f"{name}.png")
        flags = {"model-labelled": flag, "mine": True}
        write_labelme(tmp_path / f"{name}.json", f"{name}.png", shapes, flags=flags)
    dataset = read(tmp_path, unlabelled_as_sound=True)
    a, b = dataset.samples
    assert a.provenance == b.provenance == (("model-labelled",) if flag else ())
    assert (len(a.defects), a.extra) == (1, {"flags": {"mine": True}})
    assert b.annotations == (None if flag else ())
    assert codes(dataset) == (["model-labelled"] if flag else [])


def test_labelme_shows_provenance_as_tick_boxes(tmp_path):
    labelled(tmp_path / "in/a.png")
    write_labelme(tmp_path / "in/a.json", "a.png", [shape()], flags={"model-labelled": True})
    xrayprep.convert(tmp_path / "in", tmp_path / "coco", to="coco")
    xrayprep.convert(without_manifest(tmp_path / "coco"), tmp_path / "back", to="labelme")
    assert json.loads((tmp_path / "back/a.json").read_bytes())["flags"] == {"model-labelled": True}


@pytest.mark.parametrize("splits", [[""], ["train"], ["train", "test"], ["val", "test"]])
def test_yolo_never_names_train_as_val(tmp_path, splits):
    for seed, split in enumerate(splits):
        labelled(tmp_path / "in" / split / "a.png", seed)
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to="yolo")
    keys = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())
    assert keys["train"] != keys["val"]
    assert all((tmp_path / "out" / keys[split]).exists() for split in ("train", "val"))
    warned = "need a val split" in (tmp_path / "out/data.yaml").read_text()
    assert warned == ("val" not in splits)
    back = read(without_manifest(tmp_path / "out"))
    assert ([sample.split or "" for sample in back.samples], codes(back)) == (splits, [])
