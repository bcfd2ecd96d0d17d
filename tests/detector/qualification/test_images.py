import hashlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from detector import spots
from detector.spots import CRACK, PORE, spotter
from helpers import save, write_labelme
from xrayprep.dataset import digest_of
from xrayprep.errors import InputError, UsageError
from xrayprep_detector import Detector, Limits, Planting, Requirements, Scale, qualify
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.seen import all_marks


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spotted(path, *found, labels):
    """As real frames do, each has bytes of its own."""
    spots.spotted(path, labels=labels)
    pixels = spots.spot_pixels(*found)
    pixels[-1, :16] = 250 + np.frombuffer(hashlib.md5(bytes(path)).digest(), np.uint8) % 6
    return save(path, pixels)


@pytest.fixture
def wheels():
    """Two views each of: a found pore, a missed crack, a sound part, and a false call."""
    for part, views in {
        "SN1": (([PORE], [PORE]), ([], [PORE])),
        "SN2": (([], [CRACK]), ([], [])),
        "SN3": (([], []), ([], [])),
        "SN4": (([CRACK], []), ([], [])),
    }.items():
        for view, (found, labels) in enumerate(views):
            spotted(Path(f"data/{part}/{view}.png"), *found, labels=labels)
    return Path("data")


def counts(rate):
    return rate.count, rate.total


def test_parts_get_one_verdict_and_views_of_a_flaw_count_once(wheels):
    result = qualify(wheels, spotter())
    assert (counts(result.found), result.flaws, result.flawed_parts) == ((1, 3), 2, 2)
    assert counts(result.sound_rejected) == counts(result.defective_passed) == (1, 2)
    assert (result.false_calls, result.opportunities, result.basis) == (1, 8, "real")
    assert counts(qualify(wheels, spotter(), group_by="none").defective_passed) == (2, 3)
    assert counts(qualify(wheels, spotter(), threshold=0.85).sound_rejected) == (0, 2)


def test_sizes_are_in_millimetres_where_known(wheels):
    def pore(**keys):
        result = qualify(wheels, spotter(), **keys)
        return result.trials[0].size, result.unit

    assert pore() == (pytest.approx(np.hypot(8, 4)), "px")
    assert pore(scale=Scale((0.5, 0.75))) == (pytest.approx(5), "mm")
    assert pore(measure="diameter") == (pytest.approx(2 * np.sqrt(32 / np.pi)), "px")
    with pytest.raises(UsageError, match="give --pixel-size"):
        pore(require=Requirements("1mm"))


def test_an_indication_of_another_class_is_a_hit():
    spotted(Path("data/a.png"), ("crack", *PORE[1:]), labels=[("blow hole", PORE[1])])
    result = qualify("data", spotter())
    assert (counts(result.found), result.false_calls) == ((1, 1), 0)


def test_limits_judge_the_labels_as_they_judge_the_detections(wheels):
    result = qualify(wheels, spotter(), limits=Limits(max_length="12px"))
    assert (counts(result.sound_rejected), counts(result.defective_passed)) == ((1, 3), (1, 1))
    assert "12px" in result.subject.settings["limits"]


def test_the_report_says_that_a_class_was_dropped(wheels):
    result = qualify(wheels, spotter(), read=xrayprep.ReadOptions(drop=["crack"]))
    assert result.subject.settings["reading"] == '{"drop": ["crack"]}'
    assert "reading" not in qualify(wheels, spotter()).subject.settings


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "masks"])
def test_every_label_format_gives_the_same_rates(wheels, to):
    xrayprep.convert(wheels, "converted", to=to)
    result = qualify("converted", spotter())
    assert (counts(result.found), counts(result.sound_rejected)) == ((1, 3), (1, 2))


def test_undecided_parts_meet_no_requirement():
    for name, labels in (("a", []), ("b", [PORE])):
        path = spotted(Path(f"data/{name}.png"), labels=labels)
        failed = np.full((64, 96), 255, np.uint8)
        failed[0, len(labels)] = 254
        save(path, failed)
    result = qualify("data", spotter(), require=Requirements(max_passed=0.99))
    assert (counts(result.sound_rejected), counts(result.defective_passed)) == ((1, 1), (0, 0))
    assert result.undecided == 2 and "2 parts undecided" in " ".join(result.notes)
    assert result.passed is False


def test_a_defective_part_that_could_not_have_passed_is_not_counted():
    for part, found in (("SN1", [PORE]), ("SN2", [])):
        spotted(Path(f"data/{part}/0.png"), *found, labels=[PORE])
        failed = np.full((64, 96), 255, np.uint8)
        failed[0, len(found)] = 254
        save(spotted(Path(f"data/{part}/1.png"), labels=[]), failed)
    result = qualify("data", spotter())
    assert (result.defective_passed.total, result.undecided, counts(result.found)) == (0, 2, (1, 2))


@pytest.mark.parametrize("group_by", [None, "none", "folder"])
def test_copies_of_a_file_add_no_evidence(group_by):
    for number in range(30):
        spots.spotted(Path(f"data/SN{number}/0.png"), PORE, labels=[PORE])
    spotted(Path("data/SN29/1.png"), PORE, labels=[PORE])
    result = qualify("data", spotter(), group_by=group_by, require=Requirements(min_found=0.9))
    parts = 2 if group_by == "none" else 1
    assert (result.flaws, counts(result.defective_passed)) == (parts, (0, parts))
    assert result.passed is False and "counted with it: 29 images" in " ".join(result.notes)


@pytest.mark.parametrize("name", ["x/left.tif", "left.bmp", f"left_png.rf.{'0a' * 16}.png"])
def test_a_training_image_is_known_in_another_programs_export(name):
    spotted(Path("trained/batch/left.png"), labels=[PORE])
    spotted(Path("export", name), labels=[PORE])
    [sample], model = xrayprep.load("trained"), spotter()
    training = TrainingInfo(images=tuple(all_marks(sample, "other bytes")))
    with pytest.raises(InputError, match="the model was trained on it"):
        qualify("export", Detector(replace(model.card, training=training), model.engine))


def test_an_ignored_region_makes_a_part_neither_sound_nor_defective():
    spotted(Path("data/a.png"), PORE, labels=[("__ignore__", PORE[1])])
    result = qualify("data", spotter())
    assert (result.sound_rejected.total, result.defective_passed.total, result.false_calls) == (
        0,
        0,
        0,
    )


@pytest.mark.parametrize("allow_leaks", [False, True])
@pytest.mark.parametrize("known", ["image", "part"])
def test_data_that_the_model_was_trained_on_is_refused(wheels, known, allow_leaks):
    sample, model = xrayprep.load(wheels)["SN4/0.png"], spotter()
    digest = digest_of(sample.path.read_bytes()) if known == "image" else "another view"
    marks = all_marks(replace(sample, group="SN4" if known == "part" else None), digest)
    training = TrainingInfo(images=tuple(marks), allow_leaks=allow_leaks)
    trained = Detector(replace(model.card, training=training), model.engine)
    with pytest.raises(InputError, match=r"SN4.0\.png: the model was trained on it"):
        qualify(wheels, trained, "out", split="all", group_by="none")
    assert model.engine.runs == 0 and not Path("out").exists()


def test_a_bad_image_stops_it_unless_the_report_says_that_it_is_left_out(wheels):
    (wheels / "SN2/0.png").write_bytes((wheels / "SN2/0.png").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"0\.png"):
        qualify(wheels, spotter())
    result = qualify(wheels, spotter(), run=xrayprep.RunOptions(skip_bad=True))
    assert "Left out as bad: 1 file" in " ".join(result.notes)
    assert (result.found.total, result.sound_rejected.total) == (2, 0)


def test_a_part_with_an_unlabelled_view_is_not_taken_for_sound(wheels):
    (wheels / "SN2/0.json").unlink()
    assert counts(qualify(wheels, spotter()).sound_rejected) == (1, 2)


def test_the_hash_of_the_data_is_that_of_its_checksum_list(wheels):
    files = sorted(each.relative_to(wheels).as_posix() for each in wheels.glob("*/*"))
    listed = [f"{hashlib.sha256((wheels / n).read_bytes()).hexdigest()}  {n}\n" for n in files]
    digest = hashlib.sha256("".join(listed).encode()).hexdigest()
    model = spotter()
    qualify(wheels, Detector(model.card, model.engine, sha256="f00d" * 16), "out")
    page = Path("out/qualification.html").read_text(encoding="utf-8")
    assert digest in page and "f00d" * 16 in page


class BrightSpots:
    """Reports what stands out from a flat plate, so that faint defects are missed."""

    description = "bright spots"

    def run(self, images):
        return [self._found(cv2.GaussianBlur(image[0], (0, 0), 1)) for image in images]

    @staticmethod
    def _found(image):
        plate, beam = np.median(image), image[:, :8].mean()
        bright = (image > plate + 0.02 * (beam - plate)) & (np.arange(image.shape[1]) > 18)
        corners = cv2.connectedComponentsWithStats(np.uint8(bright))[2][1:, :4] * 1.0
        corners[:, 2:] += corners[:, :2]
        count = len(corners)
        return Detections(corners / image.shape[0], np.full(count, 0.9), np.zeros(count, np.int64))


@pytest.fixture
def plates():
    """Twelve sound plates beside a strip of open beam, and a model for them."""
    for number in range(12):
        level = np.where(np.arange(128) < 16, 60000, 25000) * np.ones((128, 1))
        pixels = np.random.default_rng(number).normal(level, 250).astype(np.uint16)
        path = save(Path(f"plates/plate_{number}.tif"), pixels)
        write_labelme(path.with_suffix(".json"), path.name, [], (128, 128))
    return Detector(replace(spotter().card, preprocessing=Preprocessing((128, 128))), BrightSpots())


def test_planted_defects_give_a_curve_that_says_so_on_every_figure(plates, cli, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: plates)
    flags = "--plant --defect-size 1mm 5mm --pixel-size 0.25 --max-a90-95 5mm -o out"
    printed = cli("qualify", "plates", "--weights", "model", *flags.split())
    result = qualify("plates", plates, plant=Planting(("1mm", "5mm")), scale=Scale(0.25))
    sizes = [each.size for each in result.trials]
    assert len(sizes) > 200 and (min(sizes), max(sizes)) == pytest.approx((1, 5), rel=0.1)
    assert 1 < result.a50 < result.a90 < result.a90_95 < 5 and result.basis == "planted"
    assert counts(result.sound_rejected) == (0, 12) and result.defective_passed.total == 0
    assert printed.code == 0 and result.size(result.a90_95) in printed.out
    page = Path("out/qualification.html").read_text(encoding="utf-8")
    figures = [
        line
        for line in (*printed.out.splitlines(), *page.splitlines())
        if any(name in line.lower() for name in ("<dt>", "defects found", "a90/95 must", "a50 "))
    ]
    assert len(figures) == 8 and all("planted defects" in line for line in figures)
    assert "PLANTED DEFECTS" in page[page.index("<svg") : page.index("</svg>")]


def test_planting_takes_the_raw_frames_of_an_enhanced_dataset(plates):
    xrayprep.enhance("plates", "enhanced")
    raw, enhanced = (qualify(name, plates, plant=Planting()) for name in ("plates", "enhanced"))
    assert {(t.size, t.hit) for t in raw.trials} == {(t.size, t.hit) for t in enhanced.trials}


def test_planting_needs_sound_images():
    spotted(Path("data/a.png"), labels=[PORE])
    with pytest.raises(InputError, match="no sound image"):
        qualify("data", spotter(), plant=Planting())
