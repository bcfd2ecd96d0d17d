"""Time whole commands side by side with other tools, and print the tables of docs/speed.md.

The inputs take 3.3 GB and stay in the work folder for the next run.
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
ALONE = {
    "prepare raw -o out": "prepare('raw', 'out')",
    "enhance raw -o out": "enhance('raw', 'out')",
    "augment jpeg -o out": "augment('jpeg', 'out')",
    "split raw -o out": "split('raw', 'out')",
    "convert jpeg -o out --to yolo": "convert('jpeg', 'out', to='yolo')",
    "convert-labelme-to-coco raw -o out.json": "convert_labelme_to_coco('raw', 'out.json')",
    "validate raw": "validate('raw')",
    "stats raw": "stats('raw')",
    "stats jpeg --html out.html": "report('jpeg', 'out.html')",
    "draw jpeg -o out": "draw('jpeg', 'out')",
    "simulate -o out --count 4": "simulate('out', count=4)",
}


class Race(NamedTuple):
    """One piece of work, with our command and those of the peers."""

    title: str
    command: list[str]
    peers: dict[str, list[str]]
    floor: list[str] | None = None
    statuses: tuple[int, ...] = (0,)


def races(python, neu_det):
    def peer(*arguments):
        return script("peers.py", *arguments, python=python)

    def converting(title, source):
        peers = {
            "labelme2coco": peer("labelme2coco", source),
            "globox, boxes only": peer("globox", source),
        }
        command = ours(f"convert-labelme-to-coco {source} -o out.json")
        return Race(title, command, peers, peer("floor", source, "*.json"))

    def validating(title, source, statuses):
        peers = {"CleanVision": peer("cleanvision", source)}
        command = [*ours("validate"), str(source)]
        return Race(title, command, peers, peer("floor", source, "*"), statuses=statuses)

    yield Race(
        "`enhance`, 100 images of 2048²",
        ours("enhance raw -o out"),
        {"plain OpenCV": script("plain_opencv.py", "raw", "out")},
        peer("floor", "raw", "*.tif", 0.1),
    )
    yield converting("`convert-labelme-to-coco`, 2,318 files of 5 polygons", "polygons")
    yield converting("The same, 200 files that embed an 8 MB image", "embedded")
    yield Race(
        "`augment`, 100 JPEGs of 2048², 2 copies",
        ours("augment jpeg -o out"),
        {
            "Albumentations": peer("albumentations", "jpeg"),
            "JPEG coding alone": peer("jpeg_coding", "jpeg"),
        },
        peer("floor", "jpeg", "*", 1, 1, 1),
    )
    if neu_det:  # It has leaks, so the gate fails.
        yield validating("`validate`, NEU-DET", neu_det.resolve(), (0, 1))
    yield validating("`validate`, 100 JPEGs of 2048²", "jpeg", (0,))
    imports = [sys.executable, "-c", "import cv2, tifffile, typer"]
    for title, line in (
        ("`--help`", "--help"),
        ("`enhance`, one image of 2048²", "enhance raw/wheel_0001.tif -o out"),
    ):
        yield Race(title, ours(line), {f"`{imports[2]}`": imports})


def take_turns(commands, work, patience, statuses=(0,)):
    """Return median costs. Commands run in turn, each until it has had `patience` seconds."""
    runs = [[] for _ in commands]
    for _ in range(MOST_ROUNDS):
        for index, (command, costs) in enumerate(zip(commands, runs, strict=True)):
            if not costs or sum(cost.seconds for cost in costs) < patience:
                costs.append(measure(command, work, statuses if index == 0 else (0,)))
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in runs]


def race_rows(race, work, patience, clock):
    peers = race.peers.values()
    if race.floor:
        measure(race.floor, work)  # Brings the files into the page cache.
    costs = take_turns(
        [race.command, *peers, *filter(None, [race.floor])], work, patience, race.statuses
    )
    own, *others = (getattr(cost, clock) for cost in costs)
    first = [race.title, f"{own:.2f}", f"{others[-1]:.2f}" if race.floor else ""]
    for name, theirs in zip(race.peers, others, strict=False):
        yield [*first, name, f"{theirs:.2f}", f"{theirs / own:.1f}×"]
        first = [""] * len(first)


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
    parser.add_argument("--peers", type=Path, help="their environment; by default WORK/peers")
    parser.add_argument("--neu-det", type=Path, help="a copy of NEU-DET, for its row")
    parser.add_argument("--only", default="", help="time only the rows that hold this text")
    parser.add_argument("--patience", type=float, default=3, help="seconds of repeats per command")
    parser.add_argument("--cpu", action="store_true", help="give CPU time, for a busy machine")
    arguments = parser.parse_args()
    work, clock = claim(arguments.work), "cpu" if arguments.cpu else "seconds"
    python = install_peers(arguments.peers or work / "peers")
    compile_sources()
    make_input(work, "raw", "wheels", 100)
    make_input(work, "jpeg", "enhanced", work / "raw")
    make_input(work, "polygons", "polygons", work / "raw", 2318)
    make_input(work, "embedded", "polygons", work / "raw", 200, "embed")

    rows = [
        row
        for race in races(python, arguments.neu_det)
        if arguments.only in race.title
        for row in race_rows(race, work, arguments.patience, clock)
    ]
    print_table(["Work", "Ours, s", "Floor, s", "Peer", "Its time, s", "Its time over ours"], rows)
    rows = []
    for line, call in ALONE.items():
        if arguments.only in line:
            commands = [ours(line), [sys.executable, "-c", f"import xrayprep; xrayprep.{call}"]]
            costs = take_turns(commands, work, arguments.patience / 3)
            seconds = (f"{getattr(cost, clock):.2f}" for cost in costs)
            rows.append([f"`{line}`", *seconds, f"{costs[0].megabytes:.0f}"])
    print_table(["Command", "CLI, s", "Python, s", "Peak MB"], rows)
    remove_output(work)


if __name__ == "__main__":
    main()
