import subprocess
import sys

import msgspec
import numpy as np
import pytest

import xrayprep
from helpers import labelled, texture
from xrayprep import geometry
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inference.preprocessing import (
    WHITE,
    deepened,
    prepare_image,
    preprocessing_for,
)
from xrayprep_detector.inference.tiling import views_of

PLAIN = Preprocessing((96, 64), window=True)


def levels(pixels, preprocessing=PLAIN):
    return deepened(prepare_image(pixels, preprocessing, enhanced=False).levels).astype(int)


def test_depth_offset_and_type_do_not_matter():
    image = texture()
    assert len(np.unique(levels(image))) > 1000
    for same in (image * 16, image + 30000, image / 4095, image.astype(np.int32) - 9000):
        assert np.abs(levels(same) - levels(image)).max() <= 2


def test_stray_pixels_do_not_move_the_window():
    spoilt = texture().astype(np.float32)
    spoilt[3, 3], spoilt[9, 9] = 1e9, np.nan
    assert np.median(np.abs(levels(spoilt) - levels(texture()))) < WHITE / 200


def test_eight_bits_are_windowed_only_for_a_model_of_deep_images():
    image = texture(dtype=np.uint8) // 2
    assert (levels(image, Preprocessing((96, 64))) == image.astype(int) * 257).all()
    assert levels(image).max() > 0.8 * WHITE


@pytest.mark.parametrize(
    ("size", "scaled", "views"),
    [
        ((960, 640), (96, 64), 1),
        ((300, 100), (96, 32), 1),
        ((100, 200), (48, 96), 2),
        ((4000, 3), (96, 1), 1),
        ((1, 1), (96, 96), 2),
    ],
)
def test_aspect_ratio_is_kept(size, scaled, views):
    image = prepare_image(texture(0, *size), PLAIN, enhanced=False)
    assert (image.original, image.size, len(views_of(size, PLAIN))) == (size, scaled, views)


@pytest.mark.parametrize("kind", ["jpg", "png", "tif"])
def test_a_raw_image_becomes_exactly_its_enhanced_copy(tmp_path, kind):
    labelled(tmp_path / "raw/a.tif")
    xrayprep.enhance(tmp_path / "raw", tmp_path / "out", recipe="strong", format=kind)
    raw, enhanced = (xrayprep.load(tmp_path / name).samples for name in ("raw", "out"))
    preprocessing = preprocessing_for(enhanced, (96, 64))
    one, other = (load_image(each[0], preprocessing, None) for each in (raw, enhanced))
    assert (one.prepared.levels == other.prepared.levels).all()
    assert (other.prepared.levels == other.pixels).all()
    assert not other.findings
    assert load_image(enhanced[0], PLAIN, None).findings[0].code == "already-enhanced"


@pytest.mark.parametrize(("recipe", "other"), [("default", "fixed"), ("fixed", "default")])
def test_a_stored_card_keeps_its_recipe_and_knows_another(tmp_path, recipe, other):
    labelled(tmp_path / "raw/a.tif")
    [own], [foreign] = (
        xrayprep.enhance(tmp_path / "raw", tmp_path / name, recipe=name).dataset.samples
        for name in (recipe, other)
    )
    text = msgspec.json.encode(preprocessing_for([own], (96, 64)))
    stored = msgspec.json.decode(text, type=Preprocessing)
    raw = load_image(xrayprep.load(tmp_path / "raw").samples[0], stored, None)
    assert (raw.prepared.levels == xrayprep.sample_pixels(own)).all()
    assert stored.expects(own.header.recipe) and not stored.expects(foreign.header.recipe)
    assert not stored.expects({"of a later release": 1})


def test_strong_shrinking_skips_no_pixel():
    for column in range(8):
        image = np.zeros((8, 64), np.uint16)
        image[3, column] = 6400
        assert geometry.scale_image(image, (8, 1))[0, 0] == 100


def test_rotated_boxes_follow_their_pixels():
    image = np.zeros((61, 83), np.float32)
    image[10:20, 50:70] = 1
    turned, boxes = geometry.rotate(image, np.array([[50.0, 10, 70, 20]]), 10)
    rows, columns = np.nonzero(turned > 0.3)
    seen = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert boxes[0] == pytest.approx(seen, abs=1)


def test_help_and_scoring_import_no_torch():
    code = (
        "import sys, xrayprep_detector.inspection.detect, xrayprep_detector.evaluation.evaluate\n"
        "from xrayprep_cli.main import run\n"
        "for name in ('train', 'evaluate', 'detect'): assert run([name, '--help']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
