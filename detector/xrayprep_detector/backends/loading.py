"""From a model's file to the engine that runs it."""

from __future__ import annotations

from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Engine, Precision
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.files import is_onnx
from xrayprep_detector.extras import require


def load_engine(
    path: StrPath, device: str, precision: Precision, max_detections: int | None
) -> tuple[ModelCard, Engine]:
    """Return a model's settings and its network, ready for inference."""
    if is_onnx(path):
        require("onnx", "an ONNX model")
        from xrayprep_detector.backends import onnx_engine

        return onnx_engine.load_engine(path, device, precision, max_detections)
    require("detector", "a checkpoint, unlike an ONNX model from `xrayprep export`,")
    from xrayprep_detector.backends import torch_engine as runtime

    return runtime.load_engine(path, device, precision, max_detections)
