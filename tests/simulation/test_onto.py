import json

import numpy as np
import pytest

import xrayprep
from tests.helpers import opened, save, shape, write_labelme
from xrayprep.simulation import DEFECT_KINDS, simulate_wheel


def wheel(path, seed, labels=("flaw",), kind="rectangle"):
    """Write a wheel with one defect for each label; without a label file if they are None."""
    made = simulate_wheel((200, 160), rng=seed, defects=len(labels or ()), kinds=["pore"])
    save(path, made.pixels if path.suffix == ".tif" else (made.pixels >> 8).astype(np.uint8))
    if labels is not None:
        outlines = [each.outline for each in made.defects]
        if kind == "rectangle":
            outlines = [np.array([each.min(axis=0), each.max(axis=0)]) for each in outlines]
        shapes = [shape(a, kind, b.tolist()) for a, b in zip(labels, outlines, strict=True)]
        write_labelme(path.with_suffix(".json"), path.name, shapes, (200, 160))


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def planted(folder):
    lines = (folder / "xrayprep-manifest.jsonl").read_text().splitlines()
    records = [json.loads(line).get("measured") for line in lines]
    return [each for record in records if record for each in record["planted"]]


@pytest.fixture
def source(tmp_path):
    for seed in range(3):
        wheel(tmp_path / "in" / f"{seed}.tif", seed)
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("suffix", "copy", "kind"),
    [(".tif", ".tif", "polygon"), (".png", ".png", "rectangle"), (".jpg", ".png", "rectangle")],
)
def test_a_copy_keeps_depth_and_labels_and_changes_only_at_new_ones(
    cli, tmp_path, suffix, copy, kind
):
    original, out = tmp_path / "in" / f"a{suffix}", tmp_path / "out"
    wheel(original, 0, kind=kind)
    assert cli("simulate", "--onto", original.parent, "-o", out, "--defects", 3, 3).code == 0
    assert (out / original.name).read_bytes() == original.read_bytes()
    before, after = opened(original), opened(out / f"a_sim1{copy}")
    assert after.dtype == before.dtype
    old, *new = json.loads((out / "a_sim1.json").read_text())["shapes"]
    assert (
        old["points"] == json.loads((original.parent / "a.json").read_text())["shapes"][0]["points"]
    )
    assert [(each["label"], each["shape_type"]) for each in new] == [("flaw", kind)] * 3
    changed = after != before
    for each in new:
        left, top = np.maximum(np.min(each["points"], axis=0) - 4, 0).astype(int)
        right, bottom = (np.max(each["points"], axis=0) + 5).astype(int)
        assert (after != before)[top:bottom, left:right].any()
        changed[top:bottom, left:right] = False
    assert not changed.any()


def test_same_seed_same_bytes_and_a_rerun_redoes_only_what_differs(cli, source, tmp_path):
    def run(name, *flags):
        return cli("simulate", "--onto", source, "-o", tmp_path / name, "--json", *flags).json

    assert run("a", "--count", 7, "--workers", 1)["images"] == 10
    run("b", "--count", 7, "--workers", 3)
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert run("a", "--count", 7)["written"] == 0
    assert run("a", "--seed", 1)["written"] == 3
    assert len(list((tmp_path / "a").glob("*.tif"))) == 6


def test_copies_stay_with_their_source_and_carry_no_other_images_defect(cli, source, tmp_path):
    cli("simulate", "--onto", source, "-o", tmp_path / "out", "--count", 9)
    assert {each["moved"] for each in planted(tmp_path / "out")} == {False}
    samples = xrayprep.load(tmp_path / "out").samples
    assert [each.source.name for each in samples] == [f"{each.name[0]}.tif" for each in samples]
    assert cli("split", tmp_path / "out", "-o", tmp_path / "split", "--ratios", "1:1:1").code == 0
    assert len({(s.name[0], s.split) for s in xrayprep.load(tmp_path / "split").samples}) == 3


def test_only_train_grows_and_only_train_is_learnt_from(cli, tmp_path):
    for name, held_out in (("a", 10), ("b", 11)):
        for seed in range(3):
            wheel(tmp_path / name / "train" / f"{seed}.tif", seed, ["flaw"] * 3)
        wheel(tmp_path / name / "val" / "v.tif", held_out, ["flaw"] * 3)
        out = tmp_path / f"{name}-out"
        assert cli("simulate", "--onto", tmp_path / name, "-o", out, "--to", "coco").code == 0
    a, b = (files(tmp_path / name / "images" / "train") for name in ("a-out", "b-out"))
    assert len(a) == 6
    assert a == b
    assert len(files(tmp_path / "a-out" / "images" / "val")) == 1
    assert any(each["moved"] for each in planted(tmp_path / "a-out"))


def test_unlabelled_images_are_used_only_if_declared_sound(cli, tmp_path):
    wheel(tmp_path / "in" / "a.tif", 0, None)
    command = "simulate", "--onto", tmp_path / "in", "-o", tmp_path / "out", "--json"
    refused = cli(*command)
    assert refused.code == 2
    assert "--unlabelled-as-sound" in refused.err
    assert tuple(cli(*command, "--unlabelled-as-sound").json["classes"]) == DEFECT_KINDS
    wheel(tmp_path / "in" / "b.tif", 1)
    result = cli(*command[:4], tmp_path / "other", "--json").json
    assert (result["images"], result["findings"][0]["code"]) == (2, "unlabelled")


def test_unmatched_classes_are_joined_by_the_kinds(cli, tmp_path):
    wheel(tmp_path / "in" / "a.tif", 0, ["dent", "scratch"])
    result = cli("simulate", "--onto", tmp_path / "in", "-o", tmp_path / "out", "--json").json
    assert list(result["classes"]) == ["dent", "scratch", *DEFECT_KINDS]
    assert result["classes"]["dent"] == result["classes"]["scratch"] == 2
    assert result["annotations"] > 4


def test_enhanced_images_are_refused_and_their_originals_serve(cli, source, tmp_path):
    cli("enhance", source, "-o", tmp_path / "enhanced")
    command = "simulate", "--onto", tmp_path / "enhanced", "-o", tmp_path / "out"
    refused = cli(*command)
    assert (refused.code, (tmp_path / "out").exists()) == (2, False)
    assert "0.jpg" in refused.err
    assert cli(*command, "--originals").code == 0
    assert opened(tmp_path / "out" / "0_sim1.tif").dtype == np.uint16


def test_blank_and_damaged_images_are_named(cli, source, tmp_path):
    wheel(source / "blank.tif", 5, [])
    save(source / "blank.tif", np.full((160, 200), 900, np.uint16))
    wheel(source / "cut.png", 6)
    (source / "cut.png").write_bytes((source / "cut.png").read_bytes()[:3000])
    command = "simulate", "--onto", source, "-o", tmp_path / "out", "--json"
    refused = cli(*command)
    assert (refused.code, (tmp_path / "out").exists()) == (2, False)
    assert "cut.png" in refused.err
    result = cli(*command, "--skip-bad").json
    assert result["images"] == 7
    assert sorted(each["code"] for each in result["findings"]) == ["few-copies", "image-unreadable"]


@pytest.mark.parametrize(
    "flags",
    [["--negative"], ["--onto", ".", "--size", 64], ["--onto", ".", "--defects", 3, 2]],
)
def test_flags_that_do_not_fit_are_refused(cli, tmp_path, flags):
    refused = cli("simulate", "-o", tmp_path / "out", *flags)
    assert refused.code == 2
    assert [each for each in flags if str(each).startswith("--")][-1] in refused.err
