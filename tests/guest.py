"""Use the library as a host program would, and print which settings each step left changed."""

import gc
import importlib
import json
import logging
import multiprocessing
import os
import pkgutil
import random
import signal
import sys
import threading
from pathlib import Path

import cv2
import matplotlib
import numba
import numpy as np
import scipy.linalg  # noqa: F401
import threadpoolctl
import torch
from PIL import Image, ImageFile

RELEASED = Path(__file__).with_name("released")
NEEDS_A_GPU = ("cuda", "triton")

allocator_calls = []
sys.addaudithook(
    lambda event, arguments: (
        event == "ctypes.dlsym"
        and arguments[1] in ("mallopt", "madvise", "malloc_trim")
        and allocator_calls.append(arguments[1])
    )
)
cv2.setNumThreads(3)
torch.set_num_threads(1)
BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


def settings():
    return {f"${name}": value for name, value in os.environ.items()} | {
        "allocator": len(allocator_calls),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "opencv": (cv2.getNumThreads(), cv2.useOptimized(), cv2.utils.logging.getLogLevel()),
        "blas": [each["num_threads"] for each in BLAS.info()],
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "numpy": (np.geterr(), np.random.get_state()[1].tobytes()),
        "numba": numba.config.THREADING_LAYER,
        "matplotlib": dict.copy(matplotlib.rcParams),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "torch's kernels": (
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
        ),
        "torch's generator": torch.get_rng_state().tolist(),
        "random": random.getstate(),
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "threads": [each.name for each in threading.enumerate()],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "folder": os.getcwd(),
    }


def import_everything():
    for package in map(importlib.import_module, ("xrayprep", "xrayprep_detector")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(word in module.name for word in NEEDS_A_GPU):
                importlib.import_module(module.name)


def steps():
    yield "import", import_everything
    import xrayprep
    import xrayprep_detector as detector
    from xrayprep_cli.tuning import tune_process
    from xrayprep_detector.models import TINY

    raw, run = RELEASED / "raw", xrayprep.RunOptions(workers=2)
    weights, onnx = RELEASED / "model.safetensors", RELEASED / "model.onnx"
    options = detector.TrainOptions(model=TINY, epochs=1)
    yield "prepare", lambda: xrayprep.prepare(raw, "dataset", ratios="2:1:1", run=run)
    yield "draw", lambda: xrayprep.draw("dataset", "drawn", run=run)
    yield "simulate", lambda: xrayprep.simulate("simulated", count=2, size=64, run=run)
    yield "train", lambda: detector.train("dataset", "run", options, device="cpu", run=run)
    yield "detect", lambda: list(detector.detect(raw, detector.Detector.load(weights), run=run))
    yield "detect with onnx", lambda: list(detector.detect(raw, detector.Detector.load(onnx)))
    yield "evaluate", lambda: detector.evaluate(RELEASED / "dataset", detector.Detector.load(onnx))
    yield "export", lambda: detector.export(weights, "model.onnx")
    yield "cli", lambda: tune_process([])


changes = {}
for name, step in steps():
    before = settings()
    step()
    after = settings()
    changes[name] = sorted(key for key in before | after if before.get(key) != after.get(key))
print(json.dumps(changes))
