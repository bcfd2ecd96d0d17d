"""Time whole commands with forked workers, and with the threads that would take their place.

Forking stays while it saves a tenth of some command. Times are wall seconds, so run this on an
idle machine with two cores or more.

Usage: python benchmarks/workers.py FOLDER
"""

import statistics
import sys
from pathlib import Path

from timing import claim, compile_sources, make_input, measure, print_table, remove_output

ROUNDS = 3
FORKS = "from xrayprep.parallel import processes"
THREADS = f"{FORKS}; processes.fork_pool = lambda work, workers: None"
MAIN = "from xrayprep_cli.main import main; main()"
COMMANDS = ("validate small", "enhance small -o out", "enhance wheels -o out")


def row(line, work):
    programs = [[sys.executable, "-c", f"{start}; {MAIN}"] for start in (FORKS, THREADS)]
    rounds = [
        [measure([*each, *line.split()], work).seconds for each in programs] for _ in range(ROUNDS)
    ]
    forked, threaded = map(statistics.median, zip(*rounds, strict=True))
    return [f"`{line}`", f"{forked:.2f}", f"{threaded:.2f}", f"{1 - forked / threaded:.0%}"]


def main(folder):
    work = claim(Path(folder))
    compile_sources()
    make_input(work, "small", "small", 2000)
    make_input(work, "wheels", "wheels", 100)
    print_table(["Command", "Forked", "Threads", "Saved"], (row(each, work) for each in COMMANDS))
    remove_output(work)


if __name__ == "__main__":
    main(sys.argv[1])
