"""Test, time and train the papers' models on a GPU.

    python benchmarks/gpu.py WORK --sets neu-det/ gdxray/ --train="--time 1h --allow-leaks"

It runs the GPU tests, times the networks beside D-FINE-S and YOLO11s, and trains each model on
each set. The runs stay in WORK, so a second call goes on where the first stopped.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from model_speed import PEER, dfine_step, our_step
from steps import median_seconds
from timing import HERE, OFFLINE, claim, ours, print_table, script
from xrayprep import UsageError
from xrayprep_detector.backends.torch_engine import choose_runtime
from xrayprep_detector.models import PRESETS

MODELS = ("wheel-s", "deim-s", "lmhd")
STAGES = ("test", "time", "train")
ULTRALYTICS = "ultralytics==8.4.190"


def call(*command, **keys):
    """Run a command, and end this one if it fails; it has said why."""
    done = subprocess.run(list(map(str, command)), text=True, **keys)
    if done.returncode:
        sys.exit(f"failed: {shlex.join(done.args)}")
    return done.stdout


def run_tests(device):
    tests = HERE.parent / "tests/detector/test_on_a_gpu.py"
    environment = os.environ | {"XRAYPREP_TEST_DEVICE": str(device)}
    call(sys.executable, "-m", "pytest", "-q", tests, env=environment, stdout=sys.stderr)


def install_yolo(folder):
    """Return the Python of YOLO's own environment, which is made on first use with our torch."""
    python = folder.absolute() / "bin" / "python"
    if not any(folder.glob("lib/*/site-packages/ultralytics")):
        call(sys.executable, "-m", "venv", folder)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        call(python, "-m", "pip", "install", "--quiet", ULTRALYTICS, same_torch)
        # It brings the OpenCV that needs libGL, which servers lack, in the same folder as this.
        headless = "--force-reinstall", "--no-deps", "opencv-python-headless"
        call(python, "-m", "pip", "install", "--quiet", *headless)
    return python


def time_yolo(runtime, options):
    python = install_yolo(options.yolo or options.work / "yolo")
    numbers = options.size, options.batch, options.runs, torch.get_num_threads()
    command = script("yolo_peer.py", runtime.device, runtime.precision, *numbers, python=python)
    environment = os.environ | OFFLINE | {"YOLO_CONFIG_DIR": str(options.work)}
    printed = call(*command, env=environment, stdout=subprocess.PIPE)
    return [float(each) for each in printed.splitlines()[-1].split()]


def time_networks(runtime, options):
    makers = {f"`{name}`": partial(our_step, PRESETS[name]) for name in options.models}
    seconds = {}
    for name, make in (makers | {PEER: dfine_step}).items():
        torch.manual_seed(0)
        seconds[name] = [
            median_seconds(make(mode, runtime, options.size, batch), runtime.device, options.runs)
            for mode, batch in (("infer", 1), ("train", options.batch))
        ]
    torch.cuda.empty_cache()  # Other processes need the memory now.
    seconds["YOLO11s"] = time_yolo(runtime, options)
    print(f"{options.size}×{options.size}, random weights, the median of {options.runs} steps\n")
    print_table(
        ["Network", "Inference, ms", "Frames a second", f"Training step of {options.batch}, ms"],
        (
            [name, f"{1000 * infer:.1f}", f"{1 / infer:.0f}", f"{1000 * train:.0f}"]
            for name, (infer, train) in seconds.items()
        ),
    )


def trained(source, model, options):
    """Return a table's row for a run, which is made or resumed unless it has ended."""
    run = options.work / "runs" / source.name / model
    if not (run / "summary.json").exists():
        flags = "--model", model, "--device", options.device, "--precision", options.precision
        arguments = source, "-o", run, "--resume", *flags, *shlex.split(options.train)
        call(*ours("train"), *arguments, stdout=sys.stderr)
    summary = json.loads((run / "summary.json").read_bytes())
    val, test = (summary[split] for split in ("val", "test"))
    return [
        *(source.name, f"`{model}`", str(summary["steps"]), f"{summary['seconds'] / 60:.1f}"),
        f"{val['ap50']:.3f} ({summary['validated_on']})",
        f"{test['ap50']:.3f}" if test and test["defects"] else "",
    ]


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="*", type=Path, default=[], help="datasets to train on")
    parser.add_argument("--train", default="", metavar="FLAGS", help="for `xrayprep train`")
    parser.add_argument("--models", nargs="+", choices=PRESETS, default=MODELS)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--device", default="cuda", help="cuda:N, or cpu to try this script")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--yolo", type=Path, help="its environment; by default WORK/yolo")
    for name, default in {"size": 640, "batch": 16, "runs": 40}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="for the timing")
    options = parser.parse_args()
    options.sets = [each.resolve() for each in options.sets]
    if missing := [str(each) for each in options.sets if not each.exists()]:
        parser.error(f"no such set: {', '.join(missing)}")
    if len({each.name for each in options.sets}) < len(options.sets):
        parser.error("the sets need different names, since their runs are named after them")
    return options


def main():
    options = parse()
    try:
        runtime = choose_runtime(options.device, options.precision)
    except UsageError as error:
        sys.exit(f"{error}\nThis needs an NVIDIA GPU, its driver, and a torch built for CUDA.")
    options.work, device = claim(options.work), runtime.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, {runtime.precision}, torch {torch.__version__}\n", flush=True)
    if "test" in options.stages:
        run_tests(device)
    if "time" in options.stages:
        time_networks(runtime, options)
    if "train" in options.stages and not options.sets:
        print("No set is named, so nothing is trained.", file=sys.stderr)
    elif "train" in options.stages:
        rows = [trained(each, model, options) for each in options.sets for model in options.models]
        print_table(["Set", "Model", "Steps", "Minutes", "AP50, validated", "AP50, test"], rows)


if __name__ == "__main__":
    main()
