"""Running an exported model with ONNX Runtime, without torch."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.errors import InputError, UsageError
from xrayprep.parallel import usable_cores
from xrayprep.store import is_intact
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Heatmap, Precision, by_image
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.files import is_exported, read_model
from xrayprep_detector.extras import environment_kept
from xrayprep_detector.models.config import DeimConfig, with_max_detections

log = logging.getLogger("xrayprep")

FORMAT_VERSION = 1
METADATA_KEY = "xrayprep"
INPUT = "images"
OUTPUTS = ("scores", "labels", "boxes", "masks")
"""The last is there only if the network has a mask head."""

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Metadata(_Versioned, frozen=True):
    """What an exported model holds beside its graph, as JSON under `METADATA_KEY`.

    Attributes:
        card: The checkpoint's settings.
        parameters: Of the folded network.
        flops: For one input.
    """

    card: ModelCard
    parameters: int
    flops: int


@dataclass(frozen=True)
class OnnxEngine:
    """An `Engine` around an ONNX Runtime session."""

    session: Any
    metadata: Metadata

    @property
    def description(self) -> str:
        """The device and the precision."""
        device = "cuda" if _CUDA in self.session.get_providers() else "cpu"
        return f"onnxruntime, {device}, float32"

    def run(self, images: NDArray[np.float32]) -> list[Detections]:
        """Return each image's detections, with boxes as fractions of its sides."""
        return by_image(*self.session.run(None, {INPUT: images}))

    def heat(
        self,
        image: NDArray[np.float32],
        choose: Callable[[Detections], NDArray[np.intp]],
        kind: Heatmap,
    ) -> NDArray[np.float32]:
        """Raise `UsageError`, since the graph has no gradients."""
        raise UsageError("a heat map needs gradients: use the checkpoint, not its ONNX export")

    def cost(self, width: int, height: int) -> tuple[int, int]:
        """Return the parameters, and the floating-point operations for one input."""
        return self.metadata.parameters, self.metadata.flops


def import_onnxruntime() -> Any:
    """Return the library. Left alone, it would report its use over the network."""
    with environment_kept():
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read once, on import.
        import onnxruntime
    return onnxruntime


def _gpu_number(device: str) -> int | None:
    """Return the GPU to try, or None for the CPU."""
    kind, colon, number = device.partition(":")
    if device == "cpu" or (device == "auto" and not import_onnxruntime().cuda_version):
        return None
    if device != "auto" and (kind != "cuda" or (colon and not number.isdecimal())):
        raise UsageError(f"--device {device} is not available: an ONNX model runs on cpu or cuda")
    return int(number or 0)


def _gpu_session(data: bytes, number: int) -> Any:
    onnxruntime = import_onnxruntime()
    # Only so does it find the CUDA libraries that pip installed, and where its CUDA provider is
    # a plug-in, only then is that listed. It reports on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()
    if _CUDA in onnxruntime.get_available_providers():
        session = _session(data, [(_CUDA, {"device_id": number, "use_tf32": 0}), _CPU])
        if _CUDA in session.get_providers():  # Without its libraries, it takes the CPU unasked.
            return session
    raise ValueError("it needs onnxruntime-gpu, with its CUDA and cuDNN libraries, and a GPU")


def _session_on(device: str, data: bytes) -> Any:
    if (number := _gpu_number(device)) is None:
        return _session(data, [_CPU])
    try:
        return _gpu_session(data, number)
    except ValueError as error:
        session = _session(data, [_CPU])  # If this fails too, the file is at fault.
        if device != "auto":
            raise UsageError(f"--device {device} is not available: {error}") from None
        log.warning("warning: running on the CPU, since CUDA is not available: %s", error)
        return session


def _session(data: bytes, providers: list[Any]) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The variable that limits torch's threads. Left alone, it takes all of the machine's cores,
    # whichever this process may use.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = (int(limit) if limit.isdecimal() else 0) or usable_cores()
    # Between runs, the cores belong to the threads that read images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        # Its fallback would print to standard output, where the results go.
        return onnxruntime.InferenceSession(data, options, providers, enable_fallback=False)
    except Exception as error:  # Its errors have no other base.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"onnxruntime {onnxruntime.__version__} refuses it: {cause}") from None


def _metadata(session: Any) -> Metadata:
    text = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) > FORMAT_VERSION:
            raise ValueError(f"its format version {version} needs a newer xrayprep")
        return msgspec.json.decode(text, type=Metadata)
    except msgspec.DecodeError as error:
        raise ValueError(f"its settings are not ones that this release knows: {error}") from None


def open_engine(data: bytes, device: str, name: StrPath) -> OnnxEngine:
    """Return the engine for an exported model's bytes.

    Raises:
        InputError: They hold no model that this release and this ONNX Runtime can run.
        UsageError: The device is not available.
    """
    try:
        session = _session_on(device, data)
        return OnnxEngine(session, _metadata(session))
    except UsageError:
        raise
    except ValueError as error:
        raise _unusable(name, str(error)) from None


def _unusable(name: StrPath, cause: str) -> InputError:
    return InputError(f"{os.fspath(name)}: cannot load the ONNX model: {cause}")


def load_engine(
    path: StrPath, device: str, precision: Precision, max_detections: int | None
) -> tuple[ModelCard, OnnxEngine]:
    """Return an exported model's settings and its engine."""
    if precision not in ("auto", "float32"):
        raise UsageError(f"an ONNX model runs in float32, so --precision cannot be {precision!r}")
    data = read_model(path, is_exported)
    if not is_exported(data):
        raise _unusable(path, "`xrayprep export` did not write it" if data else "the file is empty")
    if not is_intact(data):
        raise _unusable(path, "it is damaged, cut short or edited: its checksum does not match")
    engine = open_engine(data, device, path)
    card = engine.metadata.card
    if max_detections is None or max_detections <= card.config.max_detections:
        return card, engine
    if not isinstance(card.config, DeimConfig):  # Its limit is applied outside the graph.
        return replace(card, config=with_max_detections(card.config, max_detections)), engine
    if not card.preprocessing.tiling:
        raise UsageError(
            f"{os.fspath(path)} gives at most {card.config.max_detections} detections; "
            f"export it again with --max-detections {max_detections}"
        )
    return card, engine
