# mypy: allow-untyped-defs, allow-untyped-calls
"""SAVSS's scan mixer in bfloat16, with all between its convolutions in one kernel.

The scan is bound by how fast its decays come from the cache. Here they are kept as the share
that a state forgets, which bfloat16 holds well however slow the decay is, two in the room of one.
The states, named a to h, stay in float32. A task is a vector of channels in one image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.fast.bottleneck import fast_bottleneck
from xrayprep_detector.models.fast.packed import SILU, PackedConv
from xrayprep_detector.models.kernels.launch import kernel, launch, pixels
from xrayprep_detector.models.kernels.simd import (
    LANES,
    accumulate,
    exp,
    load,
    maximum,
    pack,
    rough_exp,
    scratch,
    store,
    unpack,
    zeros,
)
from xrayprep_detector.models.layers.conv import to_map, to_tokens
from xrayprep_detector.models.layers.precision import autocast_type
from xrayprep_detector.models.layers.savss import ScanMixer
from xrayprep_detector.models.scan.operation import STATES
from xrayprep_detector.models.scan.orders import scan_orders

_GROUP = 8  # States at a time.


@kernel
def _softplus(x):
    """Return log(1 + e^x), by the series log(1 + u) = 2 artanh(u / (2 + u))."""
    positive = maximum(x, zeros())
    u = exp(x - 2 * positive)
    ratio = u / (u + 2)
    series = zeros()
    for power in range(7, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return positive + series * ratio


@kernel
def _walk(order, forgotten, drive, writes, reads, summed):
    a = b = c = d = e = f = g = h = zeros()
    for time in range(len(order)):
        at, row = order[time], np.uint64(order[time])
        driven = load(drive, at)
        of_a, of_b = unpack(load(forgotten, 4 * at))
        a, b = a + driven * writes[row, 0] - of_a * a, b + driven * writes[row, 1] - of_b * b
        of_c, of_d = unpack(load(forgotten, 4 * at + 1))
        c, d = c + driven * writes[row, 2] - of_c * c, d + driven * writes[row, 3] - of_d * d
        of_e, of_f = unpack(load(forgotten, 4 * at + 2))
        e, f = e + driven * writes[row, 4] - of_e * e, f + driven * writes[row, 5] - of_f * f
        of_g, of_h = unpack(load(forgotten, 4 * at + 3))
        g, h = g + driven * writes[row, 6] - of_g * g, h + driven * writes[row, 7] - of_h * h
        low = a * reads[row, 0] + b * reads[row, 1] + c * reads[row, 2] + d * reads[row, 3]
        high = e * reads[row, 4] + f * reads[row, 5] + g * reads[row, 6] + h * reads[row, 7]
        accumulate(summed, at, low + high)


@kernel
def _mix(first, last, signal, gate, low_rank, to_step, skip, rate, write, read, orders):
    """Leave in `gate` its product with the scan's output."""
    _, length, rank = low_rank.shape
    vectors = len(rate)
    steps, drive, summed = scratch(length), scratch(length), scratch(length)
    forgotten = scratch(4 * length)
    for task in range(first, last):
        image, vector = divmod(task, vectors)
        start, weights = image * length * vectors + vector, to_step[vector]
        for pixel in range(length):
            step = load(weights, rank)
            for at in range(rank):
                step = step + load(weights, at) * low_rank[image, pixel, at]
            store(steps, pixel, step)
        for pixel in range(length):
            store(drive, pixel, load(signal, start + pixel * vectors))
        for pixel in range(length):
            step, value = _softplus(load(steps, pixel)), load(drive, pixel)
            store(steps, pixel, step)
            store(drive, pixel, step * value)
            store(summed, pixel, load(skip, vector) * value)
        for group in range(STATES // _GROUP):
            rates = rate[vector, group * _GROUP :]
            for pixel in range(length):
                for pair in range(4):
                    even = 1 - rough_exp(load(steps, pixel) * load(rates, 2 * pair))
                    odd = 1 - rough_exp(load(steps, pixel) * load(rates, 2 * pair + 1))
                    store(forgotten, 4 * pixel + pair, pack(even, odd))
            for path in range(len(orders)):
                writes, reads = write[image, group, path], read[image, group]
                _walk(orders[path], forgotten, drive, writes, reads, summed)
        for pixel in range(length):
            here = start + pixel * vectors
            store(gate, here, load(summed, pixel) * load(gate, here))


def _by_vector(table: Tensor) -> Tensor:
    """Return (channels, N) as N vectors for each vector of channels."""
    return table.view(-1, LANES, table.shape[1]).mT.contiguous()


def _by_group(x: Tensor) -> Tensor:
    """Return (B, ..., 16) as (B, 2, ..., 8)."""
    return torch.unflatten(x, -1, (-1, _GROUP)).movedim(-2, 1).contiguous()


class FastScanMixer(nn.Module):
    """`ScanMixer`, which itself still serves in float32."""

    def __init__(self, plain: ScanMixer) -> None:
        super().__init__()
        self.exact = plain.forward
        self.signal = fast_bottleneck(plain.local, plain.signal, SILU)
        self.gate = PackedConv(plain.gate.weight, plain.gate.bias, SILU)
        self.select = PackedConv(plain.select.weight, None)
        self.out = PackedConv(plain.out.weight, plain.out.bias)
        self.rank, self.rate = plain.rank, _by_vector(-plain.log_rate.exp())
        self.skip, self.direction = plain.skip.detach(), plain.direction.detach()
        self.to_step = _by_vector(torch.cat([plain.step.weight, plain.step.bias[:, None]], 1))

    def forward(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Return mixed tokens for a map's row-major tokens, (B, H·W, C)."""
        if autocast_type(tokens) != torch.bfloat16:
            return self.exact(tokens, height, width)
        x = to_map(tokens, height, width)
        signal, gate = self.signal(x), pixels(self.gate(x))
        selected = to_tokens(self.select(signal)).float()
        low_rank, write, read = torch.split(selected, [self.rank, STATES, STATES], -1)
        orders, codes = scan_orders(height, width)
        write = write[:, None] + nn.functional.embedding(torch.as_tensor(codes), self.direction)
        launch(
            _mix, len(x) * len(self.rate), pixels(signal), gate, low_rank.contiguous(),
            self.to_step, len(orders) * self.skip, self.rate, _by_group(write), _by_group(read),
            orders,
        )  # fmt: skip
        return to_tokens(self.out(gate.permute(0, 3, 1, 2)))
