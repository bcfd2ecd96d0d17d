"""Plain polygons and boxes, checked and measured many images at once, and kept as numbers.

As objects, a small polygon takes a kilobyte, and checking it takes longer than parsing it.
"""

from __future__ import annotations

import itertools
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from xrayprep import limits
from xrayprep.dataset.model import Annotation, Box, Sample, Shape
from xrayprep.dataset.regions import areas, box_ring, polygon_areas

_ROW = struct.Struct("7d2I")
"""A defect's box, width, height and area, and where its coordinates start and stop."""

_ROWS = np.dtype([("box", "d", 4), ("size", "d", 2), ("area", "d"), ("start", "I"), ("stop", "I")])
_LEAST_AREA = 1e-3
"""Whether a smaller shape has any area is for `make_shape` to say."""


class Drawn(Protocol):
    """A polygon's vertices, or two opposite corners of a rectangle, with its class."""

    label: str
    points: list[tuple[float, float]]


class PackedDefects(Sequence[Annotation]):
    """An image's defects, equal to the tuple of them. Each becomes an object when it is asked for.

    Attributes:
        labels: Each one's class.
        bounds: The box around them all.
    """

    __slots__ = ("_points", "_rows", "bounds", "labels")

    def __init__(self, labels: tuple[str, ...], bounds: Box, rows: bytes, points: bytes) -> None:
        self.labels, self.bounds, self._rows, self._points = labels, bounds, rows, points

    @property
    def areas(self) -> list[float]:
        """Each one's area, as `areas` gives it."""
        return [row[6] for row in _ROW.iter_unpack(self._rows)]

    def measured(self) -> Iterator[tuple[str, Box, float, list[float]]]:
        """Yield each one's class, `xywh`, area and outline, far quicker than its object would."""
        points = np.frombuffer(self._points).tolist()
        for label, row in zip(self.labels, _ROW.iter_unpack(self._rows), strict=True):
            left, top, right, bottom, width, height, area, start, stop = row
            ring = box_ring(left, top, right, bottom) if stop - start == 4 else points[start:stop]
            yield label, (left, top, width, height), area, ring

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Annotation]:
        points = np.frombuffer(self._points).tolist()
        for index, row in enumerate(_ROW.iter_unpack(self._rows)):
            yield _annotation(self.labels[index], row[:4], points[row[7] : row[8]], index)

    @overload
    def __getitem__(self, key: int) -> Annotation: ...

    @overload
    def __getitem__(self, key: slice) -> tuple[Annotation, ...]: ...

    def __getitem__(self, key: int | slice) -> Annotation | tuple[Annotation, ...]:
        if isinstance(key, slice):
            return tuple(self)[key]
        index = range(len(self))[key]
        row = _ROW.unpack_from(self._rows, index * _ROW.size)
        points = np.frombuffer(self._points)[row[7] : row[8]].tolist()
        return _annotation(self.labels[index], row[:4], points, index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | PackedDefects):
            return NotImplemented
        return len(self) == len(other) and self[:] == other[:]

    def __add__(self, other: Sequence[Annotation]) -> tuple[Annotation, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[Annotation, ...]) -> tuple[Annotation, ...]:
        return (*other, *self)

    def __mul__(self, times: int) -> tuple[Annotation, ...]:
        return self[:] * times

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedDefects, (self.labels, self.bounds, self._rows, self._points)


def _annotation(label: str, box: Box, points: list[float], index: int) -> Annotation:
    shape = Shape("rectangle", box) if len(points) == 4 else Shape("polygon", points)
    return Annotation(label, box, (shape,), index)


def pack(images: Sequence[Sequence[Drawn]]) -> list[PackedDefects | None]:
    """Return each image's defects, or None if one of its shapes may be unusable.

    Every image must have a shape, and every shape two points.
    """
    if not images:
        return []
    rings = [shape.points for shapes in images for shape in shapes]
    sizes = np.fromiter(map(len, rings), np.intp, len(rings))
    coordinates = itertools.chain.from_iterable(itertools.chain.from_iterable(rings))
    points = np.fromiter(coordinates, float, 2 * sizes.sum()).reshape(-1, 2)
    starts = sizes.cumsum() - sizes
    counts = np.fromiter(map(len, images), np.intp, len(images))
    firsts = counts.cumsum() - counts

    possible = np.maximum.reduceat(np.abs(points).ravel(), 2 * starts) <= limits.MAX_COORDINATE
    points[np.repeat(~possible, sizes)] = 0
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    rows = np.empty(len(rings), _ROWS)
    rows["box"] = np.hstack([low, high])
    rows["start"] = 2 * (starts - np.repeat(starts[firsts], counts))
    rows["stop"] = rows["start"] + 2 * sizes
    rows["size"] = _rounded(high - low)
    boxes = sizes == 2
    rows["area"][boxes] = rows["size"][boxes].prod(axis=1)
    rows["area"][~boxes] = polygon_areas(points[np.repeat(~boxes, sizes)], sizes[~boxes])

    usable = np.minimum.reduceat(rows["area"], firsts) > _LEAST_AREA
    bounds = np.hstack([np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)])
    return [
        PackedDefects(tuple([sys.intern(each.label) for each in shapes]), tuple(box), own, flat)
        if good
        else None
        for shapes, good, box, own, flat in zip(
            images,
            usable.tolist(),
            bounds.tolist(),
            _pieces(rows, firsts),
            _pieces(points, starts[firsts]),
            strict=True,
        )
    ]


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `round(value, 9)` of each value. NumPy's own may differ close to a tie."""
    scaled = values * 1e9
    whole = np.rint(scaled)
    rounded: NDArray[np.float64] = whole / 1e9
    close = np.abs(scaled - whole) >= 0.5 - np.spacing(scaled)
    rounded[close] = [round(value, 9) for value in values[close].tolist()]
    return rounded


def _pieces(array: NDArray[Any], starts: NDArray[np.intp]) -> list[bytes]:
    data, edges = array.tobytes(), (starts * array.strides[0]).tolist()
    return [data[start:stop] for start, stop in itertools.pairwise([*edges, len(data)])]


def defect_areas(samples: Sequence[Sample]) -> Iterator[float]:
    """Yield the area of each sample's each defect, without unpacking any."""
    defects = [sample.defects for sample in samples]
    loose = iter(areas([a for own in defects if type(own) is not PackedDefects for a in own]))
    return itertools.chain.from_iterable(
        own.areas if type(own) is PackedDefects else itertools.islice(loose, len(own))
        for own in defects
    )
