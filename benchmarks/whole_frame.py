"""Time a model on whole 2048×2048 frames, beside YOLO11n's bare pass in ONNX Runtime.

    python benchmarks/whole_frame.py run/best.safetensors yolo11n.onnx [--castings DIR]

The frames are simulated wheels, and mosaics of the images in DIR. Ours is timed from the pixels to
the outlines; YOLO11n is given a ready input, and nothing is done with its output. Export it with
`yolo export model=yolo11n.pt format=onnx imgsz=2048`, in an environment of its own.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from xrayprep.simulation import simulate_wheel
from xrayprep_cli.tuning import keep_freed_memory
from xrayprep_detector import Detector, export
from xrayprep_detector.backends.onnx_engine import import_onnxruntime

SIDE = 2048
FRAMES = 4
ROUNDS = 3


def mosaics(folder):
    """Return frames that are tiled with a folder's images, at their own scale."""
    paths = sorted(folder.rglob("*.png"))
    rng = np.random.default_rng(0)
    frames = []
    for _ in range(FRAMES):
        images = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in rng.permutation(paths))
        tiles = (each[:512, :768] for each in images if each.shape >= (512, 768))
        rows = [np.hstack([next(tiles) for _ in range(3)]) for _ in range(SIDE // 512)]
        frames.append(np.ascontiguousarray(np.vstack(rows)[:, :SIDE]))
    return frames


def bare_pass(path):
    """Return a function that runs a graph on a ready input."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    feed = {session.get_inputs()[0].name: np.full((1, 3, SIDE, SIDE), 0.5, np.float32)}
    return lambda _: session.run(None, feed)


def whole_job(path):
    """Return a function that takes a frame to its detections."""
    detector = Detector.load(path, device="cpu")
    threshold = detector.card.threshold

    def job(frame):
        [found] = detector.find_by_class([detector.prepare(frame)], threshold=threshold)
        return detector.describe(found, threshold)

    return job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("yolo", type=Path)
    parser.add_argument("--castings", type=Path)
    arguments = parser.parse_args()
    keep_freed_memory(network=True)
    sets = {"wheels": [simulate_wheel(SIDE, rng=seed).pixels for seed in range(FRAMES)]}
    if arguments.castings:
        sets["castings"] = mosaics(arguments.castings)
    with tempfile.TemporaryDirectory() as folder:
        exported = export(arguments.weights, Path(folder, "model.onnx")).path
        jobs = {
            "YOLO11n, bare pass, ONNX": bare_pass(arguments.yolo),
            "Ours, ONNX": whole_job(exported),
            "Ours, torch": whole_job(arguments.weights),
        }
    print("| Frames | Model | ms | Against YOLO11n |\n|---|---|--:|--:|")
    for kind, frames in sets.items():
        seconds = {name: [] for name in jobs}
        for frame in frames * ROUNDS:
            for name, job in jobs.items():
                start = time.perf_counter()
                job(frame)
                seconds[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(own) for name, own in seconds.items()}
        peer = next(iter(medians.values()))
        for name, median in medians.items():
            print(f"| {kind} | {name} | {median * 1000:.0f} | {median / peer:.2f}× |")


if __name__ == "__main__":
    main()
