"""Where one picture lies on another, to the whole pixel."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xrayprep.copies.grain import cut_tiles
from xrayprep.copies.search import Candidate
from xrayprep.copies.symmetry import Pixels

_REACH = 2
_PROBE = 22
_PROBES = 64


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
        """Return the alignment, within two pixels, at which most fine slopes have the same sign.

        A few landmarks of a halved picture may be a pixel out, which would hide a shared grain.
        """
        parts = self.shared_parts(first, second)
        if min(parts[0].shape) < _PROBE:
            return self
        one, other = (_slope_signs(cut_tiles(part, _PROBE, _PROBES, _PROBE)) for part in parts)
        middle = other[:, _REACH:-_REACH, _REACH:-_REACH]
        moved = sliding_window_view(one, middle.shape[1:], axis=(1, 2))
        scores = np.einsum("tyxij,tij->yx", moved, -middle if inverted else middle)
        if scores.max() <= scores[_REACH, _REACH]:
            return self
        row, column = divmod(int(scores.argmax()), len(scores))
        return replace(
            self, corner=(self.corner[0] + row - _REACH, self.corner[1] + column - _REACH)
        )

    def _spans(self) -> list[tuple[int, int]]:
        axes = zip(self.first, self.second, self.corner, strict=True)
        return [(max(0, at), max(0, at, min(a, at + b))) for a, b, at in axes]


def _slope_signs(tiles: Pixels) -> Pixels:
    """Return the signs of the mixed derivative, which ramps and stripes leave at zero."""
    with np.errstate(all="ignore"):
        down = tiles[:, 2:] - tiles[:, :-2]
        mixed = down[:, :, 2:] - down[:, :, :-2]
    return np.asarray((mixed > 0).astype(np.float32) - (mixed < 0))
