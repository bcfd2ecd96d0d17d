"""JPEG files without tags are described without Pillow, and must come out as Pillow has them."""

import io

import numpy as np
import pytest
from PIL import Image

from xrayprep.images.reader import decode_image, read_header


@pytest.mark.parametrize("shape", [(37, 53), (37, 53, 3)])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": "by hand"}])
def test_a_plain_jpeg_reads_as_in_pillow(shape, options):
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    Image.fromarray(pixels).save(file, "JPEG", subsampling=0, **options)
    header = read_header("a.jpg", data=file.getvalue())
    assert (header.width, header.height, header.bits) == (53, 37, 8)
    decoded = decode_image(file.getvalue(), "a.jpg").pixels
    assert np.abs(decoded - np.asarray(Image.open(file), int)).max() <= 1
