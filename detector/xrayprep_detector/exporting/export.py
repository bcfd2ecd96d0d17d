"""`export`: a checkpoint as one ONNX file, which is written only if it detects the same."""

from __future__ import annotations

import math
import os
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.special import expit

from xrayprep.errors import UsageError, XrayprepError
from xrayprep.geometry import scale_image
from xrayprep.store import check_sealed, write_sealed
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Engine
from xrayprep_detector.backends.onnx_engine import (
    FORMAT_VERSION,
    Metadata,
    import_onnxruntime,
    open_engine,
)
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.files import is_onnx
from xrayprep_detector.extras import require
from xrayprep_detector.models.fcn_config import FcnConfig

TOLERANCE = 2e-3
"""For a score, as a share of itself, and for a box's edge, as a share of the input's side."""

_BATCHES = (1, 2)
_ATTEMPTS = 3
_COMPARED = 300
_LEAST_SCORE = 1e-3  # Errors count against at least this: ONNX Runtime's sigmoid is coarse near 0.


class Exported(msgspec.Struct, frozen=True, kw_only=True):
    """What `export` wrote.

    Attributes:
        path: The file.
        model: The model's name.
        bytes: The file's size.
        width: Of the graph's input, in pixels.
        height: Likewise.
        any_size: The graph also takes inputs of other sizes.
        classes: The name of each class index.
        threshold: The score from which a detection counts.
        difference: The largest from the checkpoint, in the units of `TOLERANCE`.
    """

    path: Path
    model: str
    bytes: int
    width: int
    height: int
    any_size: bool
    classes: tuple[str, ...]
    threshold: float
    difference: float


def export(
    weights: StrPath,
    output: StrPath,
    *,
    threshold: float | None = None,
    max_detections: int | None = None,
    force: bool = False,
) -> Exported:
    """Write a checkpoint as an ONNX model that `Detector.load` runs without torch.

    Args:
        weights: A `.safetensors` file that `train` wrote.
        output: The `.onnx` file to write.
        threshold: The one that the file is to carry; by default the checkpoint's.
        max_detections: Make room for this many detections per input, if more than in training.
        force: Replace a file that xrayprep did not write, or that was edited.

    Raises:
        InputError: The checkpoint is missing, damaged or not one of ours.
        OutputError: The file cannot be written, or is not ours to replace.
        UsageError: A path or a setting cannot be used, or the `export` extra is missing.
        XrayprepError: The ONNX model would not detect what the checkpoint does.
    """
    path = Path(output)
    if is_onnx(weights):
        raise UsageError(f"{os.fspath(weights)} is an ONNX model already; name its checkpoint")
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"{path}: name a file that ends in .onnx")
    check_sealed(path, inputs=[Path(weights)], force=force)
    require("export", "exporting")
    import_onnxruntime()  # Or the exporter's libraries would, with its telemetry on.
    from xrayprep_detector.backends import torch_engine as runtime
    from xrayprep_detector.exporting import onnx_graph

    card, network = runtime.load_network(weights, max_detections)
    card = replace(card, threshold=card.threshold_or_own(threshold))
    canvas, on_cpu = card.preprocessing.canvas, runtime.choose_runtime("cpu", "float32")
    folded = network.fold()
    metadata = Metadata(FORMAT_VERSION, card, *runtime.TorchEngine(folded, on_cpu).cost(*canvas))
    data = onnx_graph.to_onnx(folded, metadata)
    engine = open_engine(data, "cpu", path)
    difference = compare_engines(runtime.TorchEngine(network, on_cpu), engine, canvas)
    if difference > TOLERANCE or engine.metadata != metadata:
        raise XrayprepError(
            f"{os.fspath(weights)}: its ONNX form does not detect the same (it differs by "
            f"{difference:.2g}, where {TOLERANCE} is allowed), so nothing was written"
        )
    write_sealed(path, data, inputs=[Path(weights)], force=force)
    return Exported(
        path=path,
        model=card.name,
        bytes=len(data),
        width=canvas[0],
        height=canvas[1],
        any_size=isinstance(card.config, FcnConfig),
        classes=card.classes,
        threshold=card.threshold,
        difference=difference,
    )


def compare_engines(reference: Engine, other: Engine, canvas: tuple[int, int]) -> float:
    """Return how far two engines' detections differ, at the worse of batch sizes 1 and 2.

    If two tokens tie for the last query, rounding decides between them, and all detections move.
    That is chance, whereas a fault shows on every image, so a batch size gets a few attempts.
    """
    rng = np.random.default_rng(0)
    worst = 0.0
    for batch in _BATCHES:
        least = math.inf
        for _ in range(_ATTEMPTS):
            images = np.stack([_probe(canvas, rng) for _ in range(batch)])
            pairs = zip(reference.run(images), other.run(images), strict=True)
            least = min(least, max(difference(*pair) for pair in pairs))
            if least <= TOLERANCE:
                break
        worst = max(worst, least)
    return worst


def _probe(canvas: tuple[int, int], rng: np.random.Generator) -> NDArray[np.float32]:
    """Return an input that holds an oblong image with detail at all scales.

    Its margin is faint noise, since every cell of a flat one would tie with the others.
    """
    width, height = canvas
    size = width, height * 3 // 4 if width >= height else height
    layers = [
        scale_image(rng.random((-(-size[1] // cell), -(-width // cell)), np.float32), size)
        for cell in (1, 4, 16, 64)
    ]
    pixels = 0.1 * rng.random((1, height, width), np.float32)
    pixels[0, : size[1]] = np.mean(layers, 0)
    return pixels


def difference(first: Detections, second: Detections) -> float:
    """Return how far one image's detections differ, whatever the order of those that tie."""
    numbers = (first.scores, first.boxes, second.scores, second.boxes)
    if len(first.scores) != len(second.scores) or not all(np.isfinite(x).all() for x in numbers):
        return math.inf
    by_rank = _apart(first.scores, second.scores).max()
    if first.mask is not None and second.mask is not None:
        by_rank = np.maximum(by_rank, abs(expit(first.mask) - expit(second.mask)).max())
    return float(max(by_rank, _unmatched(first, second), _unmatched(second, first)))


def _apart(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(abs(first - second) / np.maximum(first, second).clip(_LEAST_SCORE))


def _unmatched(found: Detections, others: Detections) -> float:
    """Return the longest way from one of the best detections to its counterpart of that class."""
    # One that ties with the last of the list may have given its place to another.
    (safe,) = np.nonzero(_apart(found.scores, found.scores[-1:]) > TOLERANCE)
    longest = 0.0
    for box, score, label in zip(*found.where(safe[:_COMPARED])[:3], strict=True):
        alike = others.where(others.labels == label)
        ways = np.maximum(abs(alike.boxes - box).max(1), _apart(alike.scores, score))
        longest = max(longest, ways.min(initial=1))
    return longest
