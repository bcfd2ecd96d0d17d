"""Enhance one array and draw it beside a plain stretch to 8 bits, as in the README.

Usage: python examples/before_after.py FOLDER
"""

import sys
from pathlib import Path

import cv2
import numpy as np

import xrayprep
from xrayprep.simulation import simulate_wheel

SIDE, ZOOM = 450, 3

wheel = simulate_wheel(2048, rng=3, view="spoke", defects=3, kinds=["pore", "shrinkage", "crack"])
stretched = cv2.normalize(wheel.pixels, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
enhanced = xrayprep.enhance_image(wheel.pixels)


def panel(image, title):
    """Return the whole image above a close-up of each defect."""
    whole = cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    cv2.rectangle(whole, (0, 0), (SIDE, 28), 0, cv2.FILLED)
    cv2.putText(whole, title, (8, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 1, cv2.LINE_AA)
    side = SIDE // ZOOM
    crops = [
        cv2.getRectSubPix(image, (side - 4, side - 4), np.floor(defect.outline.mean(axis=0)) + 0.5)
        for defect in wheel.defects
    ]
    return np.vstack([whole, np.hstack([np.pad(crop, 2, constant_values=255) for crop in crops])])


path = Path(sys.argv[1]) / "before-after.jpg"
path.parent.mkdir(parents=True, exist_ok=True)
sheet = np.hstack([panel(stretched, "stretched to 8 bits"), panel(enhanced, "xrayprep enhance")])
path.write_bytes(cv2.imencode(".jpg", sheet)[1])
print(path)
