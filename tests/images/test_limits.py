"""A header that claims too many pixels is refused before memory is taken for them."""

import io
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from xrayprep.images import read_image

SIDE = 60_000
PIXELS = np.arange(32 * 32).reshape(32, 32).astype(np.uint8)
READER = """
import json, os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
from xrayprep import FileError
from xrayprep.images import read_header, read_image
messages = {}
for name in os.listdir():
    for read in (read_header, read_image):
        try:
            read(name, page="mean")
        except FileError as error:
            messages.setdefault(name, []).append(error.finding.message)
print(json.dumps(messages))
"""


def saved(kind, **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, kind, **options)
    return bytearray(file.getvalue())


def exif():
    tags = Image.Exif()
    tags[274] = 1
    return tags


def jpeg(**options):
    data = saved("jpeg", **options)
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, SIDE, SIDE)
    return data


def png(**options):
    data = saved("png", **options)
    struct.pack_into(">II", data, 16, SIDE, SIDE)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return data


def bmp():
    data = saved("bmp")
    struct.pack_into("<ii", data, 18, SIDE, SIDE)
    return data


def webp():
    data = saved("webp", exif=exif())  # Only the extended format can state so large a canvas.
    data[24:30] = (SIDE - 1).to_bytes(3, "little") * 2
    return data


def tiff(claims, pixels=PIXELS, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, photometric="minisblack", metadata=None, **options)
    file.seek(0)
    with tifffile.TiffFile(file) as opened:
        for page in opened.pages:
            for name, value in claims.items():
                page.tags[name].overwrite(value)
    return file.getvalue()


def dicom(side, frames):
    tags = pydicom.Dataset()
    tags.SOPClassUID, tags.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    tags.set_pixel_data(PIXELS, "MONOCHROME2", 8, generate_instance_uid=False)
    tags.Rows = tags.Columns = side
    tags.NumberOfFrames = frames
    file = io.BytesIO()
    tags.save_as(file, enforce_file_format=True)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap holds only on Linux")
def test_every_format_refuses_a_huge_claim_within_a_gigabyte(tmp_path):
    huge = {"ImageWidth": SIDE, "ImageLength": SIDE, "RowsPerStrip": SIDE}
    large = dict.fromkeys(huge, 20_000)
    files = {
        "plain.jpg": jpeg(),
        "exif.jpg": jpeg(exif=exif()),
        "plain.png": png(),
        "exif.png": png(exif=exif()),
        "a.bmp": bmp(),
        "a.webp": webp(),
        "plain.tif": tiff(huge),
        "big.tif": tiff(huge, bigtiff=True, compression="zlib"),
        "stack.tif": tiff(large, np.stack([PIXELS] * 2), compression="zlib"),
        "tile.tif": tiff(
            {"TileWidth": SIDE, "TileLength": SIDE}, tile=(32, 32), compression="zlib"
        ),
        "a.dcm": dicom(SIDE, 1),
        "frames.dcm": dicom(2048, 1000),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    output = subprocess.check_output([sys.executable, "-c", READER], cwd=tmp_path, timeout=120)
    refused = {
        name: ["past the limit" in message for message in messages]
        for name, messages in json.loads(output).items()
    }
    assert refused == {name: [True, True] for name in files}


@pytest.mark.parametrize("kind", ["jpeg", "png", "bmp", "webp"])
def test_pillows_own_limit_neither_applies_nor_changes(tmp_path, monkeypatch, kind):
    (path := tmp_path / f"a.{kind}").write_bytes(saved(kind, exif=exif()))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(path, grey=True).pixels.shape == PIXELS.shape
    assert Image.MAX_IMAGE_PIXELS == 10
