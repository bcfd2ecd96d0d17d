"""Muon (Jordan et al. 2024): momentum whose matrices are made orthogonal before each update.

torch's and timm's always compute in bfloat16, which makes a step five times as long on a CPU
that has no such instructions. `benchmarks/acceleration.py` measures it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_ITERATIONS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAM_SIZE = 0.2
"""The typical size of AdamW's update, which ours is scaled to so that both take one rate."""
_MIN_SIDE = 16


def suits_muon(parameter: Tensor) -> bool:
    """Tell matrices that mix many channels from depthwise filters and the outermost layers."""
    return parameter.ndim >= 2 and min(parameter.shape[:2]) >= _MIN_SIDE


class Muon(torch.optim.Optimizer):
    """The optimiser, with Nesterov momentum and decoupled weight decay.

    Args:
        parameters: Matrices and convolution kernels.
        lr: The learning rate, on AdamW's scale.
        momentum: The share of the momentum that a step keeps.
        weight_decay: The decay per unit of learning rate.
        dtype: The type in which matrices are made orthogonal.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters from their gradients."""
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - group["momentum"])
                ahead = _matrix(parameter.grad.lerp(state["momentum"], group["momentum"]))
                alike[ahead.shape].append((parameter, ahead.to(self._dtype)))
            torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
            for shape, pairs in alike.items():
                updates = orthogonalise(torch.stack([ahead for _, ahead in pairs]))
                size = group["lr"] * _ADAM_SIZE * math.sqrt(max(shape))
                for (parameter, _), update in zip(pairs, updates, strict=True):
                    target = parameter.movedim(1, -1)
                    target.sub_(update.reshape(target.shape), alpha=size)


def _matrix(tensor: Tensor) -> Tensor:
    """Return one row per output; for a channels-last kernel, that copies nothing."""
    return tensor.movedim(1, -1).flatten(1)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of (B, M, N) matrices near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT.contiguous()).mT
    a, b, c = _COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x  # type: ignore[no-any-return]
