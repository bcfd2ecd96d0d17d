"""Time the networks on the CPU, in inference or in a training step, on random images.

    python benchmarks/model_speed.py infer deim-s wheel-s
    python benchmarks/model_speed.py train deim-n wheel-n --size 224 --batch 8 --bfloat16

The models take turns, so that a busy machine slows them alike. On one thread the clock is the
process's CPU time; on more it is the wall clock, which needs an idle machine.
"""

from __future__ import annotations

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from xrayprep_detector.models import PRESETS, DeimConfig, Target, build_model

CLASSES = 6


def make_step(name: str, options: argparse.Namespace) -> Callable[[], None]:
    config = PRESETS[name]
    if isinstance(config, DeimConfig):
        config = replace(config, queries=options.queries, denoising=options.denoising)
    model = build_model(config, CLASSES)
    images = torch.rand(options.batch, 1, options.size, options.size)
    precision = torch.autocast("cpu", torch.bfloat16, enabled=options.bfloat16)

    if options.mode == "infer":
        folded = model.fold()

        def infer() -> None:
            with torch.inference_mode(), precision:
                folded.predict(images)

        return infer

    counts = [1 + index % 4 for index in range(options.batch)]
    targets = [Target(torch.randint(CLASSES, (n,)), 0.2 + 0.4 * torch.rand(n, 4)) for n in counts]
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train() -> None:
        with precision:
            losses = model.loss(images, targets)
        sum(losses.values()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=["infer", "train"])
    parser.add_argument("models", nargs="+", choices=PRESETS)
    defaults = {"size": 640, "batch": 1, "queries": 300, "denoising": 100, "threads": 1, "runs": 7}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.threads == 1 else time.perf_counter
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


if __name__ == "__main__":
    main()
