"""The short cut for usual TIFFs must say what tifffile says."""

import io
import itertools
import random

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers import texture
from xrayprep import FileError
from xrayprep.images import encode_image, plain_tiff, read_header, tiff

RECIPE = {"alpha": 0.5}


def tiff_bytes(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def pillow_bytes(pixels, kind, mode=None, **options):
    file = io.BytesIO()
    picture = Image.fromarray(pixels)
    picture.convert(mode or picture.mode).save(file, kind, **options)
    return file.getvalue()


def usual_tiffs():
    pixels = texture(w=13, h=7)
    for dtype, order, compression, photometric in itertools.product(
        ("u1", "u2", "u4", "i2", "f4"), "<>", (None, "lzw", "zlib"), ("minisblack", "miniswhite")
    ):
        options = {"byteorder": order, "compression": compression, "photometric": photometric}
        yield tiff_bytes(pixels.astype(dtype), rowsperstrip=3, **options)
    yield encode_image(pixels, ".tif", recipe=RECIPE)
    yield pillow_bytes(pixels, "tiff")
    yield cv2.imencode(".tif", pixels)[1].tobytes()


def outcome(function, *arguments, **options):
    try:
        result = function(*arguments, **options)
    except Exception:
        return "refused"
    if isinstance(result, tuple) and isinstance(result[1], np.ndarray):
        return result[0], result[1].dtype, result[1].shape, result[1].tobytes()
    return result


def changed(data, rng, reach):
    at = rng.randrange(4, min(reach, len(data)))
    return data[:at] + bytes([rng.choice([0, 1, 2, 3, 4, 8, 16, 255])]) + data[at + 1 :]


def test_usual_tiffs_need_no_tifffile_for_their_headers(monkeypatch):
    files = list(usual_tiffs())
    expected = [tiff.read_header(io.BytesIO(data), None) for data in files]
    monkeypatch.delattr(tiff, "read_header")
    assert [plain_tiff.read_header(io.BytesIO(data), None) for data in files] == expected
    for data in files:
        pixels = outcome(plain_tiff.decode, data, None, grey=True)
        assert pixels == outcome(tiff.decode, data, None, grey=True) != "refused"


def test_a_damaged_tiff_reads_as_tifffile_reads_it():
    sound = encode_image(texture(w=13, h=7), ".tif")
    results = set()
    for seed in range(1500):
        data = changed(sound, random.Random(seed), 200)
        header = outcome(plain_tiff.read_header, io.BytesIO(data), None)
        assert header == outcome(tiff.read_header, io.BytesIO(data), None), seed
        if header != "refused" and header.width * header.height < 10**4:
            pixels = outcome(plain_tiff.decode, data, None, grey=True)
            assert pixels == outcome(tiff.decode, data, None, grey=True), seed
        results.add(header == "refused")
    assert results == {True, False}


def test_a_tiff_whose_pages_run_in_a_circle_is_refused():
    data = bytearray(encode_image(texture(w=13, h=7), ".tif"))
    first = int.from_bytes(data[4:8], "little")
    after = first + 2 + 12 * data[first]
    data[after : after + 4] = data[4:8]
    with pytest.raises(FileError, match="circle"):
        read_header("a.tif", data=bytes(data))
