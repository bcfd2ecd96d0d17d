"""From the backbone's maps to the decoder's: attention, projection, AIFI and a neck."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from xrayprep_detector.models.config import DeimConfig
from xrayprep_detector.models.deim.ccff import Ccff
from xrayprep_detector.models.deim.mfdpn import MfdpnStage
from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.conv import ConvNorm, to_map, to_tokens
from xrayprep_detector.models.layers.transformer import SelfAttention, position_code


class _Aifi(nn.Module):
    """RT-DETR's one transformer layer, on the pixels of the coarsest map."""

    def __init__(self, width: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads)
        self.attention_norm = nn.LayerNorm(width)
        self.feedforward = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )
        self.feedforward_norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        _, channels, height, width = features.shape
        x = to_tokens(features).float()
        position = position_code(height, width, channels, x.device)
        x = self.attention_norm(x + self.attention(x, position))
        x = self.feedforward_norm(x + self.feedforward(x))
        return to_map(x.to(features.dtype), height, width)


class Encoder(nn.Module):
    """Gives every level the same width, and lets the levels inform each other."""

    def __init__(self, config: DeimConfig, channels: Sequence[int]) -> None:
        super().__init__()
        width = config.width
        self.attend = nn.ModuleList(Casab(n) if config.casab else nn.Identity() for n in channels)
        self.project = nn.ModuleList(ConvNorm(n, width, activation="none") for n in channels)
        self.aifi = _Aifi(width, config.feedforward, config.heads)
        self.neck: nn.Module
        if config.mfdpn:
            stages = (MfdpnStage(width, config.focus_width, mixer) for mixer in config.mfdpn)
            self.neck = nn.Sequential(*stages)
        else:
            self.neck = Ccff(len(channels), width, config.gelan_width, config.gelan_repeats)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return maps (B, width, H, W) of the same sizes, fine to coarse."""
        levels = zip(self.attend, self.project, maps, strict=True)
        *finer, coarsest = (project(attend(x)) for attend, project, x in levels)
        out: list[Tensor] = self.neck([*finer, self.aifi(coarsest)])
        return out
