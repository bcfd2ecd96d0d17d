"""Training runs for the benchmarks: each on one core, and none repeated once it is done."""

import json
import os
import subprocess
import sys
from pathlib import Path

_MAIN = "from xrayprep_cli.main import main; main()"


def xrayprep(*arguments):
    """Run a command on one thread, and return its JSON."""
    done = subprocess.run(
        [sys.executable, "-c", _MAIN, *map(str, arguments), "--json", "--workers", "1"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def trained(source, run: Path, *flags):
    """Return the summary of a run, which is made or resumed unless it has ended."""
    summary = run / "summary.json"
    if summary.exists():
        return json.loads(summary.read_bytes())
    return xrayprep("train", source, "-o", run, "--resume", "--allow-leaks", *flags)
