"""Write every command's `--help` as Markdown, for docs/cli.md to include.

Usage: python tools/cli_reference.py FILE
"""

import sys
from pathlib import Path

from typer.testing import CliRunner

from xrayprep_cli.app import build_app
from xrayprep_cli.help import PAGES

sections = []
for name in ("", *PAGES):
    arguments = [*name.split(), "--help"]
    result = CliRunner().invoke(
        build_app(), arguments, catch_exceptions=False, prog_name="xrayprep"
    )
    sections.append(f"## {name or 'xrayprep'}\n\n```text\n{result.stdout}```\n")
path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
path.write_text("\n".join(sections), encoding="utf-8")
