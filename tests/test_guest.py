"""Importing or calling the library leaves the process as it was."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("guest")

SCRIPT = Path(__file__).with_name("guest.py")


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    """What each step of `guest.py` changed, in a process that nothing else has tuned."""
    environment = {
        name: os.environ[name]
        for name in os.environ
        if not name.startswith(("ORT_", "TORCHINDUCTOR_"))
    }
    done = subprocess.run(
        [sys.executable, SCRIPT],
        cwd=tmp_path_factory.mktemp("guest"),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_step_changes_a_setting(changes):
    assert {step: names for step, names in changes.items() if names and step != "cli"} == {}
    assert {"import", "prepare", "export", "train", "detect", "detect with onnx"} < set(changes)


def test_the_clis_tuning_would_be_noticed(changes):
    assert "collector" in changes["cli"]
    assert "allocator" in changes["cli"] or sys.platform != "linux"
