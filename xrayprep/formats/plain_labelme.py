"""The usual LabelMe file: polygons and rectangles, with nothing to carry along.

Such files are decoded in one call each and checked many at once, on several processes if there
are enough. Any file that holds something else or something wrong is left to `labelme`.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from xrayprep.dataset.packed import PackedDefects, pack
from xrayprep.errors import FileError
from xrayprep.formats.entries import LoadContext
from xrayprep.formats.origin import Origin
from xrayprep.images.header import Header
from xrayprep.text import read_text

_IMAGE_DATA = re.compile(rb'"imageData"\s*:\s*"[^"]')
_FILES_AT_ONCE = 128
_FILES_PER_WORKER = 1000
"""Starting a process for fewer would take longer than reading them."""

_CHARACTERS_AT_ONCE = 2**21
_LONGEST_KEPT = 2**17


class File(msgspec.Struct, rename="camel"):
    """The keys of a LabelMe file that we use."""

    shapes: list[Any]
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_data: str | None = None
    image_width: int | None = None
    image_height: int | None = None
    xrayprep: Origin = Origin()


class _PlainShape(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    label: str
    points: list[tuple[float, float]]
    shape_type: Literal["polygon", "rectangle"] = "polygon"
    description: Literal["", None] = None
    flags: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None
    group_id: None = None
    mask: None = None


class _PlainFile(File, forbid_unknown_fields=True):
    shapes: list[_PlainShape]
    flags: dict[str, bool] | None = None
    version: str | None = None


_DECODER = msgspec.json.Decoder(_PlainFile)


class Plain(msgspec.Struct, gc=False):
    """A plain file.

    Attributes:
        file: Its keys, without the shapes.
        defects: Its shapes, if it has any.
        image: The listed image beside it that it names, if that has a `header`.
        header: That image's.
    """

    file: File
    defects: PackedDefects | None = None
    image: str = ""
    header: Header | None = None


def abridged(path: Path, context: LoadContext) -> str:
    """Return a file less most of its embedded image: nearly all its bytes, and rarely needed."""
    return read_text(path, context.options.encoding, abridge=_IMAGE_DATA)


def read_plain(paths: Sequence[Path], context: LoadContext) -> Iterator[Plain | str]:
    """Yield each file if it is plain. Of another, yield its abridged text, or an empty one."""
    batches = [paths[at : at + _FILES_AT_ONCE] for at in range(0, len(paths), _FILES_AT_ONCE)]
    work = functools.partial(_read_batch, context, context.listed)
    results: Iterator[list[Plain | str]] = map(work, batches)
    if context.workers != 1 and (most := len(paths) // _FILES_PER_WORKER) > 1:
        from xrayprep.parallel.resources import default_workers
        from xrayprep.parallel.runner import map_forked

        results = map_forked(work, batches, min(most, context.workers or default_workers()))
    for batch in results:
        yield from batch


def _read_batch(
    context: LoadContext, images: Container[str], paths: Sequence[Path]
) -> list[Plain | str]:
    results: list[Plain | str] = []
    waiting: dict[int, Plain] = {}
    size, last = 0, None
    for path in paths:
        text = ""
        try:
            file = _DECODER.decode(text := abridged(path, context))
        except (FileError, msgspec.DecodeError, RecursionError, UnicodeError):
            file = None
        if file is None or not all(map(_is_whole, file.shapes)):
            results.append(text if len(text) < _LONGEST_KEPT else "")
            continue
        file.image_data = file.image_data and file.image_data[0]
        plain = Plain(file)
        image = f"{str(path).rpartition(os.sep)[0]}{os.sep}{file.image_path or ''}"
        if image in images:
            try:
                header = context.options.header(image)
            except FileError:
                pass  # It is reported when its sample is made.
            else:  # A series of images shares one header.
                plain.image, plain.header = image, (last := last if header == last else header)
        if file.shapes:
            waiting[len(results)] = plain
        results.append(plain)
        if (size := size + len(text)) > _CHARACTERS_AT_ONCE:
            _pack(waiting, results)
            size, waiting = 0, {}
    _pack(waiting, results)
    return results


def _is_whole(shape: _PlainShape) -> bool:
    count = len(shape.points)
    return (count > 2 if shape.shape_type == "polygon" else count == 2) and bool(
        shape.label.strip()
    )


def _pack(waiting: dict[int, Plain], results: list[Plain | str]) -> None:
    """Pack the shapes of some results, and take back those that have an unusable one."""
    packs = pack([plain.file.shapes for plain in waiting.values()])
    for (at, plain), defects in zip(waiting.items(), packs, strict=True):
        plain.file.shapes, plain.defects = [], defects
        if defects is None:
            results[at] = ""
