"""Where a network of any family finds its evidence: Grad-CAM (Selvaraju et al., ICCV 2017)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.network import Network, Predictions


def grad_cam(
    network: Network,
    image: Tensor,
    choose: Callable[[Predictions], Sequence[int]],
    *,
    sharp: bool = False,
) -> Tensor:
    """Return how much each pixel speaks for the chosen detections: (H, W), 0 or more.

    All of the encoder's maps are read, since a detection may draw on only one of them.

    Args:
        network: In evaluation mode; it may be folded. Nothing else may run it meanwhile.
        image: (1 or 3, H, W), as the network takes it.
        choose: Given the network's predictions, returns the indices of those to explain. If
            there are none, the best one is explained.
        sharp: Weigh each cell by its own gradient instead of its channel's mean gradient, as in
            HiResCAM (Draelos and Carin, 2020). Look-alikes of a detection then stay cold.
    """
    maps: list[Tensor] = []

    def capture(_: nn.Module, __: object, outputs: list[Tensor]) -> list[Tensor]:
        maps.extend(each.detach().requires_grad_() for each in outputs)
        return maps

    with torch.enable_grad(), network.encoder.register_forward_hook(capture):
        predictions = network.predict(image[None])
        chosen = list(choose(Predictions(*(each.detach() for each in predictions[:3])))) or [0]
        # Logits, since the gradient of a confident score is nearly 0.
        evidence = predictions.scores[0, chosen].logit(1e-7).sum()
        gradients = torch.autograd.grad(evidence, maps, materialize_grads=True)

    heat = image.new_zeros(image.shape[1:])
    # Plain enlarging would draw an outer cell's peak out to the image's edge. This lets it fall.
    identity = torch.eye(2, 3, device=image.device)[None]
    pixels = functional.affine_grid(identity, [1, 1, *heat.shape], align_corners=False)
    for x, gradient in zip(maps, gradients, strict=True):
        weights = gradient if sharp else gradient.mean((2, 3), keepdim=True)
        level = (weights * x.detach()).sum(1, keepdim=True).relu()
        heat += functional.grid_sample(level, pixels, align_corners=False)[0, 0]
    return heat
