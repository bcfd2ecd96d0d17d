"""Time `prepare` of a new batch, alone and into a large dataset, and print docs/speed.md's table.

The dataset is made once and stays in the work folder. For 2,300 wheels that takes some minutes
and 13 GB, of which 3 GB stay. Each timed run gets a copy of it, made of hard links.
"""

import argparse
import os
import random
import shutil
import statistics
from pathlib import Path

from timing import claim, compile_sources, make_input, measure, ours, print_table, remove_input


def deal(source, home, count, place):
    """Put `count` random images of a source into `new` and the rest into `old`, with labels."""
    files = [path for path in source.rglob("*") if path.is_file()]
    new = set(random.Random(0).sample(sorted({path.stem for path in files}), count))
    for name in ("old", "new"):
        (home / name).mkdir(parents=True)
    for path in files:
        place(path, home / ("new" if path.stem in new else "old") / path.name)


def build(work, arguments):
    """Return a folder with the batch in `new`, and the prepared rest in `base`."""
    name = arguments.source.name if arguments.source else arguments.old
    home = work / f"growing-{name}-{arguments.new}"
    if (home / "done").exists():
        return home
    shutil.rmtree(home, ignore_errors=True)
    if arguments.source:
        deal(arguments.source, home, arguments.new, shutil.copyfile)
    else:
        make_input(work, "raw", "wheels", 100)
        make_input(work, "growing", "exposures", work / "raw", arguments.old + arguments.new, 8)
        deal(work / "growing", home, arguments.new, os.rename)
        remove_input(work, "growing")
    measure(ours("prepare old -o base"), home)
    count = len({path.stem for path in (home / "old").iterdir()})
    shutil.rmtree(home / "old")
    (home / "done").write_text(str(count))
    return home


def timed(home, *, grown):
    if grown:
        shutil.copytree(home / "base", home / "data", copy_function=os.link)
    try:
        return measure(ours("prepare new -o data"), home)
    finally:
        shutil.rmtree(home / "data")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder for inputs and outputs")
    parser.add_argument("--source", type=Path, help="images with a label file each, not wheels")
    parser.add_argument("--old", type=int, default=2300, help="8-bit wheels of 2048² to start with")
    parser.add_argument("--new", type=int, default=100, help="images to add")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each; the median is shown")
    arguments = parser.parse_args()
    compile_sources()
    home = build(claim(arguments.work), arguments)
    rounds = [[timed(home, grown=each) for each in (False, True)] for _ in range(arguments.rounds)]
    rows = []
    for title, at in (("Seconds", 0), ("CPU seconds", 1), ("Peak MB", 2)):
        alone, grown = (statistics.median(pair[side][at] for pair in rounds) for side in (0, 1))
        rows.append([title, f"{alone:.2f}", f"{grown:.2f}", f"{grown / alone:.2f}×"])
    old = int((home / "done").read_text())
    print_table([f"{arguments.new} images", "Alone", f"Into {old:,}", "Ratio"], rows)


if __name__ == "__main__":
    main()
