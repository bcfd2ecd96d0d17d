"""Names that a terminal, a markup language, a spreadsheet or a line-based file could misread."""

import csv
import json

import pytest

import xrayprep
from faults import stage
from helpers import contents, labelled, shape

pytestmark = pytest.mark.xdist_group("faults of the detector")

ESCAPE = "\x1b[31m"
CLASSES = ("=SUM(1)", "[bold]x[/red]", f"two\nlines{ESCAPE}")
STEMS = ("=1+1", "[red]a[1]", "new\nline", f"colour{ESCAPE}", "-dash", "{a}%s*", "plain")
SRC, OUT = "in\n[b]", f"=out\n[b]{ESCAPE}"
WEIGHTS = f"={ESCAPE}\n[run]"
TRAIN = ["--model", "tiny", "--epochs", "1", "--device", "cpu", "--precision", "float32"]
MODEL = ["--weights", f"{WEIGHTS}/best.safetensors"]
LINES = {
    **{name: [name, SRC, "-o", OUT] for name in ("prepare", "enhance", "augment", "split", "draw")},
    "to-coco": ["convert-labelme-to-coco", SRC, "-o", f"{OUT}.json"],
    "stats": ["stats", SRC, "--html", f"{OUT}.html"],
    "validate": ["validate", SRC],
    "simulate": ["simulate", "-o", OUT, "--count", "1", "--size", "64"],
    "train": ["train", SRC, "-o", OUT, "--force", *TRAIN],
    "evaluate": ["evaluate", SRC, "-o", OUT, *MODEL],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    for number, stem in enumerate(STEMS):
        labelled(folder / SRC / f"{stem}.tif", number, [shape(name) for name in CLASSES])
    # A copy without labels gives findings that quote these names.
    labelled(folder / SRC / f"[b]\n{ESCAPE}.tif", 2).with_suffix(".json").unlink()
    return folder


@pytest.fixture(scope="module")
def model(folder, server):
    server(stage.warm_detector, folder / SRC, folder / "warm")
    server(stage.rehearse, folder, ["train", SRC, "-o", WEIGHTS, *TRAIN])


def assert_plain(text):
    """Every name shows as it is, with its control characters spelt out."""
    assert "\x1b" not in text
    assert not [line for line in text.split("\n") if line.startswith(("line", "[b]", "[run]"))]


@pytest.mark.parametrize("name", LINES)
def test_names_stay_text(request, server, folder, tmp_path, name):
    if name in ("train", "evaluate"):
        request.getfixturevalue("model")
    for each in (SRC, WEIGHTS):
        (tmp_path / each).symlink_to(folder / each)
    ended = server(stage.perform, tmp_path, LINES[name])
    assert ended.code == 0, ended.err
    assert_plain(ended.out + ended.err)
    if name in ("prepare", "split", "stats", "evaluate"):
        assert all(ascii(each)[1:-1] in ended.out for each in CLASSES)

    ended = server(stage.perform, tmp_path, [*LINES[name], "--json"])
    assert_plain(ended.out + ended.err)
    [line] = ended.out.splitlines()
    content = json.loads(line)
    if name in ("prepare", "enhance", "augment", "split", "to-coco", "stats"):
        assert set(content["classes"]) == set(CLASSES)
    if "output" in content:
        assert content["output"].startswith(OUT)


def test_detect_keeps_names_whole_in_its_lines_and_harmless_in_its_table(server, folder, model):
    line = ["detect", SRC, "-o", OUT, *MODEL, "--to", "csv", "--to", "pictures", "--threshold", "0"]
    ended = server(stage.perform, folder, line)
    assert_plain(ended.out + ended.err)
    answers = [json.loads(each) for each in ended.out.splitlines()]
    assert {f"{SRC}/{stem}.tif" for stem in STEMS} < {each["path"] for each in answers}
    assert all((folder / each["picture"]).is_file() for each in answers)
    with open(folder / OUT / "detections.csv", newline="", encoding="utf-8-sig") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert not [cell for cell in cells if cell.startswith("=")]


@pytest.mark.parametrize("to", ["coco", "labelme", "yolo"])
def test_a_split_dataset_reads_back_under_the_same_names(folder, tmp_path, to):
    written = xrayprep.split(folder / SRC, tmp_path / OUT, to=to).dataset
    back = xrayprep.load(tmp_path / OUT)
    assert not back.findings
    assert {(s.name, s.split) for s in back.samples} == {(s.name, s.split) for s in written.samples}
    assert {s.name for s in back.samples} == {f"{stem}.tif" for stem in STEMS}


def test_a_name_that_a_list_of_images_would_tear_is_refused(folder, tmp_path):
    with pytest.raises(xrayprep.OutputError, match=r"new\nline\.tif: its name has a line break"):
        xrayprep.split(folder / SRC, tmp_path / "out", to="voc")
    assert not contents(tmp_path / "out")
