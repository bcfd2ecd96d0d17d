"""Where one picture lies on another, to the whole pixel."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from xrayprep.copies.grain import cut_tiles
from xrayprep.copies.search import Candidate
from xrayprep.images.pixels import Pixels

_PROBE = 64
_PROBES = 64
_WHITENING = 0.9
_CUTOFF = 0.35  # cycles per pixel; above it JPEG keeps little


@dataclass(frozen=True, slots=True)
class Alignment:
    """Two frames, the second already turned to the orientation of the first.

    Attributes:
        first: Height and width of one picture.
        second: Height and width of the other.
        corner: Row and column, in the first picture, of the second's top left pixel.
    """

    first: tuple[int, ...]
    second: tuple[int, ...]
    corner: tuple[int, ...]

    @classmethod
    def of(cls, candidate: Candidate, first: tuple[int, ...], second: tuple[int, ...]) -> Alignment:
        """Return the alignment that a candidate proposes for pictures of these stored shapes."""
        turned = second[::-1] if candidate.symmetry & 4 else second
        axes = zip(first, turned, candidate.shift[::-1], strict=True)
        return cls(first, turned, tuple(round(shift + (a - b) / 2) for a, b, shift in axes))

    @property
    def overlap(self) -> float:
        """The share of the smaller frame that lies within the other, 0 to 1."""
        height, width = (stop - start for start, stop in self._spans())
        return height * width / min(self.first[0] * self.first[1], self.second[0] * self.second[1])

    def shared_parts(self, first: Pixels, second: Pixels) -> tuple[Pixels, Pixels]:
        """Return views of the part that the two pictures share."""
        (top, bottom), (left, right) = self._spans()
        row, column = self.corner
        return (
            first[top:bottom, left:right],
            second[top - row : bottom - row, left - column : right - column],
        )

    def refined(self, first: Pixels, second: Pixels, *, inverted: bool) -> Alignment:
        """Return the alignment that phase correlation prefers, up to about 20 pixels away.

        Landmarks on edges slide along them, and one pixel of error hides a shared grain.
        """
        parts = self.shared_parts(first, second)
        size = min(_PROBE, *parts[0].shape)
        one, other = (_whitened_spectra(cut_tiles(part, size, _PROBES, size)) for part in parts)
        frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
        cross = (one * other.conj()).sum(axis=0) * np.exp(-((frequency / _CUTOFF) ** 2))
        scores = np.fft.irfft2(-cross if inverted else cross, (size, size))
        peak = divmod(int(scores.argmax()), size)
        moves = ((at + size // 2) % size - size // 2 for at in peak)
        return replace(self, corner=tuple(a + b for a, b in zip(self.corner, moves, strict=True)))

    def _spans(self) -> list[tuple[int, int]]:
        axes = zip(self.first, self.second, self.corner, strict=True)
        return [(max(0, at), max(0, at, min(a, at + b))) for a, b, at in axes]


def _whitened_spectra(tiles: Pixels) -> Pixels:
    """Return each tile's spectrum, flattened so that noise has a say beside the edges."""
    window = np.hanning(tiles.shape[1]).astype(np.float32)
    with np.errstate(all="ignore"):
        tiles = tiles - tiles.mean(axis=(1, 2), keepdims=True)
        tiles /= np.abs(tiles).max(where=np.isfinite(tiles), initial=0)
        tiles[~np.isfinite(tiles)] = 0
    spectra = np.fft.rfft2(tiles.astype(np.float32, copy=False) * np.outer(window, window))
    return np.asarray(spectra / (np.abs(spectra) + 1e-12) ** _WHITENING)
