import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "made"),
    [
        ("prepare_dataset.py", "dataset/annotations/instances_test.json"),
        ("before_after.py", "before-after.jpg"),
        ("pipeline.sh", "dataset/data.yaml"),
    ],
)
def test_the_example_runs(tmp_path, name, made):
    program = sys.executable if name.endswith(".py") else "bash"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        [program, EXAMPLES / name, tmp_path], check=True, env=os.environ | {"PATH": path}
    )
    assert (tmp_path / made).stat().st_size
