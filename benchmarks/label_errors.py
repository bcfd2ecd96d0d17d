"""How many spoilt labels `review` finds, beside cleanlab's ObjectLab on the same predictions.

    python benchmarks/label_errors.py [SRC] -o WORK [--time 15m] [--seed 0]

One label is spoilt in a tenth of the images of SRC, by default 600 simulated wheels. `review`
trains its folds on the spoilt set, once: a later run reuses their predictions. The figure is the
share of the spoilt images that are among the first 15% listed.

ObjectLab's thresholds expect scores near 1, which a model that trained for minutes seldom gives.
It is therefore also given the scores stretched in several ways, and the best of those is shown.
"""

import argparse
import json
import math
import random
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import xrayprep
from runs import xrayprep as command
from xrayprep.dataset import annotate, make_shape
from xrayprep_detector.boxes import box_iou

KINDS = ("missing", "spurious", "class", "box")
SPOILT, LISTED = 0.1, 0.15
WHEELS = ["--count", 600, "--size", 192, "--defect-size", 10, 20, "--contrast", 25, 50]


def boxed(label, box):
    return annotate(label, [make_shape("rectangle", [round(edge, 2) for edge in box])])


def iou(first, second):
    return float(box_iou(np.array(first, float), np.array(second, float)))


def misplaced(box, sample, rng):
    """Return a box with each edge moved at random, until its IoU with this one is 0.1 to 0.5."""
    left, top, right, bottom = box
    sides, limits = (right - left, bottom - top) * 2, (sample.width, sample.height) * 2
    while True:
        shift = [rng.gauss(0, 0.4) for _ in range(2)] * 2
        moved = [
            min(max(edge + side * (along + rng.gauss(0, 0.2)), 0), limit)
            for edge, side, along, limit in zip(box, sides, shift, limits, strict=True)
        ]
        if moved[0] + 1 < moved[2] and moved[1] + 1 < moved[3] and 0.1 < iou(moved, box) < 0.5:
            return moved


def spurious(sample, defects, rng):
    """Return a label with the class and size of any other, at a place that has none."""
    for _ in range(1000):
        like = rng.choice(defects)
        width, height = min(like.xywh[2], sample.width), min(like.xywh[3], sample.height)
        left, top = rng.uniform(0, sample.width - width), rng.uniform(0, sample.height - height)
        box = left, top, left + width, top + height
        if all(iou(box, each.box) < 0.1 for each in sample.defects):
            break
    return boxed(like.label, box)


def spoil(dataset, seed):
    """Return the dataset with the kinds of error in turn, and the kind in each spoilt image."""
    rng, samples = random.Random(seed), list(dataset.samples)
    defects = [each for sample in samples for each in sample.defects]
    classes = sorted({each.label for each in defects})
    kinds = [kind for kind in KINDS if kind != "class" or len(classes) > 1]
    free, spoilt = rng.sample(range(len(samples)), len(samples)), {}
    for number in range(round(SPOILT * len(samples))):
        kind = kinds[number % len(kinds)]
        at = next(each for each in free if kind == "spurious" or samples[each].defects)
        free.remove(at)
        sample, labels = samples[at], list(samples[at].defects)
        if kind == "spurious":
            labels.append(spurious(sample, defects, rng))
        else:
            old = labels.pop(rng.randrange(len(labels)))
            if kind == "class":
                others = [name for name in classes if name != old.label]
                labels.append(replace(old, label=rng.choice(others)))
            elif kind == "box":
                labels.append(boxed(old.label, misplaced(old.box, sample, rng)))
        samples[at], spoilt[at] = replace(sample, annotations=tuple(labels)), kind
    return replace(dataset, samples=tuple(samples)), spoilt


def objectlab(dataset, detections, top=1.0):
    """Return the images' positions, worst first, with every score from `top` up taken as 1."""
    from cleanlab.object_detection.rank import get_label_quality_scores

    labels = [
        {
            "bboxes": np.array([each.box for each in sample.defects], float).reshape(-1, 4),
            "labels": np.array([dataset.classes.index(each.label) for each in sample.defects], int),
        }
        for sample in dataset
    ]
    predictions = []
    for found in detections:
        rows = {name: [] for name in dataset.classes}
        for each in found:
            left, upper, width, height = each["bbox"]
            # It heeds no score up to 0.5, but takes long over each.
            if (score := min(1, each["score"] / top)) > 0.5:
                rows[each["label"]].append([left, upper, left + width, upper + height, score])
        predictions.append([np.array(own, float).reshape(-1, 5) for own in rows.values()])
    quality = get_label_quality_scores(labels, predictions, verbose=False)
    # It gives many images the same score, and their order in the dataset must not decide.
    return np.lexsort((np.random.default_rng(0).random(len(quality)), quality)).tolist()


def found(order, spoilt, images):
    """Return how many spoilt images of each kind are among the first listed."""
    first = set(list(dict.fromkeys(order))[: math.floor(LISTED * images)])
    return [sum(spoilt[at] == kind for at in first & spoilt.keys()) for kind in KINDS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", type=Path)
    parser.add_argument("-o", "--work", type=Path, required=True)
    parser.add_argument("--time", default="15m")
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    work, source = arguments.work.absolute(), arguments.source or arguments.work / "wheels"
    if not arguments.source:
        command("simulate", "-o", source, *WHEELS, "--seed", 100)
    changed, spoilt = spoil(xrayprep.load(source), arguments.seed)
    data, output = work / f"spoilt-{arguments.seed}", work / f"review-{arguments.seed}"
    dataset = xrayprep.convert(changed, data, to="coco").dataset
    stored = output / "predictions.jsonl"
    how = (
        ["--predictions", stored] if stored.exists() else ["--time", arguments.time, "--pretrained"]
    )
    review = command("review", data, "-o", output, *how, *flags)

    position = {str(each.path): at for at, each in enumerate(dataset)}
    lines = map(json.loads, stored.read_text().splitlines())
    detections = [each["detections"] for each in sorted(lines, key=lambda e: position[e["path"]])]
    scores = sorted((each["score"] for own in detections for each in own), reverse=True)
    # So many detections, as a share of the labels, reach a score of 1.
    tops = [scores[int(share * (review["defects"] - 1))] for share in (0.05, 0.2, 0.4, 0.6, 0.8)]
    stretched = (found(objectlab(dataset, detections, top), spoilt, len(dataset)) for top in tops)
    rows = {
        "spoilt": [list(spoilt.values()).count(kind) for kind in KINDS],
        "review": found((position[s["path"]] for s in review["suspects"]), spoilt, len(dataset)),
        "ObjectLab": found(objectlab(dataset, detections), spoilt, len(dataset)),
        "ObjectLab, best stretch": max(stretched, key=sum),
    }
    print(f"{len(dataset)} images; the models find {review['agreement']:.0%} of the labels\n")
    print("| |", " | ".join(KINDS), "| All | Share |\n|---|" + "--:|" * 6)
    for name, counts in rows.items():
        cells = (name, *counts, sum(counts), f"{sum(counts) / len(spoilt):.0%}")
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
