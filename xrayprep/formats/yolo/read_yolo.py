"""Reading YOLO label files: a row per defect, in fractions of the image's size."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from xrayprep.dataset.model import RESERVED_LABELS, Annotation
from xrayprep.dataset.shapes import ShapeError, annotate, make_shape, ring_shape
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats import layout
from xrayprep.formats.carried import restore
from xrayprep.formats.class_files import Description, listed_classes
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.paths import fold, is_note, split_named, take_split
from xrayprep.formats.yolo import description, rings

_ROW = re.compile(r"\s*\S+(?:[ \t,;]+[-+.\d][-+.\deE]*){4}")
_DECIMAL_COMMA = re.compile(r"\s[-+]?\d+,\d+(?:\s|$)")
_MAX_CLASS_ID = 9999
_LEEWAY = 0.01
_MAX_FRACTION = 2.0
"""A shape may overshoot the image, but a larger number is no fraction of it."""

_SIX_DECIMALS = 0.76e-6
"""How far an edge can be off when its centre and size were rounded to six decimals."""


def recognise(context: LoadContext) -> bool:
    """Return whether the source has rows that belong to an image, or a dataset description.

    A name is not enough: X-ray systems save their exposure settings beside each image as text.
    """
    for path in context.listing.with_suffix(".txt"):
        in_place = layout.in_label_folder(path, context) and not _has_other_use(path)
        paired = fold(path.stem) in context.listing.by_stem
        if in_place or paired:
            text = context.glance(path)
            if _ROW.match(text) or (in_place and (paired or not text.strip())):
                return True
    return any(description.yaml_files(context))


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per label file."""
    finder = layout.ImageFinder(context)
    layout.name_images(context)
    labels = [p for p in context.listing.with_suffix(".txt") if _is_label(p, finder, context)]
    context.used.update(labels)
    try:
        found = description.descriptions(labels, context)
        origins = description.read_origins(labels, context)
    except FileError as error:
        context.report_error(error, *context.listing.images)
        return
    description.read_splits(found, labels, context)
    for each in found:
        if not (each.names or each.splits):
            context.report("file-ignored", each.path, "it names no class")
    names_in = _class_tables([each for each in found if each.names], context)
    highest = -1
    for path in labels:
        try:
            names = names_in(path.parent)
            entry = _entry(path, finder.image(path) or _elsewhere(path, context), names, context)
        except FileError as error:
            context.report_error(error, path, *finder.candidates(path))
            continue
        if not names:
            highest = max([highest, *(int(each.label) for each in entry.annotations)])
        if entry.image in origins:
            restore(origins[entry.image], entry, context)
        yield entry
    if not context.classes:  # Unused ids stay in the table, so that no class is renumbered.
        context.classes = [str(number) for number in range(highest + 1)]


def _has_other_use(path: Path) -> bool:
    lists_images = path.name.lower().startswith(("trainval", description.UNSPLIT_NAME))
    return (
        lists_images
        or bool(split_named(path.stem))
        or description.is_class_list(path)
        or is_note(path)
    )


def _is_label(path: Path, finder: layout.ImageFinder, context: LoadContext) -> bool:
    other_use = _has_other_use(path)
    if not other_use and (layout.in_label_folder(path, context) or finder.candidates(path)):
        return True
    paired, text = bool(finder.candidates(path)), context.glance(path)
    return (paired or not other_use) and bool(_ROW.match(text) or (paired and not text.strip()))


def _class_tables(
    found: list[Description], context: LoadContext
) -> Callable[[Path], dict[int, str]]:
    """Set the class table, and return a function from a label file's folder to its names."""
    if not found:
        given = [name for name in listed_classes(context.options) if name not in RESERVED_LABELS]
        context.classes, names = given, dict(enumerate(given))
        return lambda _: names
    context.classes = list(dict.fromkeys(name for each in found for name in each.names.values()))
    first = found[0]
    for name, count in Counter(first.names.values()).items():
        if count > 1:
            context.report("class-names-alike", first.path, f"{count} ids are named {name!r}")
    for each in found[1:]:
        # labelImg's own list grows as classes are met, so a shorter one is no disagreement.
        fixed = not description.is_class_list(first.path)
        if odd := [
            key
            for key, name in each.names.items()
            if first.names.get(key, None if fixed else name) != name
        ]:
            there = repr(first.names[odd[0]]) if odd[0] in first.names else "absent"
            message = (
                f"class id {odd[0]} is {each.names[odd[0]]!r} here, but {there} in {first.path}"
            )
            context.report("class-tables-differ", each.path, message, other=first.path)
    tables = {each.path.parent: each.names for each in reversed(found)}

    @functools.cache
    def nearest(folder: Path) -> dict[int, str]:
        above = [tables[each] for each in (*reversed(folder.parents), folder) if each in tables]
        return {key: name for table in above for key, name in table.items()} or first.names

    return nearest


def _elsewhere(label: Path, context: LoadContext) -> Path:
    """Return the only image of a label file's name, outside the usual layouts."""
    listing = context.listing
    found = listing.named(label.stem)
    if len(found) == 1 and len({take_split(listing.relative(p))[0] for p in (label, *found)}) == 1:
        message = f"its image is not in the matching folder; using {listing.relative(found[0])}"
        context.report("image-relocated", label, message, other=found[0])
        return found[0]
    message = f"no image named {label.stem!r} is beside it or in the matching image folder"
    raise FileError(finding("image-missing", label, message))


def _entry(path: Path, image: Path, names: dict[int, str], context: LoadContext) -> Entry:
    entry = Entry(label_path=path, stated=image.name, image=image)
    text = context.text(path)
    try:
        header = context.header(image)
    except FileError:
        return entry  # Reported when its sample is made.
    first_rows: dict[bool, int] = {}  # By whether the row is a box.
    for index, row in enumerate(text.splitlines()):
        try:
            if row.strip():
                annotation = _annotation(row, index, names, (header.width, header.height))
                entry.annotations.append(annotation)
                values = row.split()[1:]
                first_rows.setdefault(len(values) == 4, index)
                if not all(-_LEEWAY <= float(word) <= 1 + _LEEWAY for word in values):
                    message = (
                        f"line {index + 1}: a value is outside 0 to 1, so YOLO skips the image"
                    )
                    context.report("shape-overshoots", path, message, shape=index)
        except ShapeError as error:
            context.drop_shape(entry, error, index, f"line {index + 1}")
    if len(first_rows) > 1:
        message = (
            f"line {first_rows[True] + 1} is a box and line {first_rows[False] + 1} an outline, "
            "but YOLO trainers expect one kind"
        )
        context.report("rows-mixed", path, message, shape=first_rows[True])
    return entry


def _annotation(row: str, index: int, names: dict[int, str], size: tuple[int, int]) -> Annotation:
    words = row.split()
    number, *values = _numbers(words, row)
    if not (number.is_integer() and number >= 0):
        raise ShapeError(
            "shape-malformed", f"its class id {words[0][:40]} is not a whole number from 0"
        )
    if number not in names and (names or number > _MAX_CLASS_ID):
        last = max(names, default=_MAX_CLASS_ID)
        raise ShapeError("class-unknown", f"class id {number:g} has no name; ids end at {last}")
    if _is_pose(values):
        raise ShapeError(
            "shape-malformed", "it has keypoints, which would be mistaken for an outline"
        )
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        hint = "; remove the confidence if it is a prediction" if len(values) % 2 else ""
        message = f"it has {len(values)} numbers after the class, not a box's 4 or 3 or more pairs"
        raise ShapeError("shape-malformed", message + hint)
    if (largest := max(map(abs, values))) > _MAX_FRACTION:
        message = f"{largest:g} looks like pixels; divide by the image's width and height"
        raise ShapeError("shape-malformed", message)
    if is_box := len(values) == 4:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ShapeError("shape-malformed", "its box has a negative width or height")
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    slack = _SIX_DECIMALS if max(map(len, words)) <= len("0.123456") else 0.0
    points = [_pixels(value, size[axis % 2], slack) for axis, value in enumerate(values)]
    shapes = [make_shape("rectangle", points) if is_box else ring_shape(points)]
    if not is_box and len(parts := rings.part(points)) > 1:
        shapes = [ring_shape(each) for each in parts]
    return annotate(names.get(int(number), str(int(number))), shapes, index=index)


def _is_pose(values: list[float]) -> bool:
    """Return whether a row is a box and then keypoints, each with a visibility of 0, 1 or 2."""
    if len(values) < 7 or len(values) % 3 != 1 or not set(values[6::3]) <= {0, 1, 2}:
        return False
    # An outline along the image's edge has 0 and 1 too, but its points are not inside a box.
    x, y, width, height = values[:4]
    points = zip(values[4::3], values[5::3], values[6::3], strict=True)
    inside = [abs(a - x) <= width / 2 and abs(b - y) <= height / 2 for a, b, seen in points if seen]
    return 2 in values[6::3] or (
        bool(inside) and all(inside) and 0 < min(values[:4]) <= max(values[:4]) < 1
    )


def _numbers(words: list[str], row: str) -> list[float]:
    numbers = []
    for word in words:
        try:
            numbers.append(float(word))
        except ValueError:
            if _DECIMAL_COMMA.search(row):
                cause = "has a decimal comma; write a point"
            elif "," in word or ";" in word:
                cause = "is not a number; separate values by spaces only"
            else:
                cause = "is not a number" if numbers else "is not a class id, which is a number"
            raise ShapeError("shape-malformed", f"{word[:40]!r} {cause}") from None
    return numbers


def _pixels(fraction: float, extent: int, slack: float) -> float:
    """Return a position without the rounding error that dividing it brought."""
    position = fraction * extent
    whole = round(position, 0)
    return (whole if abs(position - whole) <= slack * extent else round(position, 6)) + 0.0
