"""Writing results as files."""

from __future__ import annotations

import json
import os

import msgspec


def json_bytes(content: object) -> bytes:
    """Return indented JSON, in ASCII so that any file name survives."""
    return json.dumps(msgspec.to_builtins(content, enc_hook=os.fspath), indent=2).encode() + b"\n"
