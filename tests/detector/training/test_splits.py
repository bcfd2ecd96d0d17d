"""What a run may score on, and what it may replace."""

import json
import shutil
import sys

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape, write_labelme
from xrayprep import InputError, OutputError, ReadOptions, RunOptions
from xrayprep.loading import decode_sample
from xrayprep_detector import Callbacks, evaluate, qualify
from xrayprep_detector.checkpoints.weights import pack, read_checkpoint, unpack
from xrayprep_detector.training.state import RunState


def exported_without_a_manifest(source, out):
    xrayprep.enhance(source, out, recipe="strong", format="png", to="yolo")
    (out / "xrayprep-manifest.jsonl").unlink()


def renamed_and_resized(source, out):
    for number, path in enumerate(sorted(source.glob("*/*.tif"))):
        pixels = cv2.convertScaleAbs(cv2.resize(opened(path), (160, 160)), alpha=1 / 16)
        image = save(out / path.parent.name / f"{number:02}.jpg", pixels)
        shapes = json.loads(path.with_suffix(".json").read_text())["shapes"]
        write_labelme(image.with_suffix(".json"), image.name, shapes, (160, 160))


DERIVED = {
    "renamed": renamed_and_resized,
    "exported": exported_without_a_manifest,
    "copied": lambda source, out: shutil.copytree(source, out),
    "enhanced": lambda source, out: xrayprep.enhance(source, out, recipe="strong"),
    "converted": lambda source, out: xrayprep.convert(source, out, to="yolo"),
}


def interrupt(*_):
    raise KeyboardInterrupt


def splits_of(result):
    return json.loads(result.best.with_name("splits.json").read_text())


def new_batch(folder, first, count=3):
    for seed in range(first, first + count):
        labelled(folder / f"new{seed}.tif", seed)
    return folder


@pytest.fixture
def tune(quick):
    return lambda source, name, parent, **keys: quick(
        source, name, model=None, weights=str(parent.best), **keys
    )


@pytest.mark.parametrize("kind", DERIVED)
def test_what_the_parent_trained_on_is_no_test(quick, tune, data, tmp_path, kind):
    parent = quick(xrayprep.enhance(data, tmp_path / "first").output, "parent")
    shutil.copytree(data / "train", tmp_path / "raw/test")
    new_batch(tmp_path / "raw/train", 100), new_batch(tmp_path / "raw/val", 200)
    DERIVED[kind](tmp_path / "raw", tmp_path / "second")
    with pytest.raises(InputError, match="trained on 6 images") as refusal:
        tune(tmp_path / "second", "child", parent)
    assert {item.code for item in refusal.value.findings} == {"leak"}
    assert not (tmp_path / "child/best.safetensors").exists()


def test_another_view_of_a_part_that_the_parent_trained_on_is_no_test(quick, tune, tmp_path):
    for seed, name in enumerate(("train/SN1", "train/SN2", "train/SN3", "val/SN4") * 2):
        labelled(tmp_path / f"first/{name}_{seed}.tif", seed)
    for seed, name in enumerate(("train/SN5", "train/SN6", "val/SN1", "val/SN7") * 2, 10):
        labelled(tmp_path / f"second/{name}_{seed}.tif", seed)
    first, second = (
        xrayprep.split(tmp_path / name, tmp_path / f"{name}-data").output
        for name in ("first", "second")
    )
    with pytest.raises(InputError) as refusal:
        tune(second, "child", quick(first, "parent"))
    assert [item.path[-10:] for item in refusal.value.findings] == ["SN1_12.tif", "SN1_16.tif"]


def test_parts_that_only_the_names_tell_are_recorded_too(quick, tmp_path):
    for seed, name in enumerate(("train/SN1", "train/SN2", "train/SN3", "val/SN4") * 2):
        labelled(tmp_path / f"first/{name}/{seed}.tif", seed)
    info = read_checkpoint(quick(tmp_path / "first").best)[0].training
    view = xrayprep.load(labelled(tmp_path / "later/new.tif", 20).parent)[0]
    seen = [info.has_seen(replace(view, group=part), "x") for part in ("SN1", "SN4")]
    assert seen == [True, False]


def test_a_grandchild_knows_what_its_grandparent_trained_on(quick, tune, data, tmp_path):
    new_batch(tmp_path / "new/train", 100), new_batch(tmp_path / "new/val", 200)
    child = tune(tmp_path / "new", "child", quick(data, "parent"))
    assert evaluate(data, child.best, split="train").seen_in_training == 6
    shutil.copytree(data / "train", tmp_path / "new/test")
    with pytest.raises(InputError, match="trained on 6 images"):
        tune(tmp_path / "new", "grandchild", child)
    assert tune(tmp_path / "new", "grandchild", child, allow_leaks=True).test.images == 6


def test_renamed_and_resized_training_images_are_known_everywhere(quick, tune, data, tmp_path):
    parent = quick(data, "parent")
    renamed_and_resized(data, tmp_path / "export")
    assert evaluate(tmp_path / "export", parent.best, split="all").seen_in_training == 6
    with pytest.raises(InputError, match="any val would leak"):
        tune(tmp_path / "export/train", "child", parent)
    copied = (tmp_path / "export/val").rename(tmp_path / "evidence")
    fresh = new_batch(tmp_path / "fresh", 100)
    notes = [" ".join(qualify(each, parent.best).notes) for each in (copied, fresh)]
    assert "validated on 3 of these images" in notes[0] and "validated on" not in notes[1]


def test_a_held_out_val_is_new_to_the_parent(quick, tune, data):
    parent = quick(data, "parent")
    with pytest.raises(InputError, match="any val would leak"):
        tune(data / "train", "child", parent)
    val = splits_of(tune(new_batch(data / "train", 100), "child", parent))["val"]
    assert val and all(name.startswith("new") for name in val)


@pytest.mark.parametrize("left", ["resume", "best", "last"])
def test_a_finished_run_is_replaced_only_by_force(quick, data, tmp_path, left):
    model = quick(data).best.read_bytes()
    for name in {"resume", "best", "last"} - {left}:
        (tmp_path / f"run/{name}.safetensors").unlink()
    before = contents(tmp_path / "run")
    with pytest.raises(OutputError, match="--force"):
        quick(data, seed=1)
    assert contents(tmp_path / "run") == before
    assert quick(data, seed=1, run=RunOptions(force=True)).best.read_bytes() != model


@pytest.mark.parametrize("names_val", [True, False])
def test_a_resumed_run_keeps_the_val_that_it_held_out(quick, tmp_path, names_val):
    parts(tmp_path / "data")
    whole = quick(tmp_path / "data", "whole", epochs=2, seed=3)
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path / "data", epochs=2, seed=3, callbacks=Callbacks(epoch=interrupt))
    if not names_val:
        path = tmp_path / "run/resume.safetensors"
        state, tensors = unpack(path.read_bytes(), RunState, path)
        state.val = state.test = None
        path.write_bytes(pack(state, tensors))
    resumed = quick(tmp_path / "data", epochs=2, resume=True, run=RunOptions(force=True))
    assert splits_of(resumed) == splits_of(whole)
    assert resumed.last.read_bytes() == whole.last.read_bytes()


def test_a_resumed_run_refuses_an_unchecked_test_image(quick, data):
    with pytest.raises(KeyboardInterrupt):
        quick(data, epochs=2, callbacks=Callbacks(epoch=interrupt))
    labelled(data / "test/again.tif", 0)
    with pytest.raises(InputError, match="changed"):
        quick(data, epochs=2, resume=True)


def test_a_resumed_run_notices_an_outline_that_moved_within_its_box(quick, data):
    def draw(tip):
        outline = shape(kind="polygon", points=((10, 10), (40, 10), (tip, 30)))
        labelled(data / "train/drawn.tif", 99, [outline])

    draw(15)
    with pytest.raises(KeyboardInterrupt):
        quick(data, epochs=2, model="fcn", callbacks=Callbacks(epoch=interrupt))
    draw(35)
    with pytest.raises(InputError, match="changed"):
        quick(data, epochs=2, model="fcn", resume=True)
    draw(15)
    assert quick(data, epochs=2, model="fcn", resume=True).epochs == 2


def test_a_resumed_run_notices_new_calibration(quick, data, tmp_path):
    def read(level):
        save(tmp_path / "dark.tif", np.full((64, 96), level, np.uint16))
        return ReadOptions(dark=tmp_path / "dark.tif")

    with pytest.raises(KeyboardInterrupt):
        quick(data, epochs=2, read=read(10), callbacks=Callbacks(epoch=interrupt))
    with pytest.raises(InputError, match="changed"):
        quick(data, epochs=2, read=read(20), resume=True)
    assert quick(data, epochs=2, read=read(10), resume=True).epochs == 2


def test_a_split_dataset_is_decoded_once(quick, data, monkeypatch):
    decoded, decode = [], decode_sample

    def counting(sample, *arguments, **options):
        decoded.append(sample.path)
        return decode(sample, *arguments, **options)

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("decode_sample") is decode:
            monkeypatch.setattr(module, "decode_sample", counting)
    quick(data, run=RunOptions(workers=1))
    assert sorted(decoded) == sorted(data.glob("*/*.tif"))


def test_a_held_out_val_has_whole_parts_and_only_real_checked_images(quick, tmp_path):
    for seed in range(15):
        labelled(tmp_path / f"data/casting{seed // 3}/view{seed % 3}.tif", seed)
    dataset = xrayprep.load(tmp_path / "data")
    kinds = {"view0.tif": (), "view1.tif": (), "view2.tif": ("model-labelled",)}
    samples = [replace(s, provenance=kinds[s.path.name]) for s in dataset.samples]
    dataset = replace(dataset, samples=tuple(samples))
    with pytest.raises(KeyboardInterrupt):
        quick(dataset, epochs=2, callbacks=Callbacks(epoch=interrupt))
    splits = splits_of(quick(dataset, epochs=2, resume=True))
    part = splits["val"][0].partition("/")[0]
    assert splits["val"] == [f"{part}/view0.tif", f"{part}/view1.tif"]
    assert len(splits["train"]) == 12 and not any(part in name for name in splits["train"])


def test_a_planted_image_in_a_given_val_is_refused(quick, data):
    dataset = xrayprep.load(data)
    samples = (*dataset.samples[:-1], replace(dataset.samples[-1], provenance=("planted",)))
    assert samples[-1].split == "val"
    with pytest.raises(InputError, match="--allow-leaks") as refusal:
        quick(replace(dataset, samples=samples))
    assert [item.code for item in refusal.value.findings] == ["test-not-real"]
