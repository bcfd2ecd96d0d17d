"""Follows a page of the manual as a reader would, block by block, in the working folder.

A `sh` block is run, a `python` block is executed, and a block with a `title` is saved under that
name. A command must exit 0, or N if it ends with `# exits N`, or as its worst verdict says.

Three things differ from the page. Nothing is installed. `labelme FOLDER` opens no window, but marks
the first image as checked. And so that training takes seconds, `--time 3m` is one epoch and a
`--count` in the hundreds is 12.
"""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from xrayprep_cli.main import run

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"

_SHORTER = {r"--time 3m": "--epochs 1", r"--count \d00\b": "--count 12"}
_STATUS = {"pass": 0, "reject": 1, "undecided": 2}


def blocks(page):
    """Return the language, title and text of each fenced block."""
    text = Path(DOCS, page).read_text(encoding="utf-8")
    return re.findall(r'(?ms)^```(\w*)(?: title="(.*?)")?\n(.*?)^```$', text)


def commands(block):
    """Return a shell block's commands, each on one line."""
    return [line for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def follow(page):
    """Do what a page says, and yield each command with its standard output once it has run."""
    for language, title, text in blocks(page):
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page, "exec"), {})
        elif language == "sh":
            for command in commands(text):
                if command.startswith("labelme "):
                    _clear_tick(min(Path(command.split()[1]).glob("*.json")))
                elif not command.startswith("pip "):
                    yield command, _checked(command)


def _clear_tick(path):
    labels = json.loads(path.read_text(encoding="utf-8"))
    labels["flags"]["model-labelled"] = False
    path.write_text(json.dumps(labels), encoding="utf-8")


def _checked(command):
    for pattern, shorter in _SHORTER.items():
        command = re.sub(pattern, shorter, command)
    status, output = _run(command)
    expected = int(stated[1]) if (stated := re.search(r"# exits (\d)", command)) else 0
    if "--limits" in command:
        lines = [json.loads(line) for line in output.splitlines()]
        assert all("detections" in line for line in lines if "path" in line), output
        expected = max(_STATUS[line["verdict"]] for line in lines if "verdict" in line)
    assert status == expected, f"{command}\n{output}"
    return output


def _run(command):
    # A plain command runs in this process, which then imports torch only once.
    if command.startswith("xrayprep ") and not re.search(r"[|<>*$]", re.sub("'.*?'", "", command)):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return run(shlex.split(command, comments=True)[1:]), output.getvalue()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    return done.returncode, done.stdout
