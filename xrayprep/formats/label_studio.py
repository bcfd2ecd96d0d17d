"""Label Studio's JSON and JSON-MIN exports. Positions are percentages of the image's size."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from xrayprep.dataset.model import Shape
from xrayprep.dataset.shapes import ShapeError, annotate, ellipse_shape, make_shape, turned_box
from xrayprep.errors import FileError
from xrayprep.formats import layout
from xrayprep.formats.entries import SOLE_CLASS, Entry, LoadContext
from xrayprep.formats.origin import Origin
from xrayprep.images.header import IMAGE_SUFFIXES, check_size
from xrayprep.text import malformed, parse_json

_OWN_KEY = re.compile(r'"(?:from_name|was_cancelled|annotation_id|original_width|file_upload)"\s*:')
_JSON = msgspec.json.Decoder()


class _Result(msgspec.Struct):
    id: str | int | None = None
    value: dict[str, Any] = {}
    original_width: int | None = None
    original_height: int | None = None


class _Answer(msgspec.Struct):
    """One person's annotation of a task, or one model's prediction."""

    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Answer] = []
    completions: list[_Answer] = []
    predictions: list[_Answer | int] = []


class _Region(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    points: list[tuple[float, float]] | None = None
    rle: list[int] | None = None
    vertices: Any = None  # A region with one of these two cannot be read, but is no mere tag.
    bitmask: Any = msgspec.field(default=None, name="imageDataURL")


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a JSON file with Label Studio's keys."""
    return any(context.holding(_OWN_KEY, ".json"))


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per task that a person or a model has answered."""
    layout.name_images(context)
    for path in context.listing.with_suffix(".json"):
        try:
            if _OWN_KEY.search(text := context.text(path)):
                content = parse_json(text, path, _JSON)
                tasks = [
                    _task(raw, path) for raw in (content if type(content) is list else [content])
                ]
                yield from filter(None, [_entry(task, path, context) for task in tasks])
                context.used.add(path)
        except FileError as error:
            context.report_error(error, *context.listing.images)


def _task(raw: Any, path: Path) -> _Task:
    if isinstance(raw, dict) and "data" not in raw:
        # JSON-MIN puts the regions of each control beside the task's data.
        lists = (value for value in raw.values() if isinstance(value, list))
        results = [each | {"value": each} for own in lists for each in own if type(each) is dict]
        if isinstance(choice := raw.get("choice"), str):
            results.append({"value": {"choices": [choice]}})
        answered = results or raw.get("annotation_id")
        raw = {"data": raw, "annotations": [{"result": results}] if answered else []}
    try:
        return msgspec.convert(raw, _Task, strict=False)
    except msgspec.ValidationError as error:
        raise malformed(path, f"it is not a valid Label Studio export: {error}") from error


def _stated(task: _Task, path: Path) -> str:
    """Return the path in the task's address, which is an upload, a local file or a bucket's."""
    addresses = (value for value in task.data.values() if isinstance(value, str))
    paths = [unquote(each.split("?d=")[-1].partition("?")[0]) for each in addresses]
    named = [each for each in paths if each.lower().endswith(IMAGE_SUFFIXES)]
    if len(set(named)) != 1:
        raise malformed(path, f"a task names {len(named)} images, not 1: {str(task.data)[:100]}")
    return named[0].replace("\\", "/")


def _entry(task: _Task, path: Path, context: LoadContext) -> Entry | None:
    stated = _stated(task, path)
    people = [each for each in (*task.annotations, *task.completions) if not each.was_cancelled]
    models = [each for each in task.predictions if isinstance(each, _Answer)]
    if not (people or models):
        context.mark_unread(stated, *context.listing.named(PurePosixPath(stated).stem))
        return None
    entry = Entry(label_path=path, stated=stated, image=context.find_image(stated, path))
    if not people:
        entry.origin = Origin(provenance=("model-labelled",))
    answer = max(people or models, key=lambda each: (each.ground_truth, each.updated_at or ""))
    if len(people) > 1 and not answer.ground_truth:
        message = f"{stated}: of {len(people)} annotations, only the latest is read"
        context.report("file-ignored", path, message)
    # A region and the labels that another control gives it are two results with one id.
    regions: dict[str | int, dict[str, Any]] = defaultdict(dict)
    for at, result in enumerate(answer.result):
        regions[at if result.id is None else f"#{result.id}"] |= result.value
        if result.original_width and result.original_height:
            entry.size = result.original_width, result.original_height
    for index, value in enumerate(regions.values()):
        with context.shape_errors(entry, index, stated):
            try:
                lists = (v for k, v in value.items() if k.endswith("labels"))
                labels = msgspec.convert(next(lists, None), list[str] | None)
                region = msgspec.convert(value, _Region, strict=False)
                if region == _Region() and labels is None:
                    entry.tags += msgspec.convert(value.get("choices", []), list[str])
                    branches = msgspec.convert(value.get("taxonomy", []), list[list[str]])
                    entry.tags += [name for branch in branches for name in branch[-1:]]
                    continue
            except msgspec.ValidationError as error:
                raise ShapeError("shape-malformed", str(error)) from error
            if labels is not None and not (labels and all(map(str.strip, labels))):
                raise ShapeError("shape-malformed", "the region has no label")
            shape = _shape(region, context.size_of(entry), context.options.line_width)
            entry.annotations += [annotate(n, [shape], index=index) for n in labels or [SOLE_CLASS]]
    return entry


def _shape(region: _Region, size: tuple[int, int], line_width: float) -> Shape:
    def pixels(*percentages: float) -> list[float]:
        return [round(value * size[at % 2] / 100, 6) for at, value in enumerate(percentages)]

    if region.rle is not None:
        return _brush(region.rle, *size)
    if region.points is not None:
        return make_shape("polygon", pixels(*(value for pair in region.points for value in pair)))
    x, y, degrees = region.x, region.y, region.rotation or 0.0
    if x is None or y is None:
        raise ShapeError("shape-malformed", "the region is of a kind that cannot be read")
    if region.radius_x is not None and region.radius_y is not None:
        x, y, across, down = pixels(x, y, region.radius_x, region.radius_y)
        return ellipse_shape(x, y, across, down, degrees)
    if region.width is not None and region.height is not None:
        corners = pixels(x, y, x + region.width, y + region.height)
        return turned_box(make_shape("rectangle", corners), degrees, corners[:2])
    return make_shape("point", pixels(x, y), width=line_width)


def _brush(data: list[int], width: int, height: int) -> Shape:
    """Return a brush mask: a bit stream of runs of RGBA bytes, of which the alpha counts."""
    at = 0

    def take(count: int) -> int:
        nonlocal at
        at += count
        return int(bits[at - count : at], 2)

    try:
        check_size(width, height)
        bits = f"{int.from_bytes(bytes(data)):0{8 * len(data)}b}"
        if (total := take(32)) != 4 * width * height:
            raise ValueError(f"it is not for {width}×{height} pixels")
        value_bits, length_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
        inside, done = np.zeros(width * height, bool), 0
        while done < total:
            repeated, length = take(1), take(length_bits[take(2)]) + 1
            for run in [length] if repeated else [1] * length:
                if take(value_bits):  # Byte 4n + 3 is the alpha of pixel n.
                    inside[done // 4 : (done + run) // 4] = True
                done += run
    except ValueError as error:
        raise ShapeError("shape-malformed", f"its brush mask is unusable: {error}") from error
    return make_shape("mask", (0, 0), mask=inside.reshape(height, width))
