"""Flags that are converted without Typer must come out as Typer has them."""

import pytest
from typer.main import get_command

from xrayprep_cli import flags
from xrayprep_cli.app import build_app
from xrayprep_cli.help import PAGES

TEXTS = (
    "3",
    "0",
    "-1",
    "101",
    "0.5",
    "1e2",
    "nan",
    " 7",
    "1_0",
    "٣",
    "",
    "coco",
    "val",
    ".",
    "a b",
)


def outcome(parameter, context, value):
    try:
        return repr(parameter.process_value(context, value))
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", PAGES)
def test_every_flag_converts_as_in_typer(name):
    ours, typers = (get_command(build_app([name])).commands[name] for _ in range(2))
    context = ours.context_class(ours)
    flags._convert_plainly(ours, context)
    for own, reference in zip(ours.params, typers.params, strict=True):
        texts = [[text, text] if own.multiple or own.nargs > 1 else text for text in TEXTS]
        for value in (None, own.default, *texts):
            assert outcome(own, context, value) == outcome(reference, context, value), own.name
