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
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from xrayprep.images import encode_image
from xrayprep.simulation import simulate_wheel
from xrayprep_cli.tuning import keep_freed_memory
from xrayprep_detector import Detector, ModelCard, detect
from xrayprep_detector.backends.torch_engine import choose_runtime
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.weights import pack
from xrayprep_detector.exporting.export import export
from xrayprep_detector.models import PRESETS, DeimConfig, Target, build_model

CLASSES = 6
IMAGES = 8
"""In each turn of `detect`."""
PEER, PEER_IMAGES = "D-FINE-S", 3

_turn: Callable[[], int]
"""In a contender's process: does one turn, and returns the number of images."""


def clock() -> float:
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


@torch.no_grad()
def fit_norms(model: torch.nn.Module, run: Callable[[torch.Tensor], object]) -> None:
    """Give random weights statistics that keep their activations clear of denormal numbers."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    run(torch.rand(2, 3, 256, 256))
    model.eval()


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


def peer_turn(size: int, precision: str) -> Callable[[], int]:
    import transformers

    # These settings leave the batch norms unfrozen, which is the faster way.
    settings = json.loads(Path(__file__).with_name("dfine-s.json").read_bytes())
    model = transformers.DFineForObjectDetection(
        transformers.DFineConfig(**settings, num_labels=CLASSES)
    ).eval()
    fit_norms(model, model)
    model.to(memory_format=torch.channels_last)
    image = torch.rand(1, 3, size, size).contiguous(memory_format=torch.channels_last)
    runtime = choose_runtime("cpu", precision)

    def turn() -> int:
        with torch.inference_mode(), runtime.autocast():
            for _ in range(PEER_IMAGES):
                model(image)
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
    model = runtime.place(build_model(config, CLASSES))
    images = torch.rand(options.batch, 1, options.size, options.size)

    if options.mode == "infer":
        folded = model.fold()

        def infer() -> None:
            with torch.inference_mode(), runtime.autocast():
                folded.predict(images)

        return infer

    counts = [1 + index % 4 for index in range(options.batch)]
    targets = [Target(torch.randint(CLASSES, (n,)), 0.2 + 0.4 * torch.rand(n, 4)) for n in counts]
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train() -> None:
        with runtime.autocast():
            losses = model.loss(images, targets)
        sum(losses.values()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return train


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
