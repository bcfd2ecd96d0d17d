"""Time whole commands on simulated wheels, `enhance` side by side with its yardstick.

Usage: python benchmarks/speed.py [--count 100] [--size 2048] [--rounds 3] [--baseline SCRIPT]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

XRAYPREP = str(Path(sys.executable).with_name("xrayprep"))


def measure(command, folder):
    """Return the seconds and peak megabytes of one run into a fresh `out`."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out.json").unlink(missing_ok=True)
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", default="100")
    parser.add_argument("--size", default="2048")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--baseline", type=Path, default=Path(__file__).with_name("plain_opencv.py")
    )
    arguments = parser.parse_args()
    ours = [
        "enhance raw -o out",
        "enhance raw/wheel_0001.tif -o out",
        "prepare raw -o out",
        "split raw -o out",
        "convert-labelme-to-coco raw -o out.json",
        "stats raw",
        "augment jpeg -o out",
        "validate jpeg",
        "--help",
    ]
    commands = {
        "yardstick": [sys.executable, str(arguments.baseline.resolve()), "raw", "out"],
        **{f"`{line}`": [XRAYPREP, *line.split()] for line in ours},
        "importing OpenCV, tifffile and Typer": [
            sys.executable,
            "-c",
            "import cv2, tifffile, typer",
        ],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(
            [
                XRAYPREP,
                "simulate",
                "-o",
                "raw",
                "--count",
                arguments.count,
                "--size",
                arguments.size,
                "--seed",
                "41",
            ],
            folder,
        )
        measure([XRAYPREP, "enhance", "raw", "-o", "jpeg"], folder)
        os.sync()
        runs = {title: [] for title in commands}
        for _ in range(arguments.rounds):
            for title, command in commands.items():
                runs[title].append(measure(command, folder))
    seconds = {title: statistics.median(each[0] for each in runs[title]) for title in runs}
    print("| Command | Seconds | Peak MB |\n|---|---|---|")
    for title in commands:
        print(f"| {title} | {seconds[title]:.2f} | {max(each[1] for each in runs[title]):.0f} |")
    ratio = seconds["yardstick"] / seconds[f"`{ours[0]}`"]
    print(f"\nenhance is {ratio:.1f}× as fast as the yardstick")


if __name__ == "__main__":
    main()
