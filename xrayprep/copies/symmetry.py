"""The eight flips and quarter turns of a picture, numbered 0 to 7.

Bit 0 mirrors left and right, bit 1 mirrors top and bottom, and bit 2 then swaps the axes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from xrayprep.images.pixels import Pixels

SYMMETRIES = range(8)


def orient(pixels: Pixels, symmetry: int) -> Pixels:
    """Return a view of `pixels` under one of the eight symmetries."""
    mirrored = pixels[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]
    return mirrored.T if symmetry & 4 else mirrored


def _matrix(symmetry: int) -> NDArray[np.int8]:
    mirror = np.diag([-1 if symmetry & 1 else 1, -1 if symmetry & 2 else 1]).astype(np.int8)
    return mirror[::-1] if symmetry & 4 else mirror


MATRICES = np.array([_matrix(symmetry) for symmetry in SYMMETRIES])
"""`MATRICES[s] @ (x, y)` is where `orient` moves a point, measured from the picture's centre."""

RELATIVE = np.array(
    [[(first.T @ second == MATRICES).all(axis=(1, 2)).argmax() for second in MATRICES]
     for first in MATRICES],
    dtype=np.uint8,
)  # fmt: skip
"""If `orient(a, s)` equals `orient(b, t)`, then `a` equals `orient(b, RELATIVE[s, t])`."""
