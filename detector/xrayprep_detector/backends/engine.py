"""The small interface between a network and everything around it, which needs only NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xrayprep.geometry import Boxes

Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]
Heatmap: TypeAlias = Literal["plain", "sharp"]
"""Grad-CAM as published, or with each cell weighed by its own gradient."""


class Found(NamedTuple):
    """One image's detections as parallel arrays, best first.

    Attributes:
        boxes: Left, top, right and bottom, (N, 4).
        scores: From 0 to 1.
        labels: Class indices.
    """

    boxes: Boxes
    scores: NDArray[np.float64]
    labels: NDArray[np.int64]

    def where(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> Found:
        """Return those that `kept` marks or lists."""
        return Found(self.boxes[kept], self.scores[kept], self.labels[kept])


class Engine(Protocol):
    """Something that runs a trained network."""

    @property
    def description(self) -> str:
        """Where and how it runs, for reports."""

    def run(self, images: NDArray[np.float32]) -> list[Found]:
        """Return detections for (B, 1, H, W) images, with boxes as fractions of W and H."""

    def heat(
        self, image: NDArray[np.float32], choose: Callable[[Found], NDArray[np.intp]], kind: Heatmap
    ) -> NDArray[np.float32]:
        """Return the evidence (H, W) in an image (1, H, W) for the detections that are chosen."""

    def cost(self, width: int, height: int) -> tuple[int, int]:
        """Return the parameters, and the floating-point operations for one image."""
