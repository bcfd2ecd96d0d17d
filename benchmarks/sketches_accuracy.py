"""How well a model knows copies of its training images, by `xrayprep.copies.sketch`.

    python benchmarks/sketches_accuracy.py FOLDER... [--half 1] [--wheels 60 --size 512]

Two thirds of each set stand for the training images, either as they are or as `prepare` writes
them. The table gives the share of their copies that are known, and how many of the rest are too.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from copies_accuracy import Editor, folder_pictures, through_jpeg, wheel_pictures
from timing import print_table
from xrayprep.copies import Sketches, sketch
from xrayprep.enhancement import enhance_image

HEADER = ["Set", "Trained on", "JPEG", "Resized, flipped JPEG", "Enhanced or raw", "Others known"]


def rows(name, raw, editor, copies):
    enhanced = [through_jpeg(enhance_image(pixels), 95) for pixels in raw]
    count = 2 * len(raw) // 3
    for kind, own, other in (("enhanced", enhanced, raw), ("raw", raw, enhanced)):
        known = Sketches(map(sketch, own[:count]))
        chosen = editor.rng.permutation(count)[:copies]
        edits = (
            (editor.jpeg(own[at]) for at in chosen),
            (editor.jpeg(editor.turn(editor.resize(own[at]))) for at in chosen),
            (other[at] for at in chosen),
        )
        shares = (np.mean([sketch(copy) in known for copy in each]) for each in edits)
        false = sum(sketch(pixels) in known for pixels in own[count:])
        shown = (f"{share:.2f}" for share in shares)
        yield [name, f"{count} {kind}", *shown, f"{false} of {len(raw) - count}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path, help="sets of different pictures")
    parser.add_argument("--wheels", type=int, default=0, help="look-alike castings to add as a set")
    parser.add_argument("--size", type=int, default=512, help="their side")
    parser.add_argument("--copies", type=int, default=100, help="of each kind in each set")
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="0 to choose settings on, 1 to report on"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    editor, table = Editor(np.random.default_rng(options.seed)), []
    for folder in options.folders:
        table += rows(folder.name, folder_pictures(folder, options.half), editor, options.copies)
    if options.wheels:
        wheels = list(wheel_pictures(options.wheels, options.size, options.seed))
        table += rows(f"wheels of {options.size}", wheels, editor, options.copies)
    print_table(HEADER, table)


if __name__ == "__main__":
    main()
