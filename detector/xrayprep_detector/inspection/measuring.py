"""Sizes in millimetres, from a pixel size that the user or the file states."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from xrayprep.errors import UsageError
from xrayprep.images import Header, Spacing
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.measures import measure


@dataclass(frozen=True)
class Scale:
    """What the user knows of the size of a pixel.

    Attributes:
        pixel_size: Millimetres, or their width and height; it overrides a DICOM file's. It holds
            at the part, or with `magnification` at the detector.
        magnification: The source's distance from the detector, over that from the part.

    Raises:
        UsageError: A value is out of range.
    """

    pixel_size: float | tuple[float, float] | None = None
    magnification: float | None = None

    def __post_init__(self) -> None:
        if (sides := self._sides) is not None and not (
            len(sides) == 2 and all(0 < side < math.inf for side in sides)
        ):
            raise UsageError(
                f"--pixel-size must be one or two lengths above 0, not {self.pixel_size}"
            )
        if self.magnification is not None and not 1 <= self.magnification < math.inf:
            raise UsageError(f"--magnification must be at least 1, not {self.magnification}")

    @property
    def _sides(self) -> tuple[float, float] | None:
        size = self.pixel_size
        return size if size is None or isinstance(size, Sequence) else (size, size)

    def spacing(self, header: Header) -> Spacing | None:
        """Return an image's pixel size, or None if nobody stated it."""
        spacing = header.spacing
        if self._sides:
            width, height = self._sides
            spacing = Spacing(height, width, "detector" if self.magnification else "part")
        # Dividing a size that may already hold at the part would shrink its defects.
        if spacing and spacing.plane == "detector" and (factor := self.magnification):
            return Spacing(spacing.row / factor, spacing.column / factor, "part")
        return spacing


def measured(detection: Detection, spacing: Spacing | None) -> Detection:
    """Return a detection with its sizes in millimetres, if the pixel size is known."""
    if spacing is None:
        return detection
    _, _, width, height = detection.bbox
    size = round(width * spacing.column, 6), round(height * spacing.row, 6)
    area, length, diameter = measure(detection.region, spacing)
    return replace(
        detection,
        size_mm=size,
        area_mm2=area,
        length_mm=length,
        diameter_mm=diameter,
        runners_up=tuple(measured(each, spacing) for each in detection.runners_up),
    )
