"""`evaluate --predictions` beside pycocotools, as whole processes on the same two files.

Usage: python benchmarks/scoring.py WORK [--images N ...] [--detections N] [--repeats N]

Ours also reads each image's header, checks the labels and gives every figure an interval.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from timing import claim, compile_sources, measure, ours, print_table

SIDE = 640
CLASSES = ("pore", "crack", "inclusion", "shrinkage")
VIEWS = 4
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
scorer = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
scorer.evaluate(), scorer.accumulate(), scorer.summarize()
print(scorer.stats[0])
"""


def random_boxes(rng, count):
    sizes = np.exp(rng.uniform(np.log(6), np.log(120), (count, 2)))
    return np.hstack([rng.uniform(0, SIDE - sizes), sizes])


def make_set(folder, count, detections):
    """Write blank images with about five defects each, and a fair model's results for them."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    blank = cv2.imencode(".png", np.zeros((SIDE, SIDE), np.uint8))[1].tobytes()
    images, labels, results = [], [], []
    for image in range(1, count + 1):
        name = f"wheel{(image - 1) // VIEWS}_view{image % VIEWS}.png"
        (folder / "images" / name).write_bytes(blank)
        images.append({"id": image, "file_name": name, "width": SIDE, "height": SIDE})
        true = random_boxes(rng, min(rng.poisson(5), detections)).round(1)
        classes = rng.integers(1, len(CLASSES) + 1, detections)
        for box, label in zip(true.tolist(), classes.tolist(), strict=False):
            labels.append(
                {"id": len(labels) + 1, "image_id": image, "category_id": label}
                | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            )
        near = true + rng.normal(0, 0.08, true.shape) * np.tile(true[:, 2:], 2)
        boxes = np.vstack([near, random_boxes(rng, detections - len(true))]).round(2)
        scores = np.append(rng.beta(3, 2, len(true)), rng.beta(1, 9, detections - len(true)))
        rows = zip(boxes.tolist(), classes.tolist(), scores.round(5).tolist(), strict=True)
        results += [
            {"image_id": image, "category_id": label, "bbox": box, "score": score}
            for box, label, score in rows
        ]
    categories = [{"id": at, "name": name} for at, name in enumerate(CLASSES, 1)]
    content = {"info": {}, "images": images, "annotations": labels, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(content))
    (folder / "results.json").write_text(json.dumps(results))


def row(work, count, detections, repeats):
    folder = work / f"{count}x{detections}"
    make_set(folder, count, detections)
    commands = (
        ours("evaluate labels.json --images images --predictions results.json"),
        [sys.executable, "-c", PYCOCOTOOLS, "labels.json", "results.json"],
    )
    runs = [[measure(command, folder) for command in commands] for _ in range(repeats)]
    best, peers = np.min(runs, 0)
    if count <= 1000:
        ap = json.loads(subprocess.check_output([*commands[0], "--json"], cwd=folder))["ap"]
        theirs = float(subprocess.check_output(commands[1], cwd=folder).split()[-1])
        assert abs(ap - theirs) < 1e-9, (ap, theirs)
    cells = (f"{a:.2f} / {b:.2f} ({b / a:.1f}×)" for a, b in zip(best[:2], peers, strict=False))
    return [f"{count:,}", f"{count * detections:,}", *cells, f"{best[2]:.0f} / {peers[2]:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[20, 100, 500, 5000])
    parser.add_argument("--detections", type=int, default=100, help="in each image")
    parser.add_argument("--repeats", type=int, default=3, help="the best counts")
    arguments = parser.parse_args()
    work = claim(arguments.work)
    compile_sources()
    print_table(
        ["Images", "Detections", "Seconds, ours / pycocotools", "CPU seconds", "MB"],
        (row(work, each, arguments.detections, arguments.repeats) for each in arguments.images),
    )


if __name__ == "__main__":
    main()
