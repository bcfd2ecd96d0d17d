"""Build a COCO dataset from GDXray's castings (Mery et al. 2015).

    python benchmarks/gdxray.py CASTINGS SPLIT.json -o OUT

CASTINGS holds the series, `C0001` and so on. SPLIT.json lists image names, such as `C0001_0003`,
under `train`, `seen` and `unseen`, which become `train`, `val` and `test`. GDXray is for research
and education only: keep OUT, and models trained on it, to yourself.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np

import xrayprep
from xrayprep.dataset.shapes import annotate, clip, make_shape
from xrayprep.images.reader import read_header

SPLITS = {"train": "train", "seen": "val", "unseen": "test"}
CLASS = "defect"


@functools.cache
def ground_truth(series):
    """Return rows of image number, x1, x2, y1 and y2; a sound series has no file."""
    path = series / "ground_truth.txt"
    return np.loadtxt(path, ndmin=2).tolist() if path.exists() else []


def sample(castings, name, split):
    series, number = name.split("_")
    path = castings / series / f"{name}.png"
    header = read_header(path)
    # The coordinates count pixels from 1 and include both ends.
    boxes = [
        (x1 - 1, y1 - 1, x2, y2)
        for image, x1, x2, y1, y2 in ground_truth(castings / series)
        if image == int(number)
    ]
    drawn = (annotate(CLASS, [make_shape("rectangle", box)]) for box in boxes)
    inside = (clip(each, header.width, header.height) for each in drawn)
    return xrayprep.Sample(
        name=f"{series}/{path.name}",
        path=path,
        header=header,
        annotations=tuple(filter(None, inside)),
        split=split,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("castings", type=Path)
    parser.add_argument("split", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    castings, lists = arguments.castings.resolve(), json.loads(arguments.split.read_bytes())
    samples = [
        sample(castings, name, split) for key, split in SPLITS.items() for name in lists[key]
    ]
    dataset = xrayprep.Dataset(
        samples=tuple(samples), classes=(CLASS,), format="coco", root=castings
    )
    xrayprep.convert(dataset, arguments.output)
    for split in SPLITS.values():
        own = [each for each in samples if each.split == split]
        print(f"{split}: {len(own)} images, {sum(len(each.defects) for each in own)} boxes")


if __name__ == "__main__":
    main()
