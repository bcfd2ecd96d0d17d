"""What is remembered of each image, so that copies are found without keeping pixels."""

from __future__ import annotations

import msgspec
import numpy as np
import xxhash

from xrayprep.copies.keypoints import KEYPOINT, find_keypoints
from xrayprep.copies.symmetry import SYMMETRIES, orient
from xrayprep.copies.thumbnails import THUMBNAIL_BYTES, thumbnail
from xrayprep.images.pixels import Pixels

_FEW_KEYPOINTS = 16
_SMALL_AREA = 512**2


# The tag is the version of the method: raise it when keypoints or thumbnails change.
class Fingerprint(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """A few kilobytes that stand for one image.

    Attributes:
        shape: Height and width in pixels.
        digest: A 128-bit hash of the shape, dtype and every pixel.
        keypoints: Packed `KEYPOINT` records.
        thumbnail: The whole image, reduced.
        upright: For a small or plain image, whose keypoints may prove little: a digest that its
            eight orientations share, and the symmetry under which it was taken.
    """

    shape: tuple[int, int]
    digest: bytes
    keypoints: bytes
    thumbnail: bytes
    upright: tuple[bytes, int] | None = None

    def __post_init__(self) -> None:
        if len(self.keypoints) % KEYPOINT.itemsize or len(self.thumbnail) != THUMBNAIL_BYTES:
            raise ValueError("the keypoints or the thumbnail are cut short")

    def to_bytes(self) -> bytes:
        """Return the fingerprint as MessagePack, led by the version of the method."""
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Fingerprint | None:
        """Return a stored fingerprint, or None if it is damaged or of another version."""
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError:
            return None


def fingerprint(pixels: Pixels) -> Fingerprint:
    """Return the fingerprint of an image. Safe to call from several threads.

    Args:
        pixels: Grey values at full depth, shape (height, width), of any real dtype and range.
            NaN and infinities are allowed.

    Raises:
        ValueError: If the array is empty or not two-dimensional.
    """
    if pixels.ndim != 2 or pixels.size == 0:
        raise ValueError(f"expected a grey image of shape (height, width), not {pixels.shape}")
    pixels = np.ascontiguousarray(pixels, dtype=pixels.dtype.newbyteorder("="))
    finite, _ = filterable(pixels)
    keypoints = find_keypoints(finite)
    plain = pixels.size <= _SMALL_AREA or len(keypoints) < _FEW_KEYPOINTS
    upright = _upright(pixels) if plain else None
    height, width = pixels.shape
    return Fingerprint(
        (height, width), _digest(pixels), keypoints.tobytes(), thumbnail(finite), upright
    )


def _upright(pixels: Pixels) -> tuple[bytes, int]:
    """Digest the orientation whose middle row sorts first, so that seldom are all eight needed."""
    views = [orient(pixels, symmetry) for symmetry in SYMMETRIES]
    rows = [view[len(view) // 2].tobytes() for view in views]
    least = min(rows)
    return min((_digest(views[each]), each) for each in SYMMETRIES if rows[each] == least)


def filterable(pixels: Pixels) -> tuple[Pixels, float]:
    """Return an image that OpenCV can filter, and the step to which its values were rounded.

    uint8 and uint16 stay as they are, and any other dtype becomes finite float32. Values that are
    huge, tiny or far from zero are shifted and scaled, so that float32 keeps their noise. NaN and
    infinities become the typical grey.
    """
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels, 1
    height, width = pixels.shape
    sample = pixels[:: height // 32 + 1, :: width // 32 + 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    with np.errstate(all="ignore"):
        low, middle, high = np.percentile(sample, (10, 50, 90)) if sample.size else (0, 0, 0)
        spread = high - low or abs(middle) or 1
        usual = 1e-3 < spread < 1e6 and abs(middle) < 100 * spread
        offset, spread = (0, 1) if usual else (middle, spread)
        exact = np.result_type(pixels.dtype, np.float32)
        values = np.subtract(pixels, offset, dtype=exact)
        values /= exact.type(spread)
        values[~np.isfinite(values)] = middle - offset
    floating = pixels.dtype.kind == "f"
    step = 4 * float(np.finfo(pixels.dtype).eps) * max(abs(low), abs(high)) if floating else 1
    finite = np.asarray(np.clip(values, -1e12, 1e12, out=values), dtype=np.float32)
    return finite, max(float(step / spread), 1e-9 if usual else 1e-6)


def _digest(pixels: Pixels) -> bytes:
    digest = xxhash.xxh3_128(f"{pixels.shape}{pixels.dtype}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()
