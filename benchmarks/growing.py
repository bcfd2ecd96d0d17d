"""Time `prepare` of a new batch, alone and into a large dataset, and print docs/speed.md's table.

The dataset is made once and stays in the work folder. For 2,300 wheels that takes some minutes
and 14 GB, of which 6 GB stay. Each timed run gets a copy of it, made of hard links.

Its wheels are 100 that were exposed again and again. One batch is of other wheels. The other is of
further exposures of the same ones, a hard case: each looks like a copy, and has to be compared.
"""

import argparse
import json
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


def other_wheels(home, count):
    """Simulate 16-bit wheels that the dataset has not seen, and that pass for real ones."""
    if not (home / "others").exists():
        measure(ours(f"simulate -o simulated --count {count} --seed 1"), home)
        (home / "simulated/xrayprep-manifest.jsonl").unlink()
        for path in (home / "simulated").glob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"flags": {}}))
        (home / "simulated").rename(home / "others")
    return "others"


def timed(home, batch, *, grown):
    if grown:
        shutil.copytree(home / "base", home / "data", copy_function=os.link)
    try:
        return measure(ours(f"prepare {batch} -o data"), home)
    finally:
        shutil.rmtree(home / "data")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder for inputs and outputs")
    parser.add_argument("--source", type=Path, help="images with a label file each, not wheels")
    parser.add_argument("--old", type=int, default=2300, help="8-bit wheels of 2048² to start with")
    parser.add_argument("--new", type=int, default=100, help="images to add")
    parser.add_argument("--same", action="store_true", help="add exposures of the same wheels")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each; the median is shown")
    arguments = parser.parse_args()
    compile_sources()
    home = build(claim(arguments.work), arguments)
    batch = "new" if arguments.source or arguments.same else other_wheels(home, arguments.new)
    rounds = [
        [timed(home, batch, grown=each) for each in (False, True)] for _ in range(arguments.rounds)
    ]
    rows = []
    for title, at in (("Seconds", 0), ("CPU seconds", 1), ("Peak MB", 2)):
        alone, grown = (statistics.median(pair[side][at] for pair in rounds) for side in (0, 1))
        rows.append([title, f"{alone:.2f}", f"{grown:.2f}", f"{grown / alone:.2f}×"])
    old = int((home / "done").read_text())
    print_table([f"{arguments.new} images", "Alone", f"Into {old:,}", "Ratio"], rows)


if __name__ == "__main__":
    main()
