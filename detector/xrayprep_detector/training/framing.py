"""Choosing from the training images what the network sees: whole images, or tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xrayprep.dataset import Sample, areas
from xrayprep_detector.checkpoints.input_settings import Preprocessing, Tiling
from xrayprep_detector.inference.preprocessing import boxes_of
from xrayprep_detector.inference.tiling import round_up, scaled
from xrayprep_detector.models.config import STRIDE

_USABLE_DEFECT = 4
"""Pixels across below which a network seldom finds a defect, and hardly ever its box."""
_CLEAR_DEFECT = 16
"""Pixels across at which a network sees a defect well: two cells of its finest level."""
_SMALL_DEFECT, _SMALL_BOX = 8, 12
"""The same for a network whose finest level has stride 4. Boxes alone are drawn more loosely."""
_ODD_SHARE = 0.1
_WINDOW, _MAX_WHOLE = 160, 224
_FRAME_SIDE, _FRAME_OVERLAP = 2048, 192
_MIN_SIZE = 192
_MAX_SIZE_CPU, _MAX_SIZE_GPU = 512, 640
_TILE_CPU, _TILE_GPU = 256, 640
_TOLERATED_SHRINK = 1.25
_MIN_OVERLAP = 32
_MAX_REDUCTION = 1 / 3


class Framing(msgspec.Struct, frozen=True):
    """The network's input size, and its tiles if images are not simply scaled to it."""

    canvas: tuple[int, int]
    tiling: Tiling | None = None

    def defect_sides(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        """Return each defect's width and height as the network sees it, (N, 2)."""
        scale = Preprocessing(self.canvas, tiling=self.tiling).scale
        return np.concatenate([_sides(each) * scale((each.width, each.height)) for each in samples])

    def describe(self, samples: Sequence[Sample]) -> list[str]:
        """Say what the network sees of these images, and warn of defects that it hardly can."""
        across = np.sqrt(self.defect_sides(samples).prod(1))
        what = "whole images, scaled to the input"
        if tiling := self.tiling:
            scale = "native scale" if tiling.scale == 1 else f"{tiling.scale:.0%} scale"
            what = (
                f"tiles at {scale} that overlap by {tiling.overlap} pixels, "
                f"and a view reduced to {tiling.reduction * tiling.scale:.0%}"
            )
            if tiling.max_side:
                what = f"whole frames at {scale}, learnt from windows"
        lines = [f"views: {what}; half of the defects are over {np.median(across):.0f} pixels"]
        if tiny := int((across < _USABLE_DEFECT).sum()):
            lines.append(
                f"warning: {tiny} of {len(across)} defects are under {_USABLE_DEFECT} pixels "
                "across in these views; they are trained on, but will seldom be found"
                + ("" if tiling else "; --tile keeps their size")
            )
        return lines

    def tile_counts(self, samples: Sequence[Sample]) -> list[int]:
        """Return how many inputs hold as many pixels as each image."""
        tile = math.prod(self.canvas) / self.tiling.scale**2 if self.tiling else math.inf
        return [max(1, round(each.width * each.height / tile)) for each in samples]

    def most_in_view(self, samples: Sequence[Sample]) -> int:
        """Return the most defects that one input may show."""
        if not self.tiling:
            return max(len(each.defects) for each in samples)
        # No tile holds more centres than lie within a tile's reach of one of them.
        reach = max(self.canvas) / self.tiling.scale
        centres = (boxes_of(s).reshape(-1, 2, 2).mean(1) for s in samples if s.defects)
        return max(
            int(KDTree(each).query_ball_point(each, reach, p=math.inf, return_length=True).max())
            for each in centres
        )


def choose_framing(
    samples: Sequence[Sample], image_size: int | None, tile: bool | None, *, on_cpu: bool
) -> Framing:
    """Return the cheapest framing that shows nine defects in ten well, without enlarging images.

    Args:
        samples: The training images.
        image_size: The long side of the network's input, if it is not to be chosen.
        tile: Whether to tile, if that is not to be chosen.
        on_cpu: A CPU gets smaller inputs than a GPU.
    """
    longs = [max(each.width, each.height) for each in samples]
    native = float(np.median(longs))
    shares = np.concatenate([_sides(s) / long for s, long in zip(samples, longs, strict=True)])
    needed = _CLEAR_DEFECT / np.quantile(np.sqrt(shares.prod(1)), 0.1)
    max_size = _MAX_SIZE_CPU if on_cpu else _MAX_SIZE_GPU
    if tile is None:
        tile = min(needed, native) > _TOLERATED_SHRINK * (image_size or max_size)
    if tile:
        return _tiled(samples, image_size or (_TILE_CPU if on_cpu else _TILE_GPU), native)
    wanted = round_up(int(np.clip(needed, _MIN_SIZE, max_size))) if on_cpu else max_size
    size = image_size or min(wanted, max(2, round(native / STRIDE)) * STRIDE)
    return whole_images(samples, size)


def whole_frames(samples: Sequence[Sample], window: int | None, tile: bool | None) -> Framing:
    """Return the framing of a network that learns from windows, and then takes any size.

    Args:
        samples: The training images.
        window: The side of the windows, if it is not to be chosen.
        tile: False scales each image to one window.
    """
    native = float(np.median([max(each.width, each.height) for each in samples]))
    size = window or _WINDOW
    if tile is False or (tile is None and native <= _TOLERATED_SHRINK * (window or _MAX_WHOLE)):
        most = _MAX_WHOLE if tile is None else _MAX_SIZE_CPU
        return whole_images(samples, window or min(most, max(2, round(native / STRIDE)) * STRIDE))
    sides = np.concatenate([_sides(each) for each in samples])
    # A crack has a large box, but must keep its width.
    covered = np.array(areas([each for sample in samples for each in sample.defects]))
    across = np.minimum(np.sqrt(sides.prod(1)), 2 * covered / np.hypot(*sides.T))
    least = _SMALL_BOX if has_plain_boxes(samples) else _SMALL_DEFECT
    scale = min(1, max(least / np.quantile(across, 0.1), _MAX_WHOLE / native))
    scale = math.ceil(8 * scale - 0.1) / 8 if scale > 1 / 8 else 1 / 8
    tiling = Tiling(
        scale=scale,
        overlap=_FRAME_OVERLAP,
        reduction=1,
        max_detections=max(300, 2 * max(len(each.defects) for each in samples)),
        max_side=_FRAME_SIDE,
    )
    return Framing(_holding(samples, [scale] * len(samples), size), tiling)


def has_plain_boxes(samples: Sequence[Sample]) -> bool:
    """Return whether more than the odd defect is known by its box alone."""
    boxed = [each.box_only for sample in samples for each in sample.defects if not each.crowd]
    return sum(boxed) > _ODD_SHARE * len(boxed)


def whole_images(samples: Sequence[Sample], size: int) -> Framing:
    """Return the framing that scales each image until its long side is `size`."""
    return Framing(_holding(samples, [size / max(s.width, s.height) for s in samples], size))


def _tiled(samples: Sequence[Sample], size: int, native: float) -> Framing:
    sides = np.concatenate([_sides(each) for each in samples])
    # Native, unless all but the rarest defects are still clear after halving.
    spare = np.quantile(np.sqrt(sides.prod(1)), 0.02) / _CLEAR_DEFECT
    scale = 0.5 ** math.floor(math.log2(max(1, spare)))
    lengths = sides.max(1) * scale
    overlap = min(max(_MIN_OVERLAP, math.ceil(np.quantile(lengths, 0.95))), size // 4)
    # The longest defect is to be whole in a reduced tile too, but one tile is reduced enough.
    reduction = min(_MAX_REDUCTION, max(overlap / lengths.max(), size / (native * scale)))
    most = max(300, 2 * max(len(each.defects) for each in samples))
    tiling = Tiling(scale=scale, overlap=overlap, reduction=float(reduction), max_detections=most)
    return Framing(_holding(samples, [scale] * len(samples), size), tiling)


def _holding(samples: Sequence[Sample], scales: Sequence[float], size: int) -> tuple[int, int]:
    """Return the least canvas that holds each scaled image, up to `size` a side."""
    sizes = {scaled((s.width, s.height), by) for s, by in zip(samples, scales, strict=True)}
    width, height = (min(size, round_up(max(sides))) for sides in zip(*sizes, strict=True))
    return width, height


def _sides(sample: Sample) -> NDArray[np.float64]:
    boxes = boxes_of(sample)
    return boxes[:, 2:] - boxes[:, :2]
