"""PNG files without tags are described without Pillow, and must come out as Pillow has them."""

import io

import numpy as np
import pytest
from PIL import Image

from xrayprep.errors import FileError
from xrayprep.images.reader import decode_image, read_header


def png(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize(("shape", "bits"), [((37, 53), 8), ((37, 53), 16), ((37, 53, 3), 8)])
@pytest.mark.parametrize("options", [{}, {"dpi": (300, 300)}])
def test_a_plain_png_reads_as_it_was_written(shape, bits, options):
    pixels = np.random.default_rng(0).integers(0, 2**bits, shape, f"u{bits // 8}")
    data = png(pixels, **options)
    header = read_header("a.png", data=data)
    assert (header.format, header.width, header.height, header.bits) == ("png", 53, 37, bits)
    assert np.array_equal(decode_image(data, "a.png").pixels, pixels)


@pytest.mark.parametrize("offset", range(8, 33))
def test_a_damaged_header_is_refused(offset):
    data = bytearray(png(np.zeros((37, 53), np.uint8)))
    data[offset] ^= 1
    with pytest.raises(FileError):
        read_header("a.png", data=bytes(data))
