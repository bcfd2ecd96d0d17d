"""Make the tutorial's pictures from a folder in which it has been followed.

Usage: python tools/tutorial_pictures.py FOLDER
"""

import sys
from pathlib import Path

from PIL import Image

PICTURES = Path(__file__).parents[1] / "docs/pictures"
GAP = 4

folder = Path(sys.argv[1])
PICTURES.mkdir(exist_ok=True)
for name, pattern in {
    "labels.jpg": "drawn/wheel_000[2-5].png",
    "enhanced.jpg": "dataset/images/*/wheel_000[2-5].jpg",
    "detections.jpg": "marked/wheel_000[1-4].png",
}.items():
    images = [Image.open(path) for path in sorted(folder.glob(pattern), key=lambda each: each.name)]
    width, height = images[0].size
    row = Image.new("RGB", (len(images) * (width + GAP) - GAP, height), "white")
    for index, image in enumerate(images):
        row.paste(image, (index * (width + GAP), 0))
    row.save(PICTURES / name, quality=90, subsampling=0)

plot = Image.open(folder / "scores/operating.png").convert("RGB")
plot.quantize(64, Image.Quantize.FASTOCTREE).save(PICTURES / "operating.png", optimize=True)
