"""The yardstick for `enhance`: each stage of the recipe as the obvious OpenCV call, on all cores.

Usage: python benchmarks/plain_opencv.py SOURCE_FOLDER OUTPUT_FOLDER
"""

import os
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

import cv2
import numpy as np
import tifffile


def sharpened(image, sigma):
    return cv2.addWeighted(image, 2, cv2.GaussianBlur(image, (0, 0), sigma), -1, 0)


def enhance(counts):
    black, white = np.float32(np.percentile(counts, [0.1, 99.9]))
    windowed = ((np.float32(counts) - black) / (white - black)).clip(0, 1)
    exposures = [windowed**gamma * 255 for gamma in (0.35, 0.6, 1.0)]
    result = sharpened(sharpened(cv2.createMergeMertens(1, 0, 1).process(exposures), 16), 2)
    return cv2.addWeighted(windowed, 170, result, 85, 0, dtype=cv2.CV_8U)


def process(path):
    cv2.imwrite(os.path.join(sys.argv[2], f"{path.stem}.jpg"), enhance(tifffile.imread(path)))


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    cv2.setNumThreads(1)
    with ThreadPool() as threads:
        threads.map(process, sorted(Path(sys.argv[1]).glob("*.tif")), chunksize=1)
