import numpy as np
import pytest
from msgspec.structs import replace

from detector import spots
from detector.spots import CRACK, PORE, lines, spot_pixels, spotted, spotter
from helpers import save
from images.test_dicom import write_dicom
from xrayprep_detector import Detector, detect
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Tiling
from xrayprep_detector.inspection.acceptance import Limits

spot = spots.spot

SPECK = ("pore", (70, 50, 2, 2), 0.7)
STATUS = {"pass": 0, "reject": 1, "undecided": 2}


def test_millimetres_are_never_guessed(spot, tmp_path):
    save(tmp_path / "a.tif", spot_pixels(PORE), resolution=(300, 300), resolutionunit="INCH")
    line = spot("detect", "a.tif", "--magnification", 2).json
    assert "pixel_size" not in line and "size_mm" not in line["detections"][0]


@pytest.mark.parametrize(
    ("tags", "flags", "size", "plane"),
    [
        ({}, "--pixel-size 0.5", [4, 2], "part"),
        ({}, "--pixel-size 0.5x0.1", [4, 0.4], "part"),
        ({}, "--pixel-size 0.5 --magnification 2", [2, 1], "part"),
        # DICOM gives the distance between rows first.
        ({"ImagerPixelSpacing": [0.1, 0.5]}, "", [4, 0.4], "detector"),
        ({"ImagerPixelSpacing": [0.1, 0.5]}, "--magnification 2", [2, 0.2], "part"),
        ({"ImagerPixelSpacing": [0.1, 0.5]}, "--pixel-size 1", [8, 4], "part"),
        ({"PixelSpacing": [0.1, 0.5]}, "--magnification 2", [4, 0.4], "unknown"),
        (
            {"ImagerPixelSpacing": [1, 1], "EstimatedRadiographicMagnificationFactor": 4},
            "--magnification 4",
            [2, 1],
            "part",
        ),
    ],
)
def test_sizes_in_millimetres(spot, tmp_path, tags, flags, size, plane):
    import pydicom

    path = write_dicom(tmp_path / "a.dcm", np.zeros((2, 2), np.uint16), **tags)
    data = pydicom.dcmread(path)
    data.set_pixel_data(spot_pixels(PORE), "MONOCHROME2", 8)
    data.save_as(path)
    line = spot("detect", path, *flags.split()).json
    assert (line["detections"][0]["size_mm"], line["pixel_size"]["plane"]) == (size, plane)


@pytest.mark.parametrize(
    ("found", "flags", "verdict", "reason"),
    [
        ([], "--fail-on-defect", "pass", None),
        ([PORE], "--fail-on-defect", "reject", "pore: 1 found, 0 allowed"),
        ([PORE], "--max-size 8px", "pass", None),
        ([PORE], "--max-size 7.9px", "reject", "pore: 1 over 7.9 px, up to 8 px"),
        ([PORE], "--max-size 2.4mm --pixel-size 0.3", "pass", None),
        ([PORE], "--max-size 2.4mm --pixel-size 0.1x1", "reject", "up to 4 mm"),
        ([PORE, CRACK], "--max-size pore=8px", "reject", "crack: 1 found, 0 allowed"),
        ([PORE, CRACK], "--max-size 8px --max-size crack=30px", "pass", None),
        ([PORE, CRACK], "--max-size 99px --max-count crack=0", "reject", "crack: 1 found"),
        ([PORE, SPECK], "--max-count pore=2", "pass", None),
        ([PORE, SPECK], "--max-count pore=1", "reject", "pore: 2 found, 1 allowed"),
        ([PORE, CRACK], "--max-count 1 --max-count pore=5", "reject", "all classes: 2 found"),
        ([PORE, SPECK], "--max-count 1 --ignore-below 3px", "pass", None),
        ([SPECK], "--ignore-below 2px", "reject", "pore: 1 found"),
        ([CRACK], "--ignore-below 40px --max-size crack=20px", "reject", "1 over 20 px"),
        ([CRACK], "--ignore-below 40px --max-size 20px", "reject", "1 over 20 px"),
        ([CRACK], "--ignore-below crack=40px --max-size crack=20px", "reject", "1 over 20 px"),
        ([CRACK], "--ignore-below 40px --max-size 30px --max-count 0", "pass", None),
        ([CRACK], "--ignore-below crack=40px --max-size 20px", "pass", None),
        ([PORE, CRACK], "--ignore-class crack --max-count 1", "pass", None),
        ([PORE], "--max-size 99mm", "undecided", "pixel size is not known"),
        ([], "--ignore-below crack=1mm", "undecided", "pixel size is not known"),
        ([PORE, CRACK, SPECK], "--max-count 2 --max-detections 2", "undecided", "cap"),
        ([PORE, CRACK], "--ignore-class pore --max-detections 1", "undecided", "cap"),
        ([PORE, CRACK, SPECK], "--max-count 1 --max-detections 2", "reject", "all classes"),
        ([PORE], "--max-count 1 --max-detections 2", "pass", None),
    ],
)
def test_verdicts(spot, tmp_path, found, flags, verdict, reason):
    result = spot("detect", spotted(tmp_path / "a.png", *found), *flags.split())
    assert (result.json["verdict"], result.code) == (verdict, STATUS[verdict])
    assert [reason in each for each in result.json["reasons"]] == [True] * bool(reason)


def test_an_unreadable_image_outweighs_a_rejected_one(spot, tmp_path):
    spotted(tmp_path / "in/a.png", PORE)
    (tmp_path / "in/b.png").write_bytes(b"")
    result = spot("detect", "in", "--max-count", 0)
    assert [line["verdict"] for line in lines(result)] == ["reject", "undecided"]
    assert result.code == 2


@pytest.mark.parametrize(
    ("level", "rows", "verdict", "reason"),
    [
        (0, 199, "undecided", "99.5% of its pixels are 0, as after a failed exposure"),
        (4095, 199, "undecided", "99.5% of its pixels are 4095, as after a failed exposure"),
        (4095, 190, "pass", None),
        (np.nan, 4, "undecided", "2.0% of its pixels are NaN or infinite"),
        (np.nan, 1, "pass", None),
    ],
)
def test_a_failed_exposure_does_not_pass(tmp_path, level, rows, verdict, reason):
    pixels = np.random.default_rng(0).uniform(1000, 2000, (200, 150)).astype(np.float32)
    pixels[:, 50:100] += 5000
    pixels[:rows] = level
    path = save(tmp_path / "a.tif", pixels)
    [judged] = detect(path, spotter(), threshold=1, limits=Limits())
    assert judged.verdict == (verdict, (reason,) if reason else ())
    [plain] = detect(path, spotter(), threshold=1)
    assert not reason or [each.message for each in plain.findings] == [reason]


def test_a_full_tile_may_hide_more_and_a_film_is_at_its_scale(tmp_path):
    tiled = spotter(tiling=Tiling(scale=1, overlap=16, reduction=0.9, max_detections=1000))
    card = replace(tiled.card, training=TrainingInfo(long_sides=(96, 96)))
    detector, room = Detector(card, tiled.engine), card.config.max_detections
    pores = [("pore", (4 + at % 10 * 6, 4 + at // 10 * 6, 3, 3), 0.9) for at in range(room)]
    film = spotted(tmp_path / "film.png", *pores, size=(400, 64))
    [outcome] = detect(film, detector, limits=Limits(max_count=900))
    assert outcome.verdict.result == "undecided" and not outcome.findings
    assert "a tile's detections reach their cap" in outcome.verdict.reasons[0]


@pytest.mark.parametrize(("count", "verdict"), [(1, "pass"), (9, "pass"), (10, "undecided")])
def test_a_model_without_weak_candidates_is_not_full_for_that(tmp_path, count, verdict):
    plain = spotter()
    card = replace(plain.card, config=replace(plain.card.config, nms_iou=0.5))
    pores = [("pore", (4 + 8 * at, 30, 4, 4), 0.9) for at in range(count)]
    path = spotted(tmp_path / "a.png", *pores)
    [outcome] = detect(path, Detector(card, plain.engine), limits=Limits(max_size="8px"))
    assert (card.config.max_detections, outcome.verdict.result) == (20, verdict)


def test_a_long_film_may_pass_with_more_defects_than_one_tile_has_room_for(tmp_path):
    detector = spotter(tiling=Tiling(scale=1, overlap=16, reduction=0.9, max_detections=1000))
    count = 2 * detector.card.config.max_detections
    pores = [("pore", (10 + 20 * at, 30, 4, 4), 0.9) for at in range(count)]
    film = spotted(tmp_path / "film.png", *pores, size=(20 * count + 10, 64))
    [outcome] = detect(film, detector, limits=Limits(max_size="8px"))
    assert (len(outcome.detections), outcome.verdict.result) == (count, "pass")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-count Pore=1", "did you mean 'pore'"),
        ("--ignore-class void", "the model has only pore, crack"),
        ("--max-size =2px", "names the class ''"),
        ("--max-size 2", "with its unit"),
        ("--max-size nanmm", "with its unit"),
        ("--max-size pore=", "with its unit"),
        ("--max-count pore=-1", "whole number"),
        ("--max-count 1 --max-count 2", "repeats"),
        ("--ignore-class pore --max-count pore=0", "ignored"),
        ("--pixel-size 0", "above 0"),
        ("--pixel-size nan", "above 0"),
        ("--pixel-size 0,2", "such as 0.2"),
        ("--magnification 0.5", "at least 1"),
        ("--limits none.toml", "none.toml"),
        ("--to csv", "-o OUT"),
        ("-o out --to picture", "did you mean 'pictures'"),
    ],
)
def test_a_setting_that_cannot_work_passes_nothing(spot, tmp_path, flags, message):
    result = spot("detect", spotted(tmp_path / "a.png"), *flags.split())
    assert (result.code, result.out) == (2, "") and message in result.err


def test_limits_in_a_file(spot, tmp_path):
    def judged(text, *flags):
        (tmp_path / "limits.toml").write_text(text, encoding="utf-8-sig")
        return spot("detect", "a.png", "--limits", "limits.toml", "--pixel-size", 0.25, *flags)

    spotted(tmp_path / "a.png", PORE, CRACK, SPECK)
    text = 'ignore-below = "1 mm"\n[classes.pore]\nmax-size = "2mm"\nmax-count = 1\n'
    assert judged(text).json["reasons"] == ["crack: 1 found, 0 allowed"]
    text += "[classes.crack]\nignore = true\n"
    assert judged(text).code == 0
    assert judged(text, "--max-size", "pore=1mm").code == 1
    assert judged(text, "--max-count", "crack=0").code == 1
    for bad in ("max-sise = '2mm'", "max-size = 2", "max-size = '2'", "max-count = -1", "= ="):
        result = judged(bad)
        assert (result.code, result.out) == (2, "") and "limits.toml" in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_size = '2mm'", "unknown setting 'max_size' (did you mean 'max-size'?)"),
        ("[pore]\nmax-count = 1", "did you mean [classes.pore]?"),
        ("[class.pore]\nmax-count = 1", "did you mean 'classes'?"),
        ("classes = ['pore']", "a heading such as [classes.pore]"),
        ("max-count = true", "max-count takes a whole number without quotes, not True"),
        ("[classes.pore]\nmax-size = 2.5", "under [classes.pore], max-size takes a size with its"),
        ("[classes.pore]\nmax-size = '2,5mm'", "under [classes.pore], a size is a number"),
        ("[classes.crack]\nignore = 'no'", "under [classes.crack], ignore takes true or false"),
    ],
)
def test_a_faulty_limits_file_is_told_where_and_how_to_mend_it(spot, tmp_path, text, message):
    (tmp_path / "limits.toml").write_text(text)
    result = spot("detect", spotted(tmp_path / "a.png"), "--limits", "limits.toml")
    assert result.code == 2 and message in result.err
