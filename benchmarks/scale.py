"""Run commands on large sets and on a tenth of each, and print the tables of docs/speed.md.

Each set is deleted after use. The largest needs 25 GB with its output, or 15 GB with --bits 8.
"""

import argparse
from pathlib import Path

from timing import claim, compile_sources, make_input, measure, ours, print_table, remove_input

SMALL_COMMANDS = {
    "stats": "stats {}",
    "convert": "convert {} -o out --to coco",
    "validate": "validate {}",
    "split": "split {} -o out",
}


def print_growth(work, name, count, lines):
    def row(line):
        tenth, whole = (measure(ours(line.format(source)), work) for source in (f"{name}/0", name))
        figures = (f"{tenth.cpu:.1f}", f"{whole.cpu:.1f}", f"{whole.cpu / tenth.cpu:.1f}×")
        memory = (f"{cost.megabytes:,.0f}" for cost in (tenth, whole))
        return [f"`{line.split()[0]}`", *figures, *memory]

    sizes = f"{-(-count // 10):,}", f"{count:,}"
    header = ["Command", *(f"CPU s, {n}" for n in sizes), "Growth", *(f"MB, {n}" for n in sizes)]
    print_table(header, map(row, lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder for inputs and outputs")
    parser.add_argument("--small", type=int, default=100_000, help="64×64 images; 0 for none")
    parser.add_argument(
        "--commands", nargs="+", choices=SMALL_COMMANDS, default=SMALL_COMMANDS, help="for those"
    )
    parser.add_argument("--keep", action="store_true", help="keep those for the next run")
    parser.add_argument("--wheels", type=int, default=2318, help="2048×2048 images; 0 for none")
    parser.add_argument("--bits", choices=("8", "16"), default="16", help="the depth of those")
    parser.add_argument("--side", type=int, default=16_000, help="of one huge image; 0 for none")
    arguments = parser.parse_args()
    work = claim(arguments.work)
    compile_sources()
    if count := arguments.small:
        make_input(work, "small", "small", count)
        print_growth(work, "small", count, [SMALL_COMMANDS[name] for name in arguments.commands])
        if not arguments.keep:
            remove_input(work, "small")
    if arguments.wheels or arguments.side:
        make_input(work, "raw", "wheels", 100)
    if count := arguments.wheels:
        make_input(work, "exposures", "exposures", work / "raw", count, arguments.bits)
        print_growth(work, "exposures", count, ["prepare {} -o out"])
        remove_input(work, "exposures")
    if side := arguments.side:
        make_input(work, "huge", "huge", work / "raw", side)
        cost = measure(ours("enhance huge -o out"), work)
        row = [f"`enhance`, {side:,}×{side:,}", f"{cost.cpu:.1f}", f"{cost.megabytes:,.0f}"]
        print_table(["Command", "CPU s", "MB"], [row])
        remove_input(work, "huge")


if __name__ == "__main__":
    main()
