"""The command itself, in a process that cannot import torch, with a small ONNX model."""

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from detector.spots import SIZE, spot_pixels, spotter
from station import MAIN, Frames, killed_midway
from xrayprep.store import BLANK_SEAL, write_sealed
from xrayprep_detector.backends.onnx_engine import METADATA_KEY, Metadata
from xrayprep_detector.checkpoints.files import ONNX_MARK
from xrayprep_detector.inspection.record import read_parts

CELL = 16
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
cells (float[N, 1, 64, 96] images)
=> (float[1, 24] scores, int64[1, 24] labels, float[1, 24, 4] boxes) {
    means = AveragePool<kernel_shape=[16, 16], strides=[16, 16]>(images)
    row = Flatten(means)
    one = Constant<value_float=1.0>()
    scores = Sub(one, row)
    labels = Identity(zeros)
    boxes = Identity(grid)
}
"""


def write_model(path):
    """It scores each cell of a grid by its darkness."""
    model = onnx.parser.parse_model(GRAPH)
    corners = [(x, y, x + CELL, y + CELL) for y in range(0, 64, CELL) for x in range(0, 96, CELL)]
    constants = {
        "zeros": np.zeros((1, 24), np.int64),
        "grid": np.float32([corners]) / np.float32(SIZE * 2),
    }
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    model.doc_string = f"{ONNX_MARK}; {BLANK_SEAL}"
    metadata = msgspec.json.encode(Metadata(1, spotter().card, 0, 0)).decode()
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    write_sealed(path, model.SerializeToString())
    return path


def test_a_killed_station_has_recorded_every_answer_that_it_gave(tmp_path):
    frames = Frames([spot_pixels(), spot_pixels(("pore", (16, 16, CELL, CELL), 0.2))])
    without_torch = f"import sys; sys.modules['torch'] = None; {MAIN}"
    model, out = write_model(tmp_path / "cells.onnx"), tmp_path / "out"
    killed, restarted, kept = killed_midway(model, out, frames, 80, 8, main=without_torch)
    assert kept and 40 <= killed["answered"] < 80 and killed["recorded, not answered"] <= 8
    assert all(
        each["recorded twice"] == each["not as recorded"] == 0 for each in (killed, restarted)
    )
    verdicts = {each.name: each.verdict for each in read_parts(out)}
    assert verdicts == {f"{n}.tif": "reject" if n % 2 else "pass" for n in range(80)}
