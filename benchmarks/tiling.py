"""Tiles against scaled images, on full-size simulated wheels with pores of 4 to 16 pixels.

    python benchmarks/tiling.py -o WORK [--time 5m]

The two runs go side by side, each on one core and for the same time.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import trained, xrayprep

SPLITS = {"train": 120, "val": 6, "test": 30}
# A batch of 8 at 640 would leave the scaled run a quarter of the other's steps.
ROWS = {"tiles": [], "scaled": ["--no-tile", "--image-size", 640, "--batch", 2]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--work", type=Path, required=True)
    parser.add_argument("--time", default="5m")
    arguments = parser.parse_args()
    # The test images lie apart, so that scoring them takes none of the training time.
    data, test = arguments.work / "data", arguments.work / "test"
    for seed, (split, count) in enumerate(SPLITS.items()):
        folder = test if split == "test" else data / split
        pores = ["--kind", "pore", "--defect-size", 4, 16]
        xrayprep("simulate", "-o", folder, "--count", count, "--seed", seed, *pores)

    def run(row):
        flags = ["--model", "wheel-n", "--pretrained", "--time", arguments.time, *ROWS[row]]
        result = trained(data, arguments.work / row, *flags)
        return result["steps"], xrayprep("evaluate", test, "--weights", result["best"])

    with ThreadPoolExecutor(len(ROWS)) as pool:
        results = list(pool.map(run, ROWS))
    print("| Views | Steps | Small-defect AP50 | Recall | False calls per image |")
    print("|---|--:|--:|--:|--:|")
    for row, (steps, scores) in zip(ROWS, results, strict=True):
        figures = (scores[key] for key in ("ap50_small", "recall", "false_calls_per_image"))
        print(f"| {row} | {steps} | {' | '.join(f'{each:.3f}' for each in figures)} |")


if __name__ == "__main__":
    main()
