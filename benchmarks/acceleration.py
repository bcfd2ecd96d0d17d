"""What each hand-written part of the detector saves: `train` and `detect` with it and without it.

    python benchmarks/acceleration.py
    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 python benchmarks/acceleration.py \
        --precision float32 --commands train --parts Muon

The second line stands for a processor without bfloat16. A part stays in the code only while it
saves a tenth of some command.

The figures are CPU time on one thread, for a step of `train` with its batch made and for an image
of `detect` from its file to its detections. Start-up is not counted. The variants take turns.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import timm
import torch

import xrayprep
from model_speed import write_inputs
from xrayprep_cli.tuning import keep_freed_memory
from xrayprep_detector import Detector, TrainOptions, detect, train
from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.layers.savss import ScanMixer
from xrayprep_detector.models.scan.operation import selective_scan
from xrayprep_detector.training.muon import Muon
from xrayprep_detector.training.settings import DEFAULT_BACKBONE
from xrayprep_detector.training.trainer import Trainer

PARTS = ("scan", "sampling", "Muon")
COMMANDS = ("train", "train --pretrained", "detect", "detect, wheel-s")


class EnoughError(Exception):
    """Ends a run that has taken enough steps."""


def torch_muon_step(ours):
    """Take the same step with torch's Muon, which needs each kernel as a matrix."""
    [group] = ours.param_groups
    if not hasattr(ours, "theirs"):
        matrices = [each.detach().movedim(1, -1).flatten(1) for each in group["params"]]
        ours.theirs = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
    [theirs] = ours.theirs.param_groups
    theirs.update({key: group[key] for key in ("lr", "momentum", "weight_decay")})
    for matrix, parameter in zip(theirs["params"], group["params"], strict=True):
        matrix.grad = parameter.grad.movedim(1, -1).flatten(1)
    ours.theirs.step()


@contextmanager
def without(part, network):
    with ExitStack() as stack:
        if part == "Muon":
            stack.enter_context(patch.object(Muon, "step", torch_muon_step))
        for module in network.modules():
            if part == "scan" and isinstance(module, ScanMixer):
                stack.enter_context(patch.object(module, "scan", selective_scan))
            if part == "sampling" and isinstance(module, DeformableAttention):
                stack.enter_context(patch.object(module, "sample", Memory.sample))
        yield


def time_train(work, variants, options, **settings):
    times, step = {part: [] for part in variants}, Trainer.step
    turns, clock = iter(variants * (1 + options.runs)), [time.process_time()]

    def timed_step(trainer, *arguments):
        if (part := next(turns, None)) is None:
            raise EnoughError
        with without(part, trainer.network):
            terms = step(trainer, *arguments)
        clock.append(time.process_time())
        times[part].append(clock[-1] - clock[-2])
        return terms

    with patch.object(Trainer, "step", timed_step), suppress(EnoughError):
        run = tempfile.mkdtemp(dir=work)
        train(
            work / "wheels",
            run,
            TrainOptions(**settings),
            device="cpu",
            precision=options.precision,
        )
    return times


def time_detect(model, image, variants, options):
    times = {part: [] for part in variants if part != "Muon"}
    detector = Detector.load(model, device="cpu", precision=options.precision)
    for _, part in itertools.product(range(1 + options.runs), times):
        with without(part, detector.engine.network):
            start = time.process_time()
            [outcome] = detect(image, detector)
            times[part].append(time.process_time() - start)
        assert outcome.error is None
    return times


def time_command(command, work, options):
    variants = ["nothing", *options.parts]
    if command == "train":
        return time_train(work, variants, options)
    if command == "train --pretrained":
        file = str(work / "backbone.safetensors")
        safetensors.torch.save_file(timm.create_model(DEFAULT_BACKBONE).state_dict(), file)
        return time_train(
            work, variants, options, pretrained=DEFAULT_BACKBONE, pretrained_file=file
        )
    if command == "detect":
        result = train(work / "wheels", work / "run", TrainOptions(time=1), device="cpu")
        return time_detect(result.best, work / "wheels/wheel_0001.tif", variants, options)
    write_inputs(work, "wheel-s", 640)
    return time_detect(work / "model.safetensors", work / "images/0.tif", variants, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    keep_freed_memory(network=True)
    torch.set_num_threads(1)
    print(f"| Command | ms | {' | '.join(f'Without {part}' for part in options.parts)} |")
    print("|---" + "|--:" * (1 + len(options.parts)) + "|")
    with tempfile.TemporaryDirectory() as work:
        # Small pores in large images, so that the default is tiles, as on real radiographs.
        xrayprep.simulate(Path(work, "wheels"), count=8, size=1024, defect_size=(6, 16))
        for command in options.commands:
            times = time_command(command, Path(work), options)
            # The first round compiles kernels and fills caches.
            medians = {part: 1000 * statistics.median(taken[1:]) for part, taken in times.items()}
            full = medians["nothing"]
            cells = [
                f"{medians[part]:.0f} ({1 - full / medians[part]:.0%})" if part in medians else ""
                for part in options.parts
            ]
            print(f"| `{command}` | {full:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
