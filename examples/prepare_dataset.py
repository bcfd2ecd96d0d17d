"""From raw radiographs to a COCO dataset, in Python.

Usage: python examples/prepare_dataset.py FOLDER
"""

import sys
from pathlib import Path

import xrayprep

folder = Path(sys.argv[1])
xrayprep.simulate(folder / "raw", count=20, size=512)

result = xrayprep.prepare(
    folder / "raw",
    folder / "dataset",
    ratios="8:1:1",
    augmentation=xrayprep.Augmentation(copies=3, quarter_turns=True),
)
for name, counts in result.stats.splits.items():
    print(f"{name}: {counts.images} images, {counts.classes}")
for finding in result.validation.errors:
    print(finding)
sys.exit(not result.validation.passed)
