"""The small interface between a network and everything around it, which needs only NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xrayprep_detector.boxes import Detections

Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]
Heatmap: TypeAlias = Literal["plain", "sharp"]
"""Grad-CAM as published, or with each cell weighed by its own gradient."""


class Engine(Protocol):
    """Something that runs a trained network."""

    @property
    def description(self) -> str:
        """Where and how it runs, for reports."""

    def run(self, images: NDArray[np.float32]) -> list[Detections]:
        """Return detections for (B, 1, H, W) images, with boxes as fractions of W and H."""

    def heat(
        self,
        image: NDArray[np.float32],
        choose: Callable[[Detections], NDArray[np.intp]],
        kind: Heatmap,
    ) -> NDArray[np.float32]:
        """Return the evidence (H, W) in an image (1, H, W) for the detections that are chosen."""

    def cost(self, width: int, height: int) -> tuple[int, int]:
        """Return the parameters, and the floating-point operations for one image."""


def by_image(
    scores: NDArray[np.float32],
    labels: NDArray[np.int64],
    boxes: NDArray[np.float32],
    masks: NDArray[np.float32] | None = None,
) -> list[Detections]:
    """Return a network's outputs for a batch as each image's detections."""
    found = map(Detections, boxes.astype(np.float64), scores.astype(np.float64), labels)
    if masks is None:
        return list(found)
    return [each._replace(mask=mask) for each, mask in zip(found, masks, strict=True)]
