"""What each published idea adds on real wheels, at equal step counts.

    python benchmarks/ablation.py DATASET -o WORK [--epochs 2] [--seeds 2] [--jobs 2]

DATASET has raw images in `train`, `val` and `test`, as docs/accuracy.md describes. Each row says
how it differs from the first. Runs that have ended are kept in WORK, so it can be repeated.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import trained, xrayprep

ROWS = {
    "base": ("`wheel-n` from scratch, raw images", []),
    "enhanced": ("enhanced images", []),
    "deim": ("`deim-n`", ["--model", "deim-n"]),
    "pretrained": ("`--pretrained`", ["--pretrained"]),
}


def spread(values):
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("-o", "--work", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    arguments = parser.parse_args()
    enhanced = arguments.work / "enhanced"
    xrayprep("enhance", arguments.dataset, "-o", enhanced)

    def run(row, seed):
        source = enhanced if row == "enhanced" else arguments.dataset
        folder = arguments.work / f"{row}-{arguments.epochs}-epochs-seed-{seed}"
        flags = "--model", "wheel-n", "--epochs", arguments.epochs, "--seed", seed
        return trained(source, folder, *flags, *ROWS[row][1])

    seeds = range(arguments.seeds)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {(row, seed): pool.submit(run, row, seed) for seed in seeds for row in ROWS}
    print("| Run | Steps | AP50 on `val` | AP50 on `test` |\n|---|--:|--:|--:|")
    for row, (title, _) in ROWS.items():
        results = [runs[row, seed].result() for seed in seeds]
        scores = (spread([each[split]["ap50"] for each in results]) for split in ("val", "test"))
        print(f"| {title} | {results[0]['steps']} | {' | '.join(scores)} |")


if __name__ == "__main__":
    main()
