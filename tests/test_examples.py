import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, folder):
    program = sys.executable if name.endswith(".py") else "bash"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    return subprocess.run([program, EXAMPLES / name, folder], env=environment).returncode


@pytest.mark.parametrize(
    ("name", "made"),
    [
        ("prepare_dataset.py", "dataset/annotations/instances_test.json"),
        ("before_after.py", "before-after.jpg"),
        ("pipeline.sh", "dataset/data.yaml"),
    ],
)
def test_the_example_runs(tmp_path, name, made):
    assert run_example(name, tmp_path) == 0
    assert (tmp_path / made).stat().st_size


def test_the_notebook_runs_and_shows_pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "explore.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    for cell in cells:
        cell.source = cell.source.replace("epochs=20", "epochs=1")
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    results = [out.data for cell in cells for out in cell.outputs if "data" in out]
    assert len(results) == len(cells)
    assert all(len(each["text/plain"]) < 2000 for each in results)
    assert sum("<img" in each.get("text/html", "") for each in results) == 2  # The datasets.
    assert sum("image/png" in each for each in results) == 2  # The sample and the detections.
