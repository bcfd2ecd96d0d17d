"""Running a network with torch: the device, the precision, and the engine behind `Detector`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.errors import InputError, UsageError
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Heatmap, Precision, by_image
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.models import Network, Predictions, build_model, count_flops
from xrayprep_detector.models.config import with_max_detections
from xrayprep_detector.models.gradcam import grad_cam

log = logging.getLogger("xrayprep")  # The CLI hides Python's own warnings.

_AMPERE = 8


@dataclass(frozen=True)
class Runtime:
    """Where a network runs, and in which type: `float32` or `bfloat16`."""

    device: torch.device
    precision: Precision

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Return the context for a forward pass."""
        lowered = self.precision == "bfloat16"
        with _without_tf32(self.device), torch.autocast(self.device.type, torch.bfloat16, lowered):
            yield

    def place(self, network: Network) -> Network:
        """Move a network to the device, and give it the fastest layout and kernels there."""
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        try:
            from xrayprep_detector.backends.acceleration.install import install

            install(network, self.device)
        except Exception as error:  # A new torch or Numba can fail in any way.
            cause = str(error).strip().partition("\n")[0]
            log.warning("warning: running the plain network, which is slower: %s", cause)
        return network


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """Keep cuDNN from rounding float32 to 11 bits, which would erase a faint defect in 16."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    # Since torch 2.9, the older switch cannot be read once a program has set the newer one.
    newer = hasattr(cudnn, "conv")
    owner, name = (cudnn.conv, "fp32_precision") if newer else (cudnn, "allow_tf32")
    before = getattr(owner, name)
    setattr(owner, name, "ieee" if newer else False)
    try:
        yield
    finally:
        setattr(owner, name, before)


def choose_runtime(device: str = "auto", precision: Precision = "auto") -> Runtime:
    """Resolve `auto`: CUDA if there is one, and bfloat16 where the hardware computes in it.

    float16 is not offered, since its range is too small for box decoding.

    Raises:
        UsageError: The device or the precision is not available.
    """
    if precision not in ("auto", "float32", "bfloat16"):
        raise UsageError(f"--precision must be auto, float32 or bfloat16, not {precision!r}")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
        torch.zeros(1, device=chosen).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"--device {device} is not available: {cause}") from None
    if precision == "auto":
        precision = "bfloat16" if _has_bfloat16(chosen) else "float32"
    return Runtime(chosen, precision)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        # `is_bf16_supported` would ask the current GPU, which need not be this one.
        return torch.cuda.get_device_capability(device)[0] >= _AMPERE
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # A later torch may lack it.
    return bool(device.type == "cpu" and supported and supported())


@dataclass(frozen=True)
class TorchEngine:
    """An `Engine` around a network that is in evaluation mode and on the runtime's device."""

    network: Network
    runtime: Runtime

    @property
    def description(self) -> str:
        """The device and the precision."""
        return f"{self.runtime.device}, {self.runtime.precision}"

    def run(self, images: NDArray[np.float32]) -> list[Detections]:
        """Return each image's detections, with boxes as fractions of its sides."""
        with torch.inference_mode(), self.runtime.autocast():
            return _detections(
                self.network.predict(torch.from_numpy(images).to(self.runtime.device))
            )

    def heat(
        self,
        image: NDArray[np.float32],
        choose: Callable[[Detections], NDArray[np.intp]],
        kind: Heatmap,
    ) -> NDArray[np.float32]:
        """Return the evidence for the detections that are chosen, always computed in float32."""

        def chosen(predictions: Predictions) -> list[int]:
            return list(map(int, choose(_detections(predictions)[0])))

        pixels = torch.from_numpy(image).to(self.runtime.device)
        with _without_tf32(self.runtime.device):
            return grad_cam(self.network, pixels, chosen, sharp=kind == "sharp").cpu().numpy()

    def cost(self, width: int, height: int) -> tuple[int, int]:
        """Return the parameters, and the floating-point operations for one image."""
        parameters = sum(each.numel() for each in self.network.parameters())
        return parameters, count_flops(self.network, height, width)


def _detections(predictions: tuple[torch.Tensor, ...]) -> list[Detections]:
    return by_image(*(each.cpu().numpy() for each in predictions))


def load_network(path: StrPath, max_detections: int | None) -> tuple[ModelCard, Network]:
    """Return a checkpoint's settings and its network, on the CPU and in evaluation mode."""
    card, weights = read_checkpoint(path)
    # An activation or a choice of maxima can turn NaN into a number, and so pass every part.
    if not all(each.sum().isfinite() for each in weights.values()):
        raise InputError(f"{path}: the checkpoint's weights are not finite, and so unusable")
    # Fewer queries would be another network, not fewer of the same detections.
    if max_detections is not None and max_detections > card.config.max_detections:
        card = replace(card, config=with_max_detections(card.config, max_detections))
    try:
        with torch.random.fork_rng(devices=[]):
            network = build_model(card.config, len(card.classes))
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path}: the checkpoint's weights do not fit its settings") from error
    except UsageError as error:
        raise InputError(f"{path}: cannot build the checkpoint's network: {error}") from error
    return card, network.eval()


def load_engine(
    path: StrPath, device: str, precision: Precision, max_detections: int | None
) -> tuple[ModelCard, TorchEngine]:
    """Return a checkpoint's settings and its network, in the fastest form that the device has."""
    runtime = choose_runtime(device, precision)
    card, network = load_network(path, max_detections)
    return card, TorchEngine(runtime.place(network.fold()), runtime)
