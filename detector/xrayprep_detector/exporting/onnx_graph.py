"""From a network to the bytes of an ONNX model."""

from __future__ import annotations

import logging
import multiprocessing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import onnx
import torch
from onnxscript import ir, opset18
from torch import Tensor, nn

from xrayprep import __version__
from xrayprep.errors import XrayprepError
from xrayprep.store import BLANK_SEAL
from xrayprep_detector.backends.onnx_engine import INPUT, METADATA_KEY, OUTPUTS, Metadata
from xrayprep_detector.checkpoints.files import ONNX_MARK
from xrayprep_detector.extras import environment_kept
from xrayprep_detector.models import STRIDE, FcnConfig, Network

OPSET = 18

op: Any = opset18  # Its types are those of scripts; under the exporter it takes values and lists.

# One step of all paths: the state is (B, K, 16, E), and the rest broadcast against it.
_SCAN_STEP = """
scan_step (float h, float rate, float step, float drive, float write, float read)
    => (float next_h, float next_rate, float out) {
    exponent = Mul(step, rate)
    decay = Exp(exponent)
    kept = Mul(decay, h)
    added = Mul(write, drive)
    next_h = Add(kept, added)
    out = MatMul(read, next_h)
    next_rate = Identity(rate)
}
"""


def _scan_step() -> Any:
    graph = onnx.compose.add_prefix_graph(onnx.parser.parse_graph(_SCAN_STEP), "scan_")
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")  # As written, they would be scalars.
    return ir.from_proto(graph)


def _selective_scan(signal: Any, step: Any, rate: Any, write: Any, read: Any, orders: Any) -> Any:
    """Return `xrayprep::selective_scan` as one Scan over time, for all paths at once.

    It is the recurrence itself. A closed form would divide by decays that can be 0.
    """
    paths, length = orders.shape
    visits = op.Transpose(orders)  # (L, K)
    own = op.Constant(value_ints=list(range(paths)))

    def in_time(x: Any, pixels: Any, new_axis: int) -> Any:
        """Return (B, pixels, N) as (L, B, K, N), with another axis of length 1."""
        return op.Unsqueeze(
            op.Transpose(op.Gather(x, pixels, axis=1), perm=[1, 0, 2, 3]), [new_axis]
        )

    writes = op.Reshape(write, [0, paths * length, -1])
    steps = in_time(step, visits, 3)
    inputs = (
        steps,
        in_time(op.Mul(step, signal), visits, 3),
        in_time(writes, op.Add(visits, op.Mul(own, length)), 4),
        in_time(read, visits, 3),
    )
    rate = op.Transpose(rate)
    shape = op.Concat(op.Shape(write, end=2), op.Shape(rate), axis=0)
    state = op.ConstantOfShape(shape)
    scan = op.Scan(state, rate, *inputs, body=_scan_step(), num_scan_inputs=4).producer()
    scan.resize_outputs(3)  # The exporter cannot tell their number.
    out = scan.outputs[2]
    # Back from each path's time to the pixels.
    _, times = op.TopK(orders, [length], largest=0)
    places = op.Add(op.Mul(times, paths), op.Unsqueeze(own, [1]))
    out = op.Reshape(op.Transpose(out, perm=[1, 0, 2, 3, 4]), [0, length * paths, -1])
    return op.ReduceSum(op.Gather(out, places, axis=1), [1], keepdims=0)


class _Predict(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network.predict(images))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the exporter's notes, none of which a user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def _no_traces_of_tqdm() -> Iterator[None]:
    """The exporter's hidden progress bar would leave a thread, and fix how processes start."""
    bar: Any = torch.hub.tqdm  # type: ignore[attr-defined]
    interval = getattr(bar, "monitor_interval", 0)  # Without tqdm, torch has a stand-in.
    start_method = multiprocessing.get_start_method(allow_none=True)
    bar.monitor_interval = 0
    try:
        yield
    finally:
        bar.monitor_interval = interval
        multiprocessing.set_start_method(start_method, force=True)


def to_onnx(folded: Network, metadata: Metadata) -> bytes:
    """Return a model for any number of grey inputs of the canvas's size, with a blank seal.

    A fully convolutional one takes any size.

    Raises:
        XrayprepError: The network has a layer that torch cannot express in ONNX.
    """
    width, height = metadata.card.preprocessing.canvas
    free: dict[int, Any] = {0: "batch"}
    has_mask = isinstance(folded.config, FcnConfig)
    if has_mask:
        # Large and oblong, so that the exporter takes no side for a constant or for the other.
        width, height = 47 * STRIDE, 46 * STRIDE
        rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns")
        free |= {2: STRIDE * rows, 3: STRIDE * columns}
    try:
        with _quiet(), environment_kept(), _no_traces_of_tqdm(), torch.no_grad():
            program = torch.onnx.export(
                _Predict(folded).eval(),
                (torch.empty(2, 1, height, width),),
                input_names=[INPUT],
                output_names=OUTPUTS if has_mask else OUTPUTS[:-1],
                opset_version=OPSET,
                dynamo=True,
                dynamic_shapes=(free,),
                custom_translation_table={
                    torch.ops.xrayprep.selective_scan.default: _selective_scan
                },
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise XrayprepError(f"torch cannot express this network in ONNX: {cause}") from error
    assert program is not None
    model = program.model
    # The exporter's notes hold stack traces, with this machine's paths.
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    model.graph.metadata_props.clear()
    model.producer_name, model.producer_version = "xrayprep", __version__
    model.doc_string = f"{ONNX_MARK}; {BLANK_SEAL}"
    model.metadata_props[METADATA_KEY] = msgspec.json.encode(metadata).decode()
    data: bytes = ir.to_proto(model).SerializeToString()
    return data
