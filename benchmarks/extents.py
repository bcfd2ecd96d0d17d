"""How often a defect that a model found passes, though it is over its limit.

    python benchmarks/extents.py WEIGHTS IMAGES

Defects of known shape are planted into every other raw image. Each that is found is judged under a
limit that it is 25% over, and under one of 1.5 times its size.
"""

import sys
from collections import Counter

import xrayprep
from timing import print_table
from xrayprep_detector import Detector, Limits, Planting
from xrayprep_detector.measures import label_region, measure

LONGEST = {"crack": 140, "shrinkage": 50, "pore": 50}
CASES = [(share, exact) for share in (0.8, 1.5) for exact in (True, False)]


def found(detector, frames, kind):
    """Yield the true measures of each defect that is found, its detections and its frame."""
    planting = Planting(sizes=(10, LONGEST[kind]), contrast=(5, 9), kinds=(kind,))
    for number, frame in enumerate(frames):
        copies = planting.copies(frame, None, negative=False, number=number, frames=500, seed=0)
        pixels, labels = next(copies)
        detections = detector.detect(pixels)
        for region in map(label_region, labels):
            if own := [each for each in detections if each.region.intersects(region)]:
                yield measure(region), own, pixels


def main(weights, images):
    detector, passed = Detector.load(weights), Counter()
    paths = sorted(each.path for each in xrayprep.load(images).samples)[::2]
    frames = [xrayprep.read_image(each, grey=True).pixels for each in paths]
    defects = [each for kind in LONGEST for each in found(detector, frames, kind)]
    for truth, own, pixels in defects:
        for name in ("length", "diameter"):
            for share, exact in CASES:
                limits = Limits(**{f"max_{name}": f"{share * getattr(truth, name):.2f}px"})
                verdict = limits.assess(own, pixels, None, exact=exact).verdict
                passed[name, share, exact] += verdict.result == "pass"
    print_table(
        [f"Passed, of {len(defects)}", "Over, by outline", "Over", "Within, by outline", "Within"],
        [[name, *(str(passed[name, *each]) for each in CASES)] for name in ("length", "diameter")],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
