"""Time the networks on the CPU.

    python benchmarks/model_speed.py detect
    python benchmarks/model_speed.py infer deim-s wheel-s
    python benchmarks/model_speed.py train deim-n wheel-n --size 224 --batch 8 --bfloat16

`detect` times one model from 16-bit TIFF files to detections, as a checkpoint and as ONNX, against
the bare forward pass of transformers' D-FINE-S. Each has a process of its own, with the CLI's
allocator settings and channels-last maps, and is compared at its own precision. `infer` and
`train` time the networks alone. The weights are random throughout.

The contenders take turns, so that a busy machine slows them alike. On one thread the clock is the
process's CPU time; on more it is the wall clock, which needs an idle machine.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from steps import CLASSES, clock, fit_norms, inference_step, random_truth, training_step
from xrayprep.images import encode_image
from xrayprep.simulation import simulate_wheel
from xrayprep_cli.tuning import keep_freed_memory
from xrayprep_detector import Detector, ModelCard, detect
from xrayprep_detector.backends.torch_engine import Runtime, choose_runtime
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.weights import pack
from xrayprep_detector.exporting.export import export
from xrayprep_detector.models import PRESETS, DeimConfig, ModelConfig, Target, build_model

IMAGES = 8
"""In each turn of `detect`."""
PEER, PEER_IMAGES = "D-FINE-S", 3

_turn: Callable[[], int]
"""In a contender's process: does one turn, and returns the number of images."""


def write_inputs(work: Path, name: str, size: int) -> None:
    model = build_model(PRESETS[name], CLASSES)
    fit_norms(model, model.predict)
    classes, preprocessing = tuple(map(str, range(CLASSES))), Preprocessing((size, size), True)
    card = ModelCard(name=name, config=model.config, classes=classes, preprocessing=preprocessing)
    (work / "model.safetensors").write_bytes(pack(card, model.state_dict()))
    (work / "images").mkdir()
    for index in range(IMAGES):
        pixels = simulate_wheel(size, rng=index).pixels
        (work / f"images/{index}.tif").write_bytes(encode_image(pixels, ".tif"))


def our_turn(work: Path, suffix: str, precision: str) -> Callable[[], int]:
    path = work / f"model{suffix}"
    if not path.exists():
        export(work / "model.safetensors", path)
    detector = Detector.load(path, device="cpu", precision=precision)

    def turn() -> int:
        outcomes = list(detect(work / "images", detector))
        assert all(each.error is None for each in outcomes)
        return len(outcomes)

    return turn


def dfine_step(mode: str, runtime: Runtime, size: int, batch: int) -> Callable[[], None]:
    """Return a step of transformers' D-FINE-S; `mode` is `infer` or `train`."""
    import transformers

    # These settings leave the batch norms unfrozen, which is the faster way.
    settings = json.loads(Path(__file__).with_name("dfine-s.json").read_bytes())
    model = transformers.DFineForObjectDetection(
        transformers.DFineConfig(**settings, num_labels=CLASSES)
    ).eval()
    fit_norms(model, model)
    model.to(runtime.device, memory_format=torch.channels_last)
    images = torch.rand(batch, 3, size, size).to(runtime.device, memory_format=torch.channels_last)
    if mode == "infer":
        return inference_step(partial(model, images), runtime.autocast)
    labels = [
        {"class_labels": classes.to(runtime.device), "boxes": boxes.to(runtime.device)}
        for classes, boxes in random_truth(batch)
    ]
    return training_step(model, lambda: model(images, labels=labels).loss, runtime.autocast)


def our_step(
    config: ModelConfig, mode: str, runtime: Runtime, size: int, batch: int
) -> Callable[[], None]:
    """Return a step of one of our networks, placed as the commands place it."""
    model = build_model(config, CLASSES)
    images = torch.rand(batch, 1, size, size).to(runtime.device)
    if mode == "infer":
        folded = runtime.place(model.fold())
        return inference_step(partial(folded.predict, images), runtime.autocast)
    runtime.place(model)
    targets = [Target(*each) for each in random_truth(batch)]
    return training_step(model, lambda: sum(model.loss(images, targets).values()), runtime.autocast)


def peer_turn(size: int, precision: str) -> Callable[[], int]:
    step = dfine_step("infer", choose_runtime("cpu", precision), size, 1)

    def turn() -> int:
        for _ in range(PEER_IMAGES):
            step()
        return PEER_IMAGES

    return turn


def enter(make: Callable[[], Callable[[], int]]) -> None:
    global _turn
    keep_freed_memory(network=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The others are getting ready too.
    torch.manual_seed(0)
    _turn = make()
    torch.set_num_threads(threads)


def take_turn() -> float:
    start = clock()
    images = _turn()
    return (clock() - start) / images


def time_detect(options: argparse.Namespace, work: Path) -> None:
    write_inputs(work, options.model, options.size)
    ours, peer = partial(our_turn, work), partial(peer_turn, options.size)
    contenders = {}
    for precision in dict.fromkeys(["float32", choose_runtime("cpu").precision]):
        contenders[PEER, precision] = partial(peer, precision)
        contenders[f"`detect`, {options.model}", precision] = partial(
            ours, ".safetensors", precision
        )
    if not options.no_onnx:
        contenders[f"`detect`, {options.model}, ONNX", "float32"] = partial(ours, ".onnx", "auto")
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for ready in [pools[name].submit(enter, make) for name, make in contenders.items()]:
            ready.result()
        rounds = [
            [pool.submit(take_turn).result() for pool in pools.values()]
            for _ in range(1 + options.runs)
        ]
    # The first round compiles kernels and fills caches.
    times = dict(zip(contenders, zip(*rounds[1:], strict=True), strict=True))
    print(f"{options.size}×{options.size}, batch 1, {options.threads} thread(s)\n")
    print("| | Precision | ms per image | Range | Speed against D-FINE-S at that precision |")
    print("|---|---|--:|--:|--:|")
    for (name, precision), taken in times.items():
        median = statistics.median(taken)
        print(
            f"| {name} | {precision} | {1000 * median:.0f} "
            f"| {1000 * min(taken):.0f}–{1000 * max(taken):.0f} "
            f"| {statistics.median(times[PEER, precision]) / median:.2f}× |"
        )


def make_step(name: str, options: argparse.Namespace) -> Callable[[], None]:
    config = PRESETS[name]
    if isinstance(config, DeimConfig):
        config = replace(config, queries=options.queries, denoising=options.denoising)
    runtime = choose_runtime("cpu", "bfloat16" if options.bfloat16 else "float32")
    return our_step(config, options.mode, runtime, options.size, options.batch)


def time_steps(options: argparse.Namespace) -> None:
    steps = {name: make_step(name, options) for name in options.models}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + options.runs):
        for name, step in steps.items():
            start = clock()
            step()
            times[name].append(clock() - start)

    # The first run compiles kernels and fills caches.
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    for name, median in medians.items():
        print(f"{name:8} {1000 * median:7.0f} ms  {median / medians[options.models[0]]:.2f}×")
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    whole = modes.add_parser("detect")
    whole.add_argument("model", nargs="?", default="wheel-s", choices=PRESETS)
    whole.add_argument("--no-onnx", action="store_true", help="exporting takes the longest")
    for name, default in {"size": 640, "threads": torch.get_num_threads(), "runs": 3}.items():
        whole.add_argument(f"--{name}", type=int, default=default)
    defaults = {"size": 640, "batch": 1, "queries": 300, "denoising": 100, "threads": 1, "runs": 7}
    for steps in map(modes.add_parser, ("infer", "train")):
        steps.add_argument("models", nargs="+", choices=PRESETS)
        steps.add_argument("--bfloat16", action="store_true")
        for name, default in defaults.items():
            steps.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    keep_freed_memory(network=True)
    if options.mode == "detect":
        with tempfile.TemporaryDirectory() as work:
            time_detect(options, Path(work))
    else:
        time_steps(options)


if __name__ == "__main__":
    main()
