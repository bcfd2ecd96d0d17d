"""Headerless frames, and their correction by dark and flat fields."""

import json
import pickle

import numpy as np
import pytest
import tifffile
from scipy import ndimage

from helpers import save, texture
from xrayprep import (
    FileError,
    ReadOptions,
    RunOptions,
    UsageError,
    convert,
    enhance,
    load,
    read_image,
    sample_pixels,
)

SIZE = "96x64"
RNG = np.random.default_rng(0)
OFFSET = RNG.normal(2000, 100, (64, 96))
GAIN = RNG.normal(1, 0.05, (64, 96))


def write_raw(path, pixels, dtype="<u2", start=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start + np.rint(pixels).astype(dtype).tobytes())
    return path


def exposed(dose, gain=GAIN):
    return np.rint(OFFSET + gain * dose).astype(np.uint16)


def calibration(folder, gain=GAIN):
    dark = write_raw(folder / "dark.raw", exposed(0))
    return {"raw": SIZE, "dark": dark, "flat": write_raw(folder / "flat.raw", exposed(9000, gain))}


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "int16", ">i4", "f2", "<f4", ">f8"])
@pytest.mark.parametrize("offset", [0, 7])
def test_every_type_and_offset_reads(tmp_path, dtype, offset):
    path = write_raw(tmp_path / "a.raw", texture() // 16, dtype, bytes(offset))
    pixels = read_image(path, raw=f"{SIZE}:{dtype}:{offset}").pixels
    assert pixels.dtype.isnative
    assert np.array_equal(pixels, texture() // 16)


def test_a_frame_that_starts_like_a_jpeg_is_still_a_frame(tmp_path):
    pixels = texture()
    pixels[0, :2] = 0xD8FF, 0xE0FF
    assert np.array_equal(
        read_image(write_raw(tmp_path / "a.raw", pixels), raw=SIZE).pixels, pixels
    )


@pytest.mark.parametrize("raw", ["95x64", "48x32", "960x640", "96x64:u1", "96x64:<u2:2"])
def test_a_size_that_does_not_fit_is_an_error(tmp_path, raw):
    with pytest.raises(FileError, match=r"a\.raw.*12,288 bytes, but --raw"):
        read_image(write_raw(tmp_path / "a.raw", texture()), raw=raw)


@pytest.mark.parametrize(
    "raw", ["", "96", "0x64", "96x64:text", "96x64:c8", "96x64:O", "9x6:u2:-1"]
)
def test_a_malformed_layout_is_bad_usage(raw):
    with pytest.raises(UsageError, match="--raw takes"):
        ReadOptions(raw=raw)


def test_frames_in_one_file_are_pages(tmp_path):
    path = write_raw(tmp_path / "a.raw", np.stack([texture(0), texture(1)]))
    assert np.array_equal(read_image(path, raw=SIZE, page=1).pixels, texture(1))


@pytest.mark.parametrize("given", [("dark", "flat"), ("dark",), ("flat",)])
def test_correction_follows_the_formula_at_full_depth(tmp_path, given):
    frame = exposed(texture() * 10)
    files = calibration(tmp_path)
    dark = exposed(0).astype(float) * ("dark" in given)
    response = exposed(9000) - dark if "flat" in given else np.ones(dark.shape)
    expected = (frame - dark) / response * np.median(response)
    options = {name: files[name] for name in ("raw", *given)}
    pixels = read_image(save(tmp_path / "a.tif", frame), **options).pixels
    assert pixels.dtype == np.uint16
    assert np.abs(pixels - expected).max() <= 0.51


def test_bad_pixels_and_lines_take_the_median_of_their_good_neighbours(tmp_path):
    gain = GAIN.copy()
    gain[0], gain[30], gain[:, 50] = 0, 0.04, 0.5
    gain[10, 10], gain[10, 11], gain[20, 95] = 0, 1.6, 0.4
    bad = gain != GAIN
    path = write_raw(tmp_path / "a.raw", exposed(texture(), gain))
    pixels, header = read_image(path, **calibration(tmp_path, gain))
    found = header.correction
    assert (found.bad_rows, found.bad_columns, found.bad_pixels) == ((0, 30), (50,), bad.sum())
    good = np.where(bad, np.nan, pixels)
    medians = ndimage.generic_filter(good, np.nanmedian, 3, mode="constant", cval=np.nan)
    assert np.abs(pixels - medians)[bad].max() <= 1


def test_a_wide_dead_area_is_filled_from_around_it(tmp_path):
    gain = GAIN.copy()
    gain[10:40, 20:50] = 0
    path = write_raw(tmp_path / "a.raw", exposed(3000, gain))
    pixels = read_image(path, **calibration(tmp_path, gain)).pixels
    assert np.ptp(pixels) <= 3


def test_a_folder_is_averaged_and_thirty_darks_show_a_noisy_pixel(tmp_path):
    darks = OFFSET + np.random.default_rng(1).normal(0, 4, (30, 64, 96))
    darks[:, 5, 7] += np.resize([40, -40], 30)
    for number, frame in enumerate(darks[:10]):
        write_raw(tmp_path / f"darks/{number}.raw", frame)
    save(tmp_path / "darks/stack.tif", np.rint(darks[10:]).astype(np.uint16))
    path = write_raw(tmp_path / "a.raw", exposed(500))
    pixels, header = read_image(path, raw=SIZE, dark=tmp_path / "darks")
    wrong = np.abs(pixels - (exposed(500) - np.rint(darks).mean(axis=0))) > 0.51
    assert (np.argwhere(wrong).tolist(), header.correction.bad_pixels) == ([[5, 7]], 1)


def test_white_is_zero_frames_keep_their_polarity(tmp_path):
    dark, flat, frame = (
        save(tmp_path / f"{number}.tif", exposed(dose), photometric="miniswhite")
        for number, dose in enumerate((0, 9000, texture()))
    )
    pixels = read_image(frame, dark=dark, flat=flat).pixels
    assert np.ptp(pixels + texture() * np.median(GAIN)) < 5


def test_calibration_that_cannot_be_right_is_refused(tmp_path):
    files, frame = calibration(tmp_path), write_raw(tmp_path / "a.raw", exposed(500))
    small = save(tmp_path / "small.tif", exposed(0)[:32])
    large = write_raw(tmp_path / "large.raw", np.tile(exposed(0), (2, 2)))
    (tmp_path / "empty").mkdir()
    for changes, message in (
        ({"dark": small}, r"96×64, but .*small\.tif is 96×32"),
        ({"dark": large}, r"large\.raw.*49,152 bytes"),
        ({"dark": files["flat"], "flat": files["dark"]}, "swapped"),
        ({"flat": files["dark"]}, "no brighter"),
        ({"flat": tmp_path / "empty"}, "no frames"),
        ({"flat": tmp_path / "missing"}, "no such file"),
    ):
        with pytest.raises(UsageError, match=message):
            read_image(frame, **files | changes)
    with pytest.raises(FileError, match=r"a\.raw.*96×64, but .*small\.tif is 96×32"):
        read_image(frame, raw=SIZE, dark=small)
    with pytest.raises(FileError, match="8 bits"):
        read_image(save(tmp_path / "a.png", texture(dtype=np.uint8)), **files)


def test_a_sample_carries_its_correction_to_another_process_until_the_frames_change(tmp_path):
    files = calibration(tmp_path)
    path = write_raw(tmp_path / "a.raw", exposed(texture()))
    [sample] = load(path, ReadOptions(**files)).samples
    message = pickle.dumps(sample)
    assert len(message) < 2000
    assert np.array_equal(sample_pixels(pickle.loads(message)), read_image(path, **files).pixels)
    calibration(tmp_path, GAIN[::-1])
    with pytest.raises(FileError, match="changed during the run"):
        sample_pixels(sample)


@pytest.mark.parametrize("to", ["labelme", "coco"])
def test_outputs_are_corrected_once_and_calibration_is_no_sample(tmp_path, to):
    source = tmp_path / "in"
    files = calibration(source)
    write_raw(source / "a.raw", exposed(texture(0)))
    save(source / "b.tif", exposed(texture(1)))
    read = ReadOptions(**files, unlabelled_as_sound=True)
    convert(source, tmp_path / "once", to=to, read=read)
    twice = convert(tmp_path / "once", tmp_path / "twice", to=to, read=read).dataset.samples
    assert [each.name for each in twice] == ["a.tif", "b.tif"]
    for sample, name in zip(twice, ("a.raw", "b.tif"), strict=True):
        assert np.array_equal(
            tifffile.imread(sample.path), read_image(source / name, **files).pixels
        )


def test_the_manifest_records_the_correction_and_a_rerun_notices_a_new_one(tmp_path):
    write_raw(tmp_path / "in/a.raw", exposed(texture()))
    read, run = ReadOptions(**calibration(tmp_path)), RunOptions(1)

    def steps():
        written = enhance(tmp_path / "in", tmp_path / "out", read=read, run=run).written
        last = (tmp_path / "out/xrayprep-manifest.jsonl").read_text().splitlines()[-1]
        return written, json.loads(last)["steps"]

    written, first = steps()
    assert (written, first["raw"], first["correction"]["flat"]) == (1, "96x64:<u2:0", "flat.raw")
    assert steps() == (0, first)
    gain = GAIN.copy()
    gain[9] = 0
    calibration(tmp_path, gain)
    written, second = steps()
    assert (written, second["correction"]["bad_rows"]) == (1, [9])


def test_labels_of_enhanced_frames_go_back_to_the_raw_ones(tmp_path):
    path = write_raw(tmp_path / "in/a.raw", texture())
    enhance(tmp_path / "in", tmp_path / "out", read=ReadOptions(raw=SIZE))
    [sample] = load(tmp_path / "out", ReadOptions(originals=True)).samples
    assert sample.path == path
    assert np.array_equal(sample_pixels(sample), texture())


def test_a_dark_field_that_would_leave_nothing_is_an_error(tmp_path):
    frames = calibration(tmp_path)
    path = write_raw(tmp_path / "a.raw", exposed(3000))
    with pytest.raises(FileError, match=r"a\.raw.*darker than the dark field"):
        read_image(path, raw=SIZE, dark=frames["flat"])
    assert not read_image(frames["dark"], raw=SIZE, dark=frames["dark"]).pixels.any()
