"""The network's first step: an image's detail in units of its own noise.

A defect is a few grey levels deep, on a part that spans all of them. A backbone made for
photographs takes long to learn to see that, and learns it for one exposure. Measured against the
noise around it, the same defect looks alike in thick and thin metal, and on another detector.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.precision import full_precision

_LEAST_NOISE = 1e-3
"""Of the grey range. Saturated areas have none."""
_GREY = 0.7
"""The share of the picture's own shading that is kept."""
_DETAIL = 0.08
"""The grey level that detail of about the noise's strength gets."""
_EDGES = 0.05
"""The share of coarse detail that counts as noise, so that a strong edge lowers the gain."""


class LocalContrast(nn.Module):
    """Adds two bands of detail to a flattened picture. It has no weights."""

    checker: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Blind to slopes and to upright edges. Its cells are two pixels wide, as grain is.
        signs = torch.tensor([1.0, 1.0, -1.0, -1.0])
        self.register_buffer("checker", torch.outer(signs, signs)[None, None] / 4, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, 1, H, W), about from 0 to 1, for images (B, 1 or 3, H, W)."""
        with full_precision(images):
            grey = images if images.shape[1] == 1 else images.mean(1, keepdim=True)
            near = _quartered(grey)
            far = _enlarged(_quartered(near))
            grain = functional.conv2d(grey, self.checker, stride=4).abs()
            coarse = near - far
            noise = _enlarged(_quartered(grain + _EDGES * coarse.abs()))
            gain = (noise + _LEAST_NOISE).reciprocal()
            rest = 0.5 + _GREY * (near - 0.5) + _DETAIL * _compressed(coarse * gain)
            near, gain, rest = map(_enlarged, (near, gain, rest))
            return rest + _DETAIL * _compressed((grey - near) * gain)


def _compressed(x: Tensor) -> Tensor:
    """Leave faint detail as it is, and keep about the square root of strong edges."""
    return x / (1 + x.abs()).sqrt()


def _blurred(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def _quartered(x: Tensor) -> Tensor:
    return _blurred(functional.avg_pool2d(x, 4))


def _enlarged(x: Tensor) -> Tensor:
    out: Tensor = functional.interpolate(x, scale_factor=4.0, mode="bilinear")
    return out
