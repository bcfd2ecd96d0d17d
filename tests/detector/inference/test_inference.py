import base64
import errno
import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import xrayprep
from detector.spots import lines
from helpers import contents, opened, save, texture, write_labelme
from xrayprep import FileError, UsageError
from xrayprep.drawing import font_for
from xrayprep_detector import Detector, evaluate
from xrayprep_detector.evaluation import plots

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def images(overfitted, tmp_path):
    return shutil.copytree(overfitted[0] / "val", tmp_path / "images")


@pytest.fixture
def weights(overfitted):
    return overfitted[1].best


@pytest.fixture(scope="module")
def detector(overfitted):
    return Detector.load(overfitted[1].best, precision="float32")


def test_paths_arrays_and_grey_as_rgb_agree(detector, images):
    pixels = opened(images / "wheel1.tif")
    [expected] = detector.detect(images / "wheel1.tif")
    rgb = np.repeat(pixels[..., None], 3, 2)
    for same in (pixels, pixels[..., None], rgb, str(save(images / "rgb.png", rgb))):
        assert detector.detect(same) == [expected]
    [defect] = xrayprep.load(images / "wheel1.tif").samples[0].defects
    assert expected.label == defect.label
    assert expected.bbox == pytest.approx(defect.xywh, abs=2.5)


def test_boxes_are_in_the_pixels_of_the_input(detector, images):
    pixels = opened(images / "wheel1.tif")
    [small] = detector.detect(pixels)
    large = detector.detect(cv2.resize(pixels, None, fx=3, fy=3, interpolation=0), threshold=0)[0]
    assert np.divide(large.bbox, 3) == pytest.approx(small.bbox, abs=1.5)


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (500, 20)])
def test_any_shape_gives_boxes_inside_it(detector, size):
    for each in detector.detect(texture(0, *size), threshold=0):
        left, top, width, height = each.bbox
        assert min(each.bbox) >= 0
        assert left + width <= size[0] + 1e-6 and top + height <= size[1] + 1e-6


def test_bad_arguments(detector, tmp_path):
    for array in (np.zeros(5), np.zeros((0, 4)), np.zeros((3, 64, 64)), np.zeros((4, 4), complex)):
        with pytest.raises(UsageError, match="an image is"):
            detector.detect(array)
    with pytest.raises(UsageError, match="--threshold"):
        detector.detect(texture(), threshold=float("nan"))
    with pytest.raises(FileError):
        detector.detect(tmp_path / "none.tif")


def test_detect_streams_lines_and_draws(cli, weights, images, tmp_path):
    (images / "wheel2.json").write_text("labels are not needed")
    result = cli("detect", images, "--weights", weights, "-o", tmp_path / "out")
    assert result.code == 0
    assert [len(line["detections"]) for line in lines(result)] == [0, 1, 1, 1]
    measures = {"outline", "area", "length", "diameter"}
    assert lines(result)[1]["detections"][0].keys() == {"label", "score", "bbox", *measures}
    coloured = [np.ptp(opened(line["picture"]), axis=2).any() for line in lines(result)]
    assert coloured == [False, True, True, True]

    (tmp_path / "out/wheel1.png").write_text("edited")
    before = contents(tmp_path / "out")
    again = cli("detect", images, "--weights", weights, "-o", tmp_path / "out")
    assert (again.code, again.out, contents(tmp_path / "out")) == (2, "", before)
    assert cli("detect", images, "--weights", weights, "-o", tmp_path / "out", "--force").code == 0


def test_colliding_pictures_are_found_first(cli, weights, images, tmp_path):
    save(images / "wheel1.png", texture())
    result = cli("detect", images, "--weights", weights, "-o", tmp_path / "out")
    assert (result.code, result.out) == (2, "") and "name-collision" in result.err


def test_exit_status(cli, weights, images):
    def status(name, *flags):
        return cli("detect", images / name, "--weights", weights, "--fail-on-defect", *flags).code

    assert (status("wheel0.tif"), status("wheel1.tif")) == (0, 1)
    assert status("wheel1.tif", "--threshold", 1) == 0
    (images / "empty").mkdir()
    assert status("empty") == status("none.tif") == 2


def test_an_unreadable_image_is_never_sound(cli, weights, images):
    (images / "wheel0.tif").write_bytes((images / "wheel0.tif").read_bytes()[:3000])
    paths = "".join(f"{images / name}\n" for name in ("gone.tif", "wheel0.tif", "wheel1.tif"))
    result = cli("detect", "-", "--weights", weights, "--fail-on-defect", stdin=paths)
    assert result.code == 2
    answers = [("error" in line, "detections" in line, line["verdict"]) for line in lines(result)]
    assert answers == [(True, False, "undecided")] * 2 + [(False, True, "reject")]


def test_evaluate_reports_and_plots(cli, overfitted, tmp_path):
    data, run = overfitted
    flags = "--weights", run.best, "--precision", "float32"
    result = cli("evaluate", data, *flags, "-o", tmp_path, "--json")
    report = result.json
    assert (result.code, report["split"], report["images"]) == (0, "val", 4)
    assert (report["ap50"], report["ap"]) == pytest.approx((run.val.ap50, run.val.ap), abs=0.02)
    assert (report["recall"], report["false_calls_per_image"]) == (1, 0)
    assert min(report[key] for key in ("parameters", "gflops", "fps")) > 0
    assert "trained on 4 of these" in result.err and "--allow-leaks" in result.err
    assert {"confusion.png", "precision_recall.png", "evaluation.json"} < contents(tmp_path).keys()
    assert "at most 3 detections" in cli("evaluate", data, *flags, "--max-detections", 3).out
    assert cli("evaluate", data, *flags, "--split", "test").code == 2


def test_category_ids_with_gaps_are_matched_by_name(cli, detector, weights, images, tmp_path):
    xrayprep.convert_labelme_to_coco(images, tmp_path / "coco.json")
    content = json.loads((tmp_path / "coco.json").read_text())
    for key, field in (("categories", "id"), ("annotations", "category_id")):
        for each in content[key]:
            each[field] = 90 - 7 * each[field]
    content.pop("info", None)
    (tmp_path / "coco.json").write_text(json.dumps(content))
    read = xrayprep.ReadOptions(images=images)
    assert evaluate(tmp_path / "coco.json", detector, read=read).ap50 > 0.9
    result = cli("detect", tmp_path / "coco.json", "--images", images, "--weights", weights)
    assert [len(line["detections"]) for line in lines(result)] == [0, 1, 1, 1]


def test_unknown_classes_count_as_missed(detector, images):
    result = evaluate(images, detector, read=xrayprep.ReadOptions(rename={"pore": "void"}))
    assert result.classes["void"].recall == 0 and result.findings[0].code == "class-unknown"
    with pytest.raises(xrayprep.InputError, match="knows none"):
        evaluate(images, detector, read=xrayprep.ReadOptions(rename={"*": "void"}))


def test_evaluate_refuses_to_score_only_a_part(cli, weights, images):
    (images / "wheel1.tif").write_bytes((images / "wheel1.tif").read_bytes()[:3000])
    result = cli("evaluate", images, "--weights", weights, "--json")
    assert (result.code, result.out) == (2, "") and "wheel1.tif" in result.err
    assert cli("evaluate", images, "--weights", weights, "--json", "--skip-bad").json["images"] == 3


def test_a_closed_pipe_is_not_a_rejected_part(cli, weights, images, monkeypatch):
    def closed(_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("xrayprep_cli.detect.print_json", closed)
    for stream in ("stdout", "stderr"):  # Typer wraps both.
        monkeypatch.setattr(sys, stream, getattr(sys, stream))
    assert cli("detect", images, "--weights", weights).code == 141


def test_nothing_that_was_not_looked_at_passes(cli, weights, tmp_path):
    save(tmp_path / "blank.tif", np.zeros((64, 96), np.uint16))
    save(tmp_path / "nan.tif", np.full((64, 96), np.nan, np.float32))
    Image.fromarray(np.uint8(texture())).save(tmp_path / "other.gif")
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM")
    embedded = base64.b64encode(cv2.imencode(".png", texture())[1]).decode()
    write_labelme(tmp_path / "inside.json", "gone.png", [], imageData=embedded)
    outcome = cli("detect", tmp_path, "--weights", weights)
    answers = {
        Path(line["path"]).name: "error" in line
        for line in map(json.loads, outcome.out.splitlines())
    }
    unread = dict.fromkeys(["blank.tif", "nan.tif", "other.gif", "IM0001"], True)
    assert (outcome.code, answers) == (2, unread | {"inside.json": False})


def test_an_image_of_another_scale_gets_a_warning(cli, weights, tmp_path):
    image = save(tmp_path / "large.tif", texture(0, 400, 300))
    assert "scale-differs" in cli("detect", image, "--weights", weights).err


def test_a_cap_keeps_the_best_of_the_same_detections(detector, weights, images):
    capped = Detector.load(weights, precision="float32", max_detections=2)
    image = images / "wheel1.tif"
    [few], [many] = (each.find_by_class([each.prepare(image)]) for each in (capped, detector))
    assert all(np.array_equal(own, whole[:2]) for own, whole in zip(few[:3], many[:3], strict=True))


def test_only_the_scored_split_must_be_whole(detector, overfitted, tmp_path):
    data = shutil.copytree(overfitted[0], tmp_path / "data")
    (data / "train/wheel1.tif").write_bytes(b"")
    assert evaluate(data, detector).images == 4
    shutil.copy(data / "val/wheel1.tif", data / "train")
    (data / "val").rename(data / "holdout")
    assert evaluate(data, detector).images == 8


@pytest.mark.filterwarnings("error:Glyph")
def test_plots_tell_chinese_classes_apart(detector, images):
    scores = evaluate(images, detector)
    pictures = {
        plots.confusion_matrix(
            replace(scores, classes=dict(zip(names, scores.classes.values(), strict=True)))
        )
        for names in (("气孔", "裂纹"), ("裂纹", "气孔"))
    }
    # Without a font for them they are numbered, which reads the same in either order.
    assert len(pictures) == (2 if font_for("气孔裂纹") else 1)


def test_val_is_what_training_held_out_of_an_unsplit_source(quick, data):
    run = quick(data / "train")
    held = evaluate(data / "train", run.best, split="val")
    assert (held.images, held.seen_in_training) == (run.val.images, 0)
    assert evaluate(data / "train", run.best).seen_in_training == 6 - held.images
