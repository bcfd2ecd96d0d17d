"""When portable work goes to processes."""

import subprocess
import sys

import pytest

SCRIPT = """
import os
from xrayprep.parallel import Runner

for count, side in ((8, 2048), (32, 2048), (32, 200), (200, 200)):
    runner = Runner(2, portable=True, pixels=side**2)
    print(set(runner.map("step", lambda _: os.getpid(), range(count))) != {os.getpid()})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_fewer_large_images_than_small_ones_are_worth_processes():
    # A process of its own, since one that runs other threads never forks.
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True", "False", "True"], done.stderr
