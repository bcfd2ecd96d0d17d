"""`review` on small pictures with dark and bright spots, judged by stand-in models."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import contents, save, shape, texture, write_labelme
from xrayprep import InputError, OutputError, RunOptions
from xrayprep_cli.main import run
from xrayprep_detector import Folds, Predictions, review
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.seen import all_marks
from xrayprep_detector.reviewing import cross_validation

ONE = RunOptions(1)
SIZE = 96, 64
CLASSES = "pore", "<b>slag"
ERRORS = {3: "missing", 8: "spurious", 13: "class", 18: "box"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spots(number):
    """Return an image's true defects, each as a class, left, top and side."""
    rng = np.random.default_rng(number)
    return [
        (CLASSES[rng.integers(2)], left + int(rng.integers(12)), int(rng.integers(8, 40)), side)
        for left, side in zip((8, 64), rng.integers(8, 14, 2).tolist(), strict=True)
    ]


def spoilt(defects, kind):
    (label, left, top, side), other = defects
    return {
        None: defects,
        "missing": [other],
        "spurious": [*defects, (label, 42, top, side)],
        "class": [(CLASSES[label == "pore"], left, top, side), other],
        "box": [(label, left + side // 2, top + 2, side), other],
    }[kind]


def make(count=24, errors=ERRORS, name="raw/w{n:02}", labelled=True):
    """Write images and labels, and return the lines of a model that is nearly right."""
    lines = []
    for number in range(count):
        path, pixels = (
            Path(name.format(n=number, part=number // 3) + ".png"),
            texture(number, *SIZE),
        )
        rng, detections = np.random.default_rng(number), []
        for label, left, top, side in spots(number):
            pixels[top : top + side, left : left + side] = 3900 if label == "pore" else 100
            bbox = (np.array([left, top, side, side]) + rng.normal(0, 0.4, 4)).tolist()
            detections.append({"label": label, "score": rng.uniform(0.5, 0.9), "bbox": bbox})
        detections.append({"label": "pore", "score": rng.uniform(0, 0.2), "bbox": [40, 52, 9, 9]})
        lines.append({"path": str(save(path, pixels)), "detections": detections})
        defects = spoilt(spots(number), errors.get(number))
        shapes = [shape(c, points=((x, y), (x + side, y + side))) for c, x, y, side in defects]
        if labelled:
            write_labelme(path.with_suffix(".json"), path.name, shapes, SIZE)
    return lines


def stored(lines):
    Path("found.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    return Predictions("found.jsonl")


def worst(suspects, count=4):
    return {int(each.path.stem[-2:]): each.kind for each in suspects[:count]}


def test_the_command_lists_each_kind_first_and_its_corrections_come_back(capsys):
    stored(make())
    xrayprep.prepare("raw", "data", run=ONE)
    before, splits = contents("data"), {each.name: each.split for each in xrayprep.load("data")}
    assert run(["review", "data", "-o", "out", "--predictions", "found.jsonl", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result == json.loads(Path("out/review.json").read_text())
    assert contents("data") == before and (result["images"], result["next"]) == (24, [])
    suspects = result["suspects"]
    assert {int(Path(each["path"]).stem[1:]): each["kind"] for each in suspects[:4]} == ERRORS
    assert [s["score"] for s in suspects] == sorted((s["score"] for s in suspects), reverse=True)
    [missing] = [each for each in suspects[:4] if each["kind"] == "missing"]
    _, left, top, side = spots(3)[0]
    assert missing["bbox"] == pytest.approx([left, top, side, side], abs=1.5)
    page = Path("out/review.html").read_text()
    assert "&lt;b&gt;slag" in page and "<b>slag" not in page

    files = sorted(Path("out/labelme").absolute().glob("*.json"))
    assert len(files) == 24 and list(map(str, files[:4])) == [s["labelme"] for s in suspects[:4]]
    for file in files[:4]:
        shapes = [
            shape(label, points=((x, y), (x + side, y + side)))
            for label, x, y, side in spots(int(file.stem[-2:]))
        ]
        file.write_text(json.dumps(json.loads(file.read_text()) | {"shapes": shapes}))
    with pytest.raises(OutputError, match="refusing to replace 4 files"):
        review("data", "out", Predictions("found.jsonl"), run=RunOptions(force=True))
    xrayprep.prepare("out/labelme", "data", run=ONE)
    assert {each.name: each.split for each in xrayprep.load("data")} == splits
    again = review("data", "again", Predictions("found.jsonl"), run=ONE)
    assert all(each.score < suspects[3]["score"] / 3 for each in again.suspects)


def test_a_plain_defect_that_the_model_misses_is_less_suspect_than_a_label_on_nothing():
    lines = make(errors={8: "spurious"})
    for line in lines[:4]:
        del line["detections"][0]
    first, *others = review("raw", "out", stored(lines), run=ONE).suspects
    assert worst([first]) == {8: "spurious"} and all(s.score < first.score / 2 for s in others)


def test_ignored_regions_hide_their_defects_and_are_no_suspects():
    model = stored(make(errors={3: "missing"}))
    labels = json.loads(Path("raw/w03.json").read_text())
    labels["shapes"].append(shape("__ignore__", points=((0, 0), (40, 64))))
    Path("raw/w03.json").write_text(json.dumps(labels))
    assert all(each.score < 0.1 for each in review("raw", "out", model, run=ONE).suspects)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("detections", [True, False])
def test_little_or_nothing_on_either_side_is_no_fault(count, labels, detections):
    lines = make(count, {})
    for file in [] if labels else Path("raw").glob("*.json"):
        write_labelme(file, file.with_suffix(".png").name, [], SIZE)
    lines = [line if detections else line | {"detections": []} for line in lines]
    result = review("raw", "out", stored(lines), run=ONE)
    assert result.images == count and all(0 < each.score <= 1 for each in result.suspects)
    if detections and not labels:
        assert [each.kind for each in result.suspects[: 2 * count]] == ["missing"] * 2 * count


def test_an_image_that_cannot_be_decoded_is_named_though_no_model_reads_it():
    predictions, path = stored(make()), Path("raw/w05.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError) as raised:
        review("raw", "out", predictions, run=ONE)
    assert [Path(each.path).name for each in raised.value.findings if each.severity == "error"] == [
        "w05.png"
    ]
    assert not Path("out/review.json").exists()


def test_a_split_that_the_predictions_leave_out_is_not_judged():
    lines = make(6, {}, "raw/train/w{n:02}") + make(6, {}, "raw/val/v{n:02}")
    results = [
        {"image_id": Path(line["path"]).stem, "category_id": 0, "bbox": [1, 1, 9, 9], "score": 0.5}
        for line in lines[6:]
    ]
    Path("results.json").write_text(json.dumps(results))
    result = review("raw", "out", Predictions("results.json"), run=ONE)
    assert result.images == 6 and all("val" in each.path.parts for each in result.suspects)


def test_next_prefers_doubt_and_novelty_and_passes_over_repeats():
    lines = make(6, {})
    new = make(12, {}, "new/n{n:02}", labelled=False)  # The first six are labelled already.
    Path("new/n12.png").write_bytes(Path("new/n09.png").read_bytes())
    for line in (*lines, *new):
        for each in line["detections"][:2]:
            each["score"] = 0.6 if line["path"].endswith(("w00.png", "n09.png")) else 0.999
    model = stored([*lines, *new, new[9] | {"path": "new/n12.png"}])
    result = review("raw", "out", model, unlabelled="new", run=ONE)
    assert result.next[0].stem == "n09"
    assert sorted(each.stem for each in result.next) == [f"n{n:02}" for n in range(6, 12)]
    assert Path("out/next.txt").read_text().splitlines() == list(map(str, result.next))


@pytest.mark.skipif(sys.platform == "win32", reason="no name has a line break there")
def test_a_name_with_a_line_break_is_never_listed_as_two():
    make(2, {})
    make(4, {}, "new/n{n}", labelled=False)
    Path("new/n3.png").rename("new/a\nb.png")
    result = review("raw", "out", lambda _: [], unlabelled="new", run=ONE)
    assert Path("out/next.txt").read_text() == f"{Path('new/n2.png').absolute()}\n"
    assert ["line break" in each.message for each in result.findings] == [True]


def test_given_weights_judge_no_view_of_a_part_that_they_trained_on(monkeypatch):
    """The model knows one view of part0, and part1 only by its name."""
    model = stored(make(9, {}, "raw/part{part}/w{n:02}"))
    other_view = replace(xrayprep.load("raw").samples[3], name="other.png", group="part1")
    card = SimpleNamespace(
        threshold=0.5, training=TrainingInfo(images=tuple(all_marks(other_view, "0" * 32)))
    )

    def run_model(_, *more):
        output = cross_validation.run_model(model, *more)
        output.images[0] = output.images[0]._replace(seen_in_training=True)
        return output._replace(detector=SimpleNamespace(card=card))

    monkeypatch.setattr(sys.modules[review.__module__], "run_model", run_model)
    result = review("raw", "out", "weights", group_by="folder", run=ONE)
    left_out = [Path(each.path).stem for each in result.findings if each.code == "not-a-test"]
    assert result.images == 3 and left_out == [f"w{n:02}" for n in range(6)]


@pytest.fixture
def trainings(monkeypatch):
    """Replace training by a record of it, and the model by one that knows `make`'s answers."""
    from xrayprep_detector.inference.detector import Detector
    from xrayprep_detector.training import job

    runs, judge = [], cross_validation.run_model

    def train(dataset, folder, options, **_):
        trained = {each.path for each in dataset if each.split == "train"}
        runs.append(SimpleNamespace(trained=trained, options=options))
        return SimpleNamespace(last="last", steps=1000)

    def run_model(model, dataset, samples, *more):
        assert model == "last"
        runs[-1].judged = {each.path for each in samples}
        return judge(Predictions("found.jsonl"), dataset, samples, *more)

    monkeypatch.setattr(job, "train", train)
    monkeypatch.setattr(Detector, "load", lambda path, **_: path)
    monkeypatch.setattr(cross_validation, "run_model", run_model)
    return runs


def test_no_model_judges_a_part_that_it_trained_on_and_its_answers_are_kept(trainings):
    stored(make(name="raw/part{part}/w{n:02}"))
    result = review("raw", "out", Folds(), group_by="folder", run=ONE)
    assert result.folds == len(trainings) == 3 and worst(result.suspects) == ERRORS
    every = sorted(Path("raw").absolute().rglob("*.png"))
    assert sorted(path for each in trainings for path in each.judged) == every
    for each in trainings:
        assert sorted(each.trained | each.judged) == every
        assert not {path.parent for path in each.trained} & {path.parent for path in each.judged}
    assert 250 < trainings[0].options.time < 300 and trainings[-1].options.time < 900

    again = review("raw", "out", Predictions("out/predictions.jsonl"), group_by="folder", run=ONE)
    assert worst(again.suspects) == ERRORS and Path("out/predictions.jsonl").exists()


def test_one_split_is_judged_by_models_that_learn_from_the_others_too(trainings):
    lines = make(9, {}, "raw/train/part{part}/w{n:02}")
    for file in Path("raw/train/part2").iterdir():
        Path("raw/test/part2").mkdir(parents=True, exist_ok=True)
        file.rename(Path("raw/test/part2", file.name))
    stored([line | {"path": line["path"].replace("train/part2", "test/part2")} for line in lines])
    result = review("raw", "out", Folds(), split="test", group_by="folder", run=ONE)
    [only] = trainings
    assert (result.images, result.folds) == (3, 1) and only.options.time > 750
    assert only.trained == set(Path("raw/train").absolute().rglob("*.png"))
    assert only.judged == set(Path("raw/test").absolute().rglob("*.png"))


def test_what_would_fail_later_is_refused_before_any_training(trainings):
    make(3, {}, "raw/part{part}/w{n:02}")
    with pytest.raises(InputError, match="show one part"):
        review("raw", "out", group_by="folder", run=ONE)
    save("out/labelme/a.png", texture())
    write_labelme("out/labelme/a.json", "a.png", [])
    with pytest.raises(OutputError, match="refusing to replace"):
        review("raw", "out", run=ONE)
    assert not trainings


def test_predictions_need_no_torch():
    stored(make(3, {}))
    script = (
        "import sys; sys.modules['torch'] = None; from xrayprep_cli.main import run; "
        "sys.exit(run('review raw -o out --predictions found.jsonl'.split()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "of 3 images" in done.stdout, done.stderr
