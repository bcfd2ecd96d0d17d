import numpy as np
import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, shape, texture, write_labelme
from xrayprep import drawing
from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.drawing import class_colour, draw_annotations, window


def box(*corners, label="pore"):
    return annotate(label, [make_shape("rectangle", corners)])


def coloured(picture):
    return np.ptp(picture, axis=2) > 0


@pytest.fixture
def no_system_fonts(monkeypatch):
    monkeypatch.setattr(drawing, "_FONT_FILES", ())
    drawing.font_for.cache_clear()
    yield
    drawing.font_for.cache_clear()


@pytest.mark.parametrize(
    "convert",
    [
        lambda p: p,
        lambda p: p // 16 + 60_000,
        lambda p: p.astype(np.int16) - 3000,
        lambda p: p.astype(np.float32) * 1e-9,
        lambda p: np.dstack([p, p, p + 1]),
    ],
)
def test_any_depth_fills_the_window_despite_a_hot_pixel(convert):
    pixels = texture()
    pixels[5, 5] = 30_000
    image = convert(pixels)
    shown = window(image)
    assert shown.dtype == np.uint8
    assert shown.shape == image.shape
    assert np.ptp(np.percentile(shown, (1, 99))) > 150


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_large_integer_image_is_windowed_as_its_floats_are(dtype):
    pixels = texture(w=301, h=257, dtype=dtype)[::-1]
    for image in (pixels, np.dstack([pixels, pixels // 2, pixels])):
        np.testing.assert_array_equal(window(image), window(image.astype(np.float32)))


@pytest.mark.parametrize("pixels", [np.zeros((1, 1)), np.full((9, 5), np.nan), np.ones((5, 300))])
def test_degenerate_images_can_be_drawn_on(pixels):
    picture = draw_annotations(pixels, [box(0, 0, 1, 1, label="a\n" * 99)], [])
    assert picture.shape == (*pixels.shape, 3)


@pytest.mark.parametrize("width", [96, 2100])
@pytest.mark.parametrize("x", [0, 40])
def test_nothing_hides_a_four_pixel_defect(width, x):
    pixels = texture(w=width)
    defects = [box(x, 30, x + 4, 34), box(x + 5, 31, x + 9, 35), box(x + 3, 36, x + 50, 60)]
    picture = draw_annotations(pixels, defects, ["pore"])
    assert (picture[30:34, x : x + 4] == window(pixels)[30:34, x : x + 4, None]).all()
    assert coloured(picture).any()


def test_a_caption_leaves_a_long_film_visible():
    picture = draw_annotations(texture(w=12_000, h=180), [box(600, 80, 610, 90)], ["pore"])
    assert 10 < coloured(picture).any(1).sum() < 60


def test_an_outline_surrounds_its_box_evenly_in_its_class_colour():
    picture = draw_annotations(texture(), [box(40, 20, 70, 30)], ["crack", "pore"], captions=[""])
    rows, columns = np.nonzero(coloured(picture))
    assert (columns.min() + columns.max() + 1, rows.min() + rows.max() + 1) == (110, 50)
    assert not coloured(picture)[20:30, 40:70].any()
    assert np.abs(picture[17, 55].astype(int) - class_colour(1)).max() < 40


def test_a_name_without_a_font_is_drawn_by_number(no_system_fonts):
    defects, classes = [box(30, 30, 40, 40, label="气孔")], ["crack", "气孔"]
    np.testing.assert_array_equal(
        draw_annotations(texture(), defects, classes, captions=["气孔 0.9"]),
        draw_annotations(texture(), defects, classes, captions=["class 1 0.9"]),
    )


def test_draw_resumes_and_follows_the_labels(cli, tmp_path):
    source, out = parts(tmp_path / "in", 3), tmp_path / "out"
    assert cli("draw", source, "-o", out, "--json").json["written"] == 3
    picture = opened(out / "part00.png")
    assert (picture.dtype, picture.shape) == (np.uint8, (64, 96, 3))
    assert cli("draw", source, "-o", out, "--json").json["up_to_date"] == 3
    write_labelme(source / "part01.json", "part01.tif", [shape(points=((30, 30), (50, 40)))])
    assert cli("draw", source, "-o", out, "--json").json["written"] == 1
    assert cli("draw", source, "-o", out, "--no-names", "--json").json["written"] == 3


def test_drawn_pictures_are_not_data(tmp_path):
    source = parts(tmp_path / "in", 3)
    xrayprep.draw(source, tmp_path / "out")
    assert len(xrayprep.load(tmp_path).samples) == 3


def test_draw_replaces_neither_a_dataset_nor_an_edited_picture(cli, tmp_path):
    source, dataset, out = parts(tmp_path / "in", 2), tmp_path / "dataset", tmp_path / "out"
    xrayprep.enhance(source, dataset, format="png")
    before = contents(dataset)
    refused = cli("draw", source, "-o", dataset, "--force")
    assert (refused.code, contents(dataset)) == (2, before)
    assert "holds a dataset" in refused.err
    cli("draw", source, "-o", out)
    (out / "part00.png").write_bytes(b"marked up")
    assert cli("draw", source, "-o", out).code == 2
    assert (out / "part00.png").read_bytes() == b"marked up"


def test_draw_goes_on_past_a_bad_image(cli, tmp_path):
    source = parts(tmp_path / "in", 2)
    bad = labelled(source / "cut.png")
    bad.write_bytes(bad.read_bytes()[:200])
    outcome = cli("draw", source, "-o", tmp_path / "out", "--json")
    assert (outcome.code, outcome.json["images"], outcome.json["written"]) == (2, 2, 2)
    assert "cut.png" in outcome.err
