"""Findings as JUnit XML and as GitHub workflow commands."""

from __future__ import annotations

import os
from collections.abc import Sequence
from xml.etree import ElementTree

from xrayprep.findings import Finding, errors_in
from xrayprep.text import printable


def as_junit(findings: Sequence[Finding]) -> str:
    """Return a test suite in which each error is a failure and each warning a skipped case."""
    errors = len(errors_in(findings))
    counts = {
        "tests": len(findings) or 1,
        "failures": errors,
        "errors": 0,
        "skipped": len(findings) - errors,
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name="xrayprep validate"
    )
    for item in findings:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=item.code,
            name=printable(item.place),
            file=printable(item.path),
        )
        tag = "failure" if item.severity == "error" else "skipped"
        outcome = ElementTree.SubElement(case, tag, message=printable(item.message), type=item.code)
        outcome.text = printable(f"{item}. {item.fix}")
    if not findings:
        ElementTree.SubElement(suite, "testcase", classname="xrayprep", name="no findings")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True)
    return document.decode()


def as_github(findings: Sequence[Finding]) -> str:
    """Return one `::error` or `::warning` line per finding, for GitHub Actions to annotate."""
    lines = []
    for item in findings:
        file = _escaped(item.path.replace(os.sep, "/")).replace(":", "%3A").replace(",", "%2C")
        lines.append(
            f"::{item.severity} file={file},title={item.code}::{_escaped(f'{item}. {item.fix}')}"
        )
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
