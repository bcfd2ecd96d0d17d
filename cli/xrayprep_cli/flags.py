"""Converting plain values of flags without Typer, whose converter takes a fifth of a short run.

Typer loads pydantic for the first value that it converts, even for a default. Whatever is not
plainly right is still left to it, so its rules and its messages hold.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typer.core import TyperCommand, TyperGroup


class PlainCommand(TyperCommand):
    """A command that converts its flags' plain values itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse a command line, as Typer does."""
        _convert_plainly(self, ctx)
        return super().parse_args(ctx, args)


class PlainGroup(TyperGroup):
    """The same for the flags before the command's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse a command line, as Typer does."""
        _convert_plainly(self, ctx)
        return super().parse_args(ctx, args)


def _convert_plainly(command: Any, ctx: Any) -> None:
    for parameter in command.get_params(ctx):
        annotation = command.callback.__annotations__.get(parameter.name)
        parameter.process_value = functools.partial(_process_value, parameter, annotation)


def _process_value(parameter: Any, annotation: Any, ctx: Any, value: Any) -> Any:
    if parameter.is_eager:  # --help or --version
        if not value:
            return False
    elif get_origin(annotation) is Annotated and parameter.callback is None:
        with contextlib.suppress(ValueError):
            return _converted(value, *get_args(annotation))
    return type(parameter).process_value(parameter, ctx, value)


def _converted(value: Any, kind: Any, info: Any) -> Any:
    """Return a flag's text or default as its type, or raise `ValueError` if in doubt."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return None if value is None else _converted(value, arguments[0], info)
    if origin is list and value and isinstance(value, list | tuple):
        return [_converted(each, arguments[0], info) for each in value]
    if kind in (str, bool) and isinstance(value, kind):
        return value
    if origin is Literal and value in arguments:
        return value
    if kind is Path and isinstance(value, str) and _is_readable_or_new(value):
        return Path(value)
    if kind in (int, float) and isinstance(value, str | int | kind) and str(value).isascii():
        number = kind(value)
        if (info.min is None or number >= info.min) and (info.max is None or number <= info.max):
            return number
    raise ValueError


def _is_readable_or_new(path: str) -> bool:
    return os.access(path, os.R_OK) or not os.path.exists(path)
