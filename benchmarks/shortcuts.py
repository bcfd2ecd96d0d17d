"""Time whole commands with and without the hand-written short cuts.

A short cut stays while it saves a tenth of some command. Times are CPU seconds.

Usage: python benchmarks/shortcuts.py FOLDER
"""

import statistics
import sys
from pathlib import Path

from timing import claim, compile_sources, make_input, measure, print_table, remove_output

ROUNDS = 5
MAIN = "from xrayprep_cli.main import main; main()"
WITHOUT = {
    "`plain_tiff`": "from xrayprep.images import decoding; decoding._MODULES['tiff'] = 'tiff'",
    "`common._plain_jpeg`": (
        "from xrayprep.images import common; common._plain_jpeg = lambda file: None"
    ),
    "`common._plain_png`": "from xrayprep.images import common; common._plain_png = lambda _: None",
    "`flags`": "from xrayprep_cli import flags; flags._convert_plainly = lambda *_: None",
    "`writer._colour_png`": (
        "from xrayprep.images import writer; "
        "writer._colour_png = lambda pixels: writer._opencv('.png', pixels)"
    ),
}
COMMANDS = (
    ("`plain_tiff`", "convert-labelme-to-coco polygons -o out.json"),
    ("`common._plain_jpeg`", "convert-labelme-to-coco small-jpegs -o out.json"),
    ("`common._plain_jpeg`", "stats bare-jpegs"),
    ("`common._plain_png`", "stats small"),
    ("`flags`", "stats wheels"),
    ("`writer._colour_png`", "draw wheels -o out"),
)


def row(shortcut, line, work):
    # Both start alike, so that the patch's own imports do not count.
    patch = WITHOUT[shortcut]
    programs = (f"{patch.partition(';')[0]}; {MAIN}", f"{patch}; {MAIN}")
    rounds = [
        [measure([sys.executable, "-c", each, *line.split()], work).cpu for each in programs]
        for _ in range(ROUNDS)
    ]
    kept, dropped = map(statistics.median, zip(*rounds, strict=True))
    return [shortcut, f"`{line}`", f"{kept:.2f}", f"{dropped:.2f}", f"{1 - kept / dropped:.0%}"]


def main(folder):
    work = claim(Path(folder))
    compile_sources()
    make_input(work, "wheels", "wheels", 12)
    make_input(work, "polygons", "polygons", work / "wheels", 2318)
    make_input(work, "small", "small", 2000)
    make_input(work, "small-jpegs", "enhanced", work / "small")
    make_input(work, "bare-jpegs", "unlabelled", work / "small-jpegs")
    rows = (row(shortcut, line, work) for shortcut, line in COMMANDS)
    print_table(["Short cut", "Command", "With", "Without", "Saved"], rows)
    remove_output(work)


if __name__ == "__main__":
    main(sys.argv[1])
