import json
import shutil

import numpy as np
import PIL.Image
import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape, texture
from xrayprep.images import read_header


def manifest(folder):
    _, *records = map(json.loads, (folder / "xrayprep-manifest.jsonl").read_text().splitlines())
    return {record["path"]: record for record in records}


def test_outputs_keep_relative_paths_and_labels_follow(tmp_path, cli):
    drawn = [
        shape(
            "pore",
            "circle",
            [(20, 20), (25, 20)],
            description="deep",
            group_id=3,
            flags={"a": True},
        )
    ]
    labelled(tmp_path / "in/foo/0000.tif", 1, drawn)
    save(tmp_path / "in/bar/0000.TIFF", texture(2))
    save(tmp_path / "in/Ünï 缺陷/x.y.png", texture(3))
    before = contents(tmp_path / "in")
    assert cli("enhance", tmp_path / "in", "-o", tmp_path / "out").code == 0
    files = contents(tmp_path / "out")
    assert set(files) == {
        "foo/0000.jpg",
        "foo/0000.json",
        "bar/0000.jpg",
        "Ünï 缺陷/x.y.jpg",
        "xrayprep-manifest.jsonl",
    }
    label = json.loads(files["foo/0000.json"])
    assert label["imagePath"] == "0000.jpg"
    assert label["shapes"] == [drawn[0] | {"mask": None}]
    assert contents(tmp_path / "in") == before


def test_twelve_bit_data_fills_the_eight_bit_range(tmp_path):
    xrayprep.enhance(save(tmp_path / "a.tif", texture()), tmp_path / "out", format="png")
    assert len(np.unique(opened(tmp_path / "out/a.png"))) > 150


def test_tif_keeps_sixteen_bits_and_equals_the_array_function(tmp_path, cli):
    source = save(tmp_path / "a.tif", texture())
    cli(
        "enhance",
        source,
        "-o",
        tmp_path / "out",
        "--format",
        "tif",
        "--alpha",
        0.8,
        "--no-unsharp",
        "--set",
        "emphasis_gain=9",
    )
    recipe = xrayprep.Recipe(alpha=0.8, unsharp=False, emphasis_gain=9)
    assert np.array_equal(
        opened(tmp_path / "out/a.tif"), xrayprep.enhance_image(texture(), recipe, dtype=np.uint16)
    )


def test_byte_order_compression_and_polarity_do_not_change_the_result(tmp_path):
    save(tmp_path / "in/plain.tif", texture())
    save(tmp_path / "in/big.tif", texture(), byteorder=">", compression="lzw", tile=(16, 16))
    save(tmp_path / "in/white.tif", ~texture(), photometric="miniswhite")
    xrayprep.enhance(tmp_path / "in", tmp_path / "out")
    files = contents(tmp_path / "out")
    assert files["plain.jpg"] == files["big.jpg"] == files["white.jpg"]
    assert manifest(tmp_path / "out")["white.jpg"]["steps"]["inverted"]


def test_the_manifest_records_source_recipe_and_window(tmp_path):
    xrayprep.enhance(save(tmp_path / "a.tif", texture()), tmp_path / "out")
    record = manifest(tmp_path / "out")["a.jpg"]
    assert record["source"]["name"] == "a.tif"
    assert record["recipe"]["alpha"] == 0.5
    low, high = record["measured"]["window"]
    assert low < np.percentile(texture(), 1) < np.percentile(texture(), 99) < high


def test_nan_is_reported_and_spoils_nothing_else(tmp_path):
    pixels = texture(dtype=np.float32)
    pixels[3, 4], pixels[5, 6] = np.nan, np.inf
    result = xrayprep.enhance(save(tmp_path / "a.tif", pixels), tmp_path / "out", format="png")
    assert [(item.code, item.message) for item in result.findings] == [
        ("image-non-finite", "2 pixels are NaN or infinite")
    ]
    clean = xrayprep.enhance_image(texture(dtype=np.float32))
    assert np.abs(opened(tmp_path / "out/a.png")[30:, 40:].astype(int) - clean[30:, 40:]).max() <= 3


def test_an_output_that_went_flat_is_reported(tmp_path):
    source = save(tmp_path / "a.tif", texture())
    from xrayprep.store.plan import Plan, Product, Step, Task, place, rewritten
    from xrayprep.store.writing import write_plan

    dataset = xrayprep.load(source)
    flatten = Step({}, lambda pixels: np.zeros(pixels.shape, np.uint8))
    product = Product(place(rewritten(dataset.samples[0], ".png"), None), flatten)
    result = write_plan(
        Plan(dataset, None, [Task(dataset.samples[0], [product])]),
        tmp_path / "out",
        xrayprep.RunOptions(),
    )
    assert [item.code for item in result.findings] == ["image-blank"]


def test_an_orientation_tag_is_reported_and_not_written(tmp_path, cli):
    exif = PIL.Image.Exif()
    exif[274] = 6
    PIL.Image.fromarray(texture(dtype=np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    for command in ("enhance", "convert"):
        outcome = cli(command, tmp_path / "a.jpg", "-o", tmp_path / command)
        assert "orientation tag 6" in outcome.err
        picture = PIL.Image.open(tmp_path / command / "a.jpg")
        assert (picture.size, dict(picture.getexif())) == ((64, 96), {})


def test_every_bad_file_is_named_and_the_good_ones_are_done(tmp_path, cli):
    source = parts(tmp_path / "in", 4)
    (source / "part00.tif").write_bytes((source / "part00.tif").read_bytes()[:999])
    (source / "part01.json").write_text("{")
    (source / "empty.png").touch()
    outcome = cli("enhance", source, "-o", tmp_path / "out")
    assert outcome.code == 2
    assert all(name in outcome.err for name in ("part00.tif", "part01.json", "empty.png"))
    assert set(manifest(tmp_path / "out")) == {
        "part01.jpg",
        "part02.jpg",
        "part02.json",
        "part03.jpg",
        "part03.json",
    }


def test_an_image_is_never_enhanced_twice_even_after_copying(tmp_path, cli):
    xrayprep.enhance(save(tmp_path / "a.tif", texture()), tmp_path / "once")
    copy = shutil.copy(tmp_path / "once/a.jpg", tmp_path / "b.jpg")
    assert read_header(copy).recipe["alpha"] == 0.5
    xrayprep.enhance(copy, tmp_path / "twice")
    assert (tmp_path / "twice/b.jpg").read_bytes() == copy.read_bytes()
    outcome = cli("enhance", copy, "-o", tmp_path / "strong", "--recipe", "strong")
    assert outcome.code == 2
    assert "already enhanced" in outcome.err


def test_previews_are_written_but_are_not_data(tmp_path, cli):
    cli("enhance", parts(tmp_path / "in", 1), "-o", tmp_path / "out", "--preview")
    assert opened(tmp_path / "out/previews/part00.jpg").shape[1] > 3 * 96
    assert xrayprep.stats(tmp_path / "out").images == 1


def test_a_recipe_file_sets_what_flags_do(tmp_path, cli):
    source = save(tmp_path / "a.tif", texture())
    (tmp_path / "r.toml").write_text("alpha = 0.8\nfusion = false\n")
    cli("enhance", source, "-o", tmp_path / "file", "--recipe", tmp_path / "r.toml")
    cli("enhance", source, "-o", tmp_path / "flags", "--alpha", "0.8", "--no-fusion")
    assert contents(tmp_path / "file") == contents(tmp_path / "flags")


@pytest.mark.parametrize("size", [(1, 1), (1, 50), (3000, 2), (33, 17)])
def test_any_size_and_aspect_is_kept(tmp_path, size):
    xrayprep.enhance(save(tmp_path / "a.tif", texture(0, *size)), tmp_path / "out")
    assert opened(tmp_path / "out/a.jpg").shape == size[::-1]
