import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, folder, **settings):
    program = sys.executable if name.endswith(".py") else "bash"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | settings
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


def test_the_inspection_line_judges_every_part_with_the_exported_model(tmp_path):
    status = run_example(
        "inspection_line.sh",
        tmp_path,
        COUNT="40",
        WHEELS="--size 96 --defect-size 10 14 --contrast 30 40",
        TRAINING="--model lmhd-n --epochs 8 --batch 4 --device cpu",
        RECALL="0.2",
        OMP_NUM_THREADS="1",
    )
    val, test = (
        json.loads((tmp_path / name).read_text()) for name in ("val.json", "report/evaluation.json")
    )
    assert (val["split"], test["split"], test["threshold"]) == ("val", "test", val["threshold"])
    assert val["recall"] > 0 and "onnx" in test["engine"].lower()

    parts = [json.loads(line) for line in (tmp_path / "verdicts.jsonl").read_text().splitlines()]
    assert [tmp_path / part["path"] for part in parts] == sorted(tmp_path.glob("today/*.tif"))
    for part in parts:
        found = [(each["label"], max(each["bbox"][2:]) * 0.4) for each in part["detections"]]
        counted = [(label, size) for label, size in found if label != "pore" or size >= 0.5]
        bad = len(counted) > 3 or any(label != "pore" or size > 2 for label, size in counted)
        assert part["verdict"] == ("reject" if bad else "pass")
    assert status == any(part["verdict"] == "reject" for part in parts)
    with open(tmp_path / "inspected/detections.csv", newline="") as file:
        assert len({row["path"] for row in csv.DictReader(file)}) == 10
