import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

import xrayprep
from helpers import labelled, opened, save, shape, texture, write_labelme
from xrayprep.findings import RULES

SIZE = (160, 128)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["train/a", "train/b", "train/c", "val/d", "val/e"]):
        labelled(f"data/{name}.tif", number, size=SIZE)
    return Path("data")


def relabel(data, *shapes, size=SIZE):
    write_labelme(data / "train/a.json", "a.tif", [shape(), *shapes], size)


def codes(outcome):
    return sorted(item["code"] for item in outcome.json["findings"])


def test_a_clean_dataset_passes_even_strictly(data, cli):
    assert cli("validate", data, "--strict") == (
        0,
        "passed: 5 images in train/val, 0 errors, 0 warnings\n",
        "",
    )


FAULTS = {
    "image-missing": lambda data: (data / "train/a.tif").unlink(),
    "image-unreadable": lambda data: (data / "train/a.tif").write_bytes(
        (data / "train/a.tif").read_bytes()[:5000]
    ),
    "image-ambiguous": lambda data: shutil.copy(data / "train/a.json", data / "train/a2.json"),
    "size-mismatch": lambda data: relabel(data, size=(128, 160)),
    "label-malformed": lambda data: (data / "train/a.json").write_text("{}"),
    "shape-malformed": lambda data: relabel(data, shape(kind="blob")),
    "shape-empty": lambda data: relabel(data, shape(points=[(5, 5), (5, 9)])),
    "shape-outside": lambda data: relabel(data, shape(points=[(500, 5), (510, 9)])),
    "leak": lambda data: shutil.copy(data / "val/d.tif", data / "train/a.tif"),
    "duplicate": lambda data: shutil.copy(data / "train/b.tif", data / "train/a.tif"),
    "box-repeated": lambda data: relabel(data, shape()),
    "class-missing": lambda data: relabel(data, shape("crack", points=[(30, 30), (40, 40)])),
    "class-names-alike": lambda data: relabel(data, shape("Pore ", points=[(30, 30), (40, 40)])),
    "split-missing": lambda data: labelled(data / "holdout/f.tif", 8, size=SIZE),
    "unlabelled": lambda data: (data / "train/a.json").unlink(),
    "image-blank": lambda data: save(data / "train/a.tif", np.full(SIZE[::-1], 7, np.uint16)),
    "image-saturated": lambda data: save(data / "train/a.tif", texture(0, *SIZE).clip(0, 1800)),
    "mixed-depth": lambda data: save(data / "train/a.tif", texture(0, *SIZE, np.uint8)),
    "mixed-polarity": lambda data: save(
        data / "train/a.tif", texture(0, *SIZE), photometric="miniswhite"
    ),
    "defect-too-small": lambda data: relabel(data, shape(points=[(30, 30), (31, 40)])),
    "shape-overshoots": lambda data: relabel(data, shape(points=[(150, 30), (190, 40)])),
    "shape-self-crossing": lambda data: relabel(
        data, shape(kind="polygon", points=[(30, 30), (50, 50), (50, 30), (30, 50)])
    ),
}


@pytest.mark.parametrize("code", FAULTS)
def test_each_fault_has_its_code_severity_and_exit_status(data, cli, code):
    FAULTS[code](data)
    outcome = cli("validate", data, "--json")
    (found,) = (item for item in outcome.json["findings"] if item["code"] == code)
    assert found["severity"] == RULES[code].severity
    assert found["fix"]
    assert outcome.code == (found["severity"] == "error")
    assert cli("validate", data, "--strict").code == 1
    assert code not in codes(cli("validate", data, "--json", "--ignore", code))


def test_all_faults_come_in_one_run_with_file_and_shape(data, cli):
    FAULTS["shape-empty"](data)
    (data / "train/b.tif").unlink()
    (data / "val/e.json").write_text("")
    found = cli("validate", data, "--json").json["findings"]
    assert [
        (each["code"], each["path"], each["shape"]) for each in found if each["severity"] == "error"
    ] == [
        ("image-missing", "data/train/b.json", None),
        ("label-malformed", "data/val/e.json", None),
        ("shape-empty", "data/train/a.json", 1),
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: (pixels // 16).astype(np.uint8),
        lambda pixels: pixels[::-1, ::-1],
        lambda pixels: np.pad(pixels, ((8, 0), (12, 0)), constant_values=2000)[
            : SIZE[1], : SIZE[0]
        ],
        lambda pixels: xrayprep.enhance_image(pixels)[:, ::-1],
    ],
)
def test_a_disguised_copy_in_another_split_is_a_leak_naming_both_files(data, cli, change):
    save(data / "val/d.tif", change(opened(data / "train/b.tif")))
    outcome = cli("validate", data, "--json")
    (leak,) = (item for item in outcome.json["findings"] if item["code"] == "leak")
    assert "data/train/b.tif" in leak["message"] and "data/val/d.tif" in leak["message"]
    assert outcome.code == 1


def test_half_shared_crops_are_no_leak(data, cli):
    wide = texture(9, 240, 128)
    save(data / "train/b.tif", wide[:, :160])
    save(data / "val/d.tif", wide[:, 80:])
    assert cli("validate", data).code == 0


@pytest.mark.parametrize(
    "command", ["validate", "split -o out", "prepare -o out", "prepare -o out --keep-splits"]
)
def test_a_group_by_that_matches_no_image_is_refused(data, cli, command):
    outcome = cli(*command.split(), data, "--group-by", r"^(wheel\d+)")
    assert outcome.code == 2
    assert r"--group-by '^(wheel\d+)' matches no image" in outcome.err
    assert not Path("out").exists()


def test_a_group_by_need_not_match_where_nothing_can_leak(data, cli):
    assert cli("validate", data / "train/a.tif", "--group-by", "wheel").code == 0
    assert cli("prepare", data, "-o", "out", "--group-by", r"(\w)\.tif").code == 0


def test_a_recorded_source_or_a_group_in_two_splits_is_a_leak(data, cli):
    assert codes(cli("validate", data, "--json", "--group-by", r"[ad]\.(tif)")) == ["leak"]
    xrayprep.augment(data, "out", to="coco")
    assert cli("validate", "out", "--strict").code == 0
    train, val = (
        json.loads(Path(f"out/annotations/instances_{name}.json").read_text())
        for name in ("train", "val")
    )
    val["images"][0]["xrayprep"] = train["images"][0]["xrayprep"] = {"group": "wheel 7"}
    Path("out/annotations/instances_train.json").write_text(json.dumps(train))
    Path("out/annotations/instances_val.json").write_text(json.dumps(val))
    assert "the part 'wheel 7'" in cli("validate", "out").out


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("id-zero", lambda coco: coco["annotations"][0].update(id=0)),
        ("id-repeated", lambda coco: coco["annotations"][0].update(id=2)),
        ("class-unknown", lambda coco: coco["annotations"][0].update(category_id=9)),
        ("class-tables-differ", lambda coco: coco["categories"].append({"id": 2, "name": "slag"})),
    ],
)
def test_faults_of_a_coco_file(data, cli, code, edit):
    xrayprep.convert(data, "out", to="coco")
    path = Path("out/annotations/instances_val.json")
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    outcome = cli("validate", "out", "--json")
    assert code in codes(outcome)
    assert outcome.code == 1


@pytest.mark.parametrize(
    ("name", "header"), [("data/xrayprep.toml", ""), ("pyproject.toml", "[tool.xrayprep]\n")]
)
def test_rules_are_read_from_a_settings_file(data, cli, name, header):
    FAULTS["leak"](data)
    FAULTS["box-repeated"](data)
    (data / "val/e.json").unlink()
    settings = 'severity = {leak = "warning"}\nignore = ["box-repeated"]\n'
    settings += 'per-file-ignores = {"*val/e.*" = ["unlabelled"]}\n'
    Path(name).write_text(header + settings)
    outcome = cli("validate", data, "--json")
    assert (outcome.code, codes(outcome)) == (0, ["leak"])
    Path(name).write_text(header + 'classes = ["pores"]')
    assert "did you mean 'pores'" in cli("validate", data).out


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('ignore = ["leaks"]', "did you mean 'leak'"),
        ("strikt = true", "did you mean 'strict'"),
        ("min-overlap = 8", "min-overlap"),
        ("[", "TOML"),
    ],
)
def test_a_bad_settings_file_is_named(data, cli, text, said):
    Path("xrayprep.toml").write_text(text)
    outcome = cli("validate", data)
    assert outcome.code == 2
    assert "xrayprep.toml" in outcome.err and said in outcome.err


def test_junit_and_github_output_keep_hostile_names_as_text(data, cli):
    (data / "train/<a>,b:\n::error::%\x1b.tif").write_text("?")
    (data / "val/e.json").unlink()
    suite = ElementTree.fromstring(cli("validate", data, "--format", "junit").out)[0]
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite[0].get("classname") == "image-unreadable"
    error, warning = cli("validate", data, "--format", "github").out.splitlines()
    assert error.startswith(
        r"::error file=data/train/<a>%2Cb%3A%0A%3A%3Aerror%3A%3A%25\x1b.tif,"
        "title=image-unreadable::"
    )
    assert warning.startswith("::warning file=data/val/e.tif,title=unlabelled::")


def test_nothing_to_check_is_not_a_pass(tmp_path, cli):
    assert cli("validate", tmp_path).code == 2


def test_the_manual_lists_every_code_with_its_severity():
    manual = (Path(__file__).parents[2] / "docs/validation.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", manual, re.MULTILINE))
    assert listed == {code: rule.severity for code, rule in RULES.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("train_images", "val_images"),
        ("Train set", "test_set"),
        ("train", "dev"),
        ("train2017", "test-dev2017"),
    ],
)
def test_usual_split_folder_names_are_recognised(tmp_path, folders):
    for folder in folders:
        labelled(tmp_path / folder / "a.tif")
    assert [item.code for item in xrayprep.validate(tmp_path).errors] == ["leak"]


def test_a_missing_image_is_not_replaced_by_one_from_another_split(data, cli):
    (data / "val/d.tif").rename(data / "train/d.tif")
    assert "image-missing" in codes(cli("validate", data, "--json"))


def test_ignore_patterns_do_not_match_folders_above_the_settings(data, cli):
    FAULTS["leak"](data)
    (data / "xrayprep.toml").write_text('per-file-ignores = {"data/*" = ["leak"]}')
    assert cli("validate", data).code == 1


def test_other_things_before_a_still_background_are_another_picture(tmp_path):
    rng = np.random.default_rng(0)
    ground = cv2.GaussianBlur(rng.normal(128, 40, (320, 400)), (0, 0), 0.8)
    ground += np.linspace(-60, 60, 400)
    for split in ("train", "val"):
        frame = (ground + rng.normal(0, 12, ground.shape)).clip(0, 255).astype(np.uint8)
        for _ in range(6):
            cv2.circle(frame, rng.integers(20, 300, 2).tolist(), 14, 20, cv2.FILLED)
        save(tmp_path / split / "a.jpg", frame)
    assert xrayprep.validate(tmp_path).passed
