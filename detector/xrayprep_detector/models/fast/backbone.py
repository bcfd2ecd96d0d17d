# mypy: allow-untyped-defs, allow-untyped-calls
"""HGNetV2's stem and pinwheel convolutions without padded or cropped copies. A task is a row."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xrayprep_detector.models.deim.backbone import Stem
from xrayprep_detector.models.fast.packed import NONE, Geometry, PackedConv, post_op
from xrayprep_detector.models.kernels.launch import kernel, launch, pixels
from xrayprep_detector.models.kernels.simd import (
    LANES,
    load,
    load_from,
    maximum,
    scratch,
    sigmoid,
    store,
    zeros,
)
from xrayprep_detector.models.layers.conv import ConvNorm
from xrayprep_detector.models.layers.pinwheel import ARM, PinwheelConv


@kernel
def _pool_and_join(first, last, x, learned, out):
    """Put the maximum of each 2×2 window, with zeros past the edges, beside `learned[2:, 2:]`."""
    _, height, width, channels = x.shape
    vectors = channels // LANES
    for task in range(first, last):
        image, row = divmod(task, height)
        for column in range(width):
            pixel = task * width + column
            there = (image * (height + 2) + row + 2) * (width + 2) + column + 2
            has_right, has_below = column + 1 < width, row + 1 < height
            right, below = vectors * has_right, width * vectors * has_below
            for at in range(vectors):
                here = pixel * vectors + at
                upper = maximum(load(x, here), load(x, here + right))
                peak = maximum(upper, maximum(load(x, here + below), load(x, here + below + right)))
                peak = peak if has_right and has_below else maximum(peak, zeros())
                store(out, here + pixel * vectors, peak)
                store(out, here + (pixel + 1) * vectors, load(learned, there * vectors + at))


class FastStem(nn.Module):
    """`Stem`. Its 2×2 convolutions pad all round, and the surplus is skipped afterwards."""

    def __init__(self, plain: Stem) -> None:
        super().__init__()
        self.first, self.reduce, self.out = plain.first, plain.reduce, plain.out
        self.learned = nn.Sequential(*map(_padded, (plain.narrow, plain.widen)))

    @staticmethod
    def fits(plain: Stem) -> bool:
        """Return whether the inner channels are whole vectors."""
        return plain.first.conv.out_channels % LANES == 0

    def forward(self, images: Tensor) -> Tensor:
        """Return the map at stride 4."""
        x = self.first(images)
        batch, channels, height, width = x.shape
        joined = x.new_empty(batch, height, width, 2 * channels)
        launch(_pool_and_join, batch * height, pixels(x), pixels(self.learned(x)), joined)
        out: Tensor = self.out(self.reduce(joined.permute(0, 3, 1, 2)))
        return out


def _padded(layer: ConvNorm) -> PackedConv:
    after = post_op(layer.activation) or NONE
    return PackedConv(layer.conv.weight, layer.conv.bias, after, Geometry((1, 1)))


@kernel
def _gather_arms(first, last, taps, terms, masks, bias, out):
    """Sum each arm's taps from the pixels where they lie, and apply SiLU."""
    _, height, width, _ = out.shape
    _, padded_height, padded_width, channels = taps.shape
    vectors, count, _ = terms.shape
    offsets = (terms[..., 0] * padded_width + terms[..., 1]) * channels + terms[..., 2]
    summed = scratch(width * vectors)
    for task in range(first, last):
        image, row = divmod(task, height)
        for column in range(width):
            start = ((image * padded_height + row) * padded_width + column) * channels
            for at in range(vectors):
                z = load(bias, at)
                for term in range(count):
                    value = load_from(taps, start + offsets[at, term])
                    z = z + value * load(masks, at * count + term)
                store(summed, column * vectors + at, z)
        for at in range(width * vectors):  # In a loop of its own, more of these overlap.
            store(out, task * width * vectors + at, load(summed, at) * sigmoid(load(summed, at)))


def _terms(arm_width: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return where each output vector's terms start (row, column, channel), and their lanes."""
    # Each arm's first pixel in the padded map, and whether it runs down.
    arms = [(ARM - 1, 0, 0), (ARM, ARM, 0), (0, ARM, 1), (ARM, ARM - 1, 1)]
    terms, masks = [], []
    for first in range(0, 4 * arm_width, LANES):
        owners = np.arange(first, first + LANES) // arm_width
        for arm in np.unique(owners):
            row, column, down = arms[arm]
            for tap in range(ARM):
                channel = (down * ARM + tap - arm) * arm_width + first
                terms.append((row + tap * down, column + tap * (1 - down), channel))
                masks.append(owners == arm)
    return np.array(terms).reshape(4 * arm_width // LANES, -1, 3), np.array(masks, np.float32)


class FastPinwheel(nn.Module):
    """`PinwheelConv`, with the six taps of its thin convolutions as one 1×1 convolution."""

    def __init__(self, plain: PinwheelConv) -> None:
        super().__init__()
        across, down = plain.across.conv, plain.down.conv
        assert across.bias is not None and down.bias is not None
        taps = torch.cat([conv.weight.flatten(2).permute(2, 0, 1) for conv in (across, down)])
        self.taps = PackedConv(taps.flatten(0, 1), None, NONE, Geometry((ARM, ARM)))
        self.bias = torch.cat([across.bias, across.bias, down.bias, down.bias])
        self.terms = _terms(across.out_channels)
        self.join = plain.join

    @staticmethod
    def fits(plain: PinwheelConv) -> bool:
        """Return whether every vector of channels holds the same number of arms."""
        width = plain.across.conv.out_channels
        return width in (LANES // 4, LANES // 2) or width % LANES == 0

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, outputs, H, W) for (B, inputs, H, W)."""
        batch, _, height, width = x.shape
        taps = pixels(self.taps(x))
        arms = taps.new_empty(batch, height + 1, width + 1, len(self.bias))
        launch(_gather_arms, batch * (height + 1), taps, *self.terms, self.bias, arms)
        out: Tensor = self.join(arms.permute(0, 3, 1, 2))
        return out
