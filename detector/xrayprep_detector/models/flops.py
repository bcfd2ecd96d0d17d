"""The arithmetic cost of a network."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from xrayprep_detector.extras import environment_kept
from xrayprep_detector.models.network import Network


@environment_kept()
def count_flops(model: Network, height: int, width: int) -> int:
    """Return twice the multiply-adds of predicting on one colour image; GFLOPs are this / 1e9.

    Convolutions, linear layers and attention count. The scan's recurrence, sampling and
    element-wise work do not. The model is left as it was.
    """
    image = torch.zeros(1, 3, height, width, device=next(model.parameters()).device)
    modes = {module: module.training for module in model.modules()}
    counter = FlopCounterMode(display=False)
    try:
        # The counter cannot see into the CPU's fused attention.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            model.eval().predict(image)
    finally:
        for module, training in modes.items():
            module.training = training
    return counter.get_total_flops()
