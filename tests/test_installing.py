"""What an installed copy says when it lacks an extra, and what the ready-made gates install."""

import json
import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from xrayprep.errors import install_advice

ROOT = Path(__file__).parents[1]
IN_THE_FOLDER = '".[onnx]" in the source folder'
WHEEL = "file:///opt/my%20wheels/xrayprep-0.2.0-py3-none-any.whl"


@pytest.mark.parametrize(
    ("origin", "advice"),
    [
        (
            {"url": "https://example.com/x.git", "vcs_info": {"vcs": "git", "commit_id": "4f2a"}},
            '"xrayprep[onnx] @ git+https://example.com/x.git@4f2a"',
        ),
        ({"url": WHEEL, "archive_info": {}}, f'"xrayprep[onnx] @ {WHEEL}"'),
        ({"url": "file:///src/xrayprep", "dir_info": {}}, IN_THE_FOLDER),
        (None, IN_THE_FOLDER),
    ],
)
def test_an_extra_comes_from_where_the_package_came(tmp_path, monkeypatch, origin, advice):
    info = tmp_path / "xrayprep-0.2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: xrayprep\nVersion: 0.2.0\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert install_advice("onnx") == f"run pip install {advice}"


def test_a_copy_that_was_never_installed_names_its_folder(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert install_advice("onnx") == f"run pip install {IN_THE_FOLDER}"


def test_the_hook_and_the_workflow_install_the_dicom_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "dicom" in project["optional-dependencies"]
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert hook["additional_dependencies"] == [".[dicom]"]
    workflow = yaml.safe_load((ROOT / "examples/github-workflow.yml").read_text())
    lines = [shlex.split(step.get("run", "")) for step in workflow["jobs"]["validate"]["steps"]]
    assert ["pip", "install", "xrayprep[dicom] @ $XRAYPREP_URL"] in lines
