"""Time whole commands side by side with other tools, and print the tables of docs/speed.md.

Name rows to time only those: `speed.py WORK labelme split`. Only the inputs of the chosen rows
are made. They take 3.3 GB in all, and stay in the work folder for the next run.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from timing import (
    HERE,
    Cost,
    claim,
    compile_sources,
    make_input,
    measure,
    ours,
    print_table,
    remove_output,
    script,
)

MOST_ROUNDS = 7
INPUTS = {
    "raw": ("wheels", 100),
    "jpeg": ("enhanced", Path("raw")),
    "polygons": ("polygons", Path("raw"), 10_000),
    "embedded": ("polygons", Path("raw"), 200, "embed"),
    "masks": ("masks", Path("jpeg")),
    "few-small": ("small", 2000),
    "small-masks": ("masks", Path("few-small")),
}
"""Each set's arguments for `inputs.py`. A path is another set."""

ALONE = {
    "prepare": ("prepare raw -o out", "prepare('raw', 'out')"),
    "enhance-python": ("enhance raw -o out", "enhance('raw', 'out')"),
    "augment-python": ("augment jpeg -o out", "augment('jpeg', 'out')"),
    "split": ("split raw -o out", "split('raw', 'out')"),
    "convert": ("convert jpeg -o out --to yolo", "convert('jpeg', 'out', to='yolo')"),
    "labelme-python": (
        "convert-labelme-to-coco polygons -o out.json",
        "convert_labelme_to_coco('polygons', 'out.json')",
    ),
    "validate-python": ("validate raw", "validate('raw')"),
    "stats": ("stats raw", "stats('raw')"),
    "report": ("stats jpeg --html out.html", "report('jpeg', 'out.html')"),
    "draw": ("draw jpeg -o out", "draw('jpeg', 'out')"),
    "simulate": ("simulate -o out --count 4", "simulate('out', count=4)"),
}
"""Command lines without a peer, each with the Python call that does the same."""


class Race(NamedTuple):
    """One piece of work, with our command line and the commands of the peers."""

    title: str
    line: str
    peers: dict[str, list[str]]
    floor: list[str] | None = None
    statuses: tuple[int, ...] = (0,)


def races(python):
    """Return the rows that have peers, by name."""

    def peer(*arguments):
        return script("peers.py", *arguments, python=python)

    def converting(title, source):
        peers = {
            "labelme2coco": peer("labelme2coco", source),
            "globox, boxes only": peer("globox", source),
        }
        line = f"convert-labelme-to-coco {source} -o out.json"
        return Race(title, line, peers, peer("floor", source, "*.json"))

    def from_masks(title, source):
        peers = {"supervision": peer("supervision", source)}
        line = f"convert {source} -o out --to coco"
        return Race(title, line, peers, peer("floor", source, "*", 1))

    def validating(title, source, statuses=(0,)):
        peers = {"CleanVision": peer("cleanvision", source)}
        return Race(title, f"validate {source}", peers, peer("floor", source, "*"), statuses)

    imports = "import cv2, tifffile, typer"
    importing = {f"`{imports}`": [sys.executable, "-c", imports]}
    return {
        "enhance": Race(
            "`enhance`, 100 images of 2048²",
            "enhance raw -o out",
            {"plain OpenCV": script("plain_opencv.py", "raw", "out")},
            peer("floor", "raw", "*.tif", 0.1),
        ),
        "labelme": converting("`convert-labelme-to-coco`, 10,000 files of 5 polygons", "polygons"),
        "embedded": converting("The same, 200 files that embed an 8 MB image", "embedded"),
        "masks": from_masks("`convert`, 100 masks of 2048² to COCO", "masks"),
        "small-masks": from_masks("The same, 2,000 of 64² with ten defects", "small-masks"),
        "augment": Race(
            "`augment`, 100 JPEGs of 2048², 2 copies",
            "augment jpeg -o out",
            {
                "Albumentations": peer("albumentations", "jpeg"),
                "JPEG coding alone": peer("jpeg_coding", "jpeg"),
            },
            peer("floor", "jpeg", "*", 1, 1, 1),
        ),
        "neu-det": validating("`validate`, NEU-DET", "neu-det", (0, 1)),  # It has leaks.
        "validate": validating("`validate`, 100 JPEGs of 2048²", "jpeg"),
        "help": Race("`--help`", "--help", importing),
        "one-image": Race(
            "`enhance`, one image of 2048²", "enhance raw/wheel_0001.tif -o out", importing
        ),
    }


def make_set(work, name):
    """Make a set of `INPUTS`, after those that it is made from."""
    for each in INPUTS[name]:
        if isinstance(each, Path):
            make_set(work, each.name)
    make_input(work, name, *(work / e if isinstance(e, Path) else e for e in INPUTS[name]))


def make_source(work, line):
    """Make the set that a command line reads, if it reads one."""
    for name in INPUTS.keys() & {word.partition("/")[0] for word in line.split()}:
        make_set(work, name)


def take_turns(commands, work, patience, statuses=(0,)):
    """Return median costs. Commands run in turn, each until it has had `patience` seconds."""
    runs = [[] for _ in commands]
    for _ in range(MOST_ROUNDS):
        for index, (command, costs) in enumerate(zip(commands, runs, strict=True)):
            if not costs or sum(cost.seconds for cost in costs) < patience:
                costs.append(measure(command, work, statuses if index == 0 else (0,)))
    return list(map(median_cost, runs))


def median_cost(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def race_rows(race, work, patience, clock):
    make_source(work, race.line)
    peers = race.peers.values()
    if race.floor:
        measure(race.floor, work)  # Brings the files into the page cache.
    measure(ours(race.line), work, race.statuses)  # And the libraries, most of which peers use too.
    costs = take_turns(
        [ours(race.line), *peers, *filter(None, [race.floor])], work, patience, race.statuses
    )
    own, *others = (getattr(cost, clock) for cost in costs)
    first = [race.title, f"{own:.2f}", f"{others[-1]:.2f}" if race.floor else ""]
    for name, theirs in zip(race.peers, others, strict=False):
        yield [*first, name, f"{theirs:.2f}", f"{theirs / own:.1f}×"]
        first = [""] * len(first)


def alone_row(line, call, work, patience, clock):
    make_source(work, line)
    commands = [ours(line), [sys.executable, "-c", f"import xrayprep; xrayprep.{call}"]]
    # A first run meets cold caches, and would count against whichever goes first.
    turns = min(MOST_ROUNDS, max(1, round(patience / measure(commands[0], work).seconds)))
    runs = [[measure(command, work) for command in commands] for _ in range(turns)]
    costs = [median_cost(each) for each in zip(*runs, strict=True)]
    seconds = (f"{getattr(cost, clock):.2f}" for cost in costs)
    return [f"`{line}`", *seconds, f"{costs[0].megabytes:.0f}"]


def install_peers(folder):
    """Return the Python of the peers' own environment, which is made on first use."""
    python = folder.absolute() / "bin" / "python"
    if not (folder / ".installed").exists():
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([*pip, "-r", HERE / "peers.txt"], check=True)
        # labelme2coco brings the OpenCV that needs libGL, in the same folder as this one.
        subprocess.run(
            [*pip, "--force-reinstall", "--no-deps", "opencv-python-headless"], check=True
        )
        (folder / ".installed").touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder for inputs and outputs")
    names = [*races(sys.executable), *ALONE]
    parser.add_argument("rows", nargs="*", help=f"by default, all of {', '.join(names)}")
    parser.add_argument("--peers", type=Path, help="their environment; by default WORK/peers")
    parser.add_argument("--neu-det", type=Path, help="a copy of NEU-DET, for its row")
    parser.add_argument("--patience", type=float, default=3, help="seconds of repeats per command")
    parser.add_argument("--cpu", action="store_true", help="give CPU time, for a busy machine")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"no row is named {', '.join(sorted(unknown))}")
    if "neu-det" in arguments.rows and not arguments.neu_det:
        parser.error("the row neu-det needs --neu-det")
    chosen = arguments.rows or [each for each in names if each != "neu-det" or arguments.neu_det]
    work, clock = claim(arguments.work), "cpu" if arguments.cpu else "seconds"
    compile_sources()
    if arguments.neu_det:
        (work / "neu-det").unlink(missing_ok=True)
        (work / "neu-det").symlink_to(arguments.neu_det.resolve())
    if raced := [name for name in chosen if name not in ALONE]:
        table = races(install_peers(arguments.peers or work / "peers"))
        print_table(
            ["Work", "Ours, s", "Floor, s", "Peer", "Its time, s", "Its time over ours"],
            [r for name in raced for r in race_rows(table[name], work, arguments.patience, clock)],
        )
    if alone := [ALONE[name] for name in chosen if name in ALONE]:
        print_table(
            ["Command", "CLI, s", "Python, s", "Peak MB"],
            [alone_row(*each, work, arguments.patience / 3, clock) for each in alone],
        )
    remove_output(work)


if __name__ == "__main__":
    main()
