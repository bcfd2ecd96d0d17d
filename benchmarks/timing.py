"""Timing whole processes, for `speed.py` and `scale.py`."""

import compileall
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
OFFLINE = {"NO_ALBUMENTATIONS_UPDATE": "1", "YOLO_OFFLINE": "1"}


class Cost(NamedTuple):
    """Seconds on the clock and on all cores, and the peak memory of the largest process."""

    seconds: float
    cpu: float
    megabytes: float


def ours(line):
    """Return an xrayprep command line as arguments."""
    return [str(Path(sys.executable).with_name("xrayprep")), *line.split()]


def script(name, *arguments, python=sys.executable):
    """Return the arguments that run a script of this folder."""
    return [str(python), str(HERE / name), *map(str, arguments)]


def compile_sources():
    """Byte-compile what the commands import, as an installation does."""
    for name in ("xrayprep", "xrayprep_cli", "msgspec", "filelock", "simplejpeg", "xxhash"):
        for folder in importlib.util.find_spec(name).submodule_search_locations:
            compileall.compile_dir(folder, quiet=2)


def claim(work):
    """Return the work folder, refusing one with other files: sets in it are deleted by name."""
    mark = work / ".xrayprep-benchmarks"
    work.mkdir(parents=True, exist_ok=True)
    if not mark.exists() and any(work.iterdir()):
        sys.exit(f"{work} is not empty; name a new folder")
    mark.touch()
    return work.resolve()


def make_input(work, name, *arguments):
    """Have `inputs.py` make a set, unless it is there. This process stays small that way."""
    done, recipe = work / f".{name}.done", " ".join(map(str, arguments))
    if not (done.exists() and done.read_text() == recipe):
        print(f"making {work / name}", file=sys.stderr)
        remove_input(work, name)
        subprocess.run(script("inputs.py", work / name, *arguments), check=True)
        os.sync()
        done.write_text(recipe)


def remove_input(work, name):
    (work / f".{name}.done").unlink(missing_ok=True)
    shutil.rmtree(work / name, ignore_errors=True)
    remove_output(work)


def remove_output(work):
    shutil.rmtree(work / "out", ignore_errors=True)
    for path in work.glob("out.*"):
        path.unlink()


def measure(command, work, statuses=(0,)):
    """Run a command in the work folder, without an earlier `out`, and return its cost."""
    remove_output(work)
    environment = os.environ | OFFLINE
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=work, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in statuses:
            log.seek(0)
            sys.exit(f"failed: {' '.join(command)}\n{log.read()[-2000:].decode(errors='replace')}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit)


def print_table(header, rows):
    """Print Markdown, with all but the first column aligned to the right."""
    for cells in itertools.chain([header, ["---", *["--:"] * (len(header) - 1)]], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
