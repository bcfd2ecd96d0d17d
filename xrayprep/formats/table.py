"""Tables with one box to a row: CSV with the usual headers, and GDXray's `ground_truth.txt`."""

from __future__ import annotations

import contextlib
import csv
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from xrayprep.dataset.model import Shape
from xrayprep.dataset.shapes import ShapeError, annotate, make_shape
from xrayprep.errors import FileError, UsageError, counted, near_match
from xrayprep.formats import layout
from xrayprep.formats.entries import SOLE_CLASS, Entry, LoadContext
from xrayprep.formats.listing import GDXRAY_TABLE
from xrayprep.formats.origin import Origin
from xrayprep.formats.paths import is_note, number_in, split_named
from xrayprep.text import malformed

_HEADERS = {
    "image": "filename filepath imagepath imagename imagefile imagefilename imgpath imgname path "
    "file image img imageid imageno imagenumber radiograph film frame picture name",
    "label": "class classname label labelname category categoryname defect defecttype type "
    "defectclass defectname flaw flawtype indication cls tag name classid categoryid labelid",
    "x1": "x1 xmin minx left xtl bboxx boxx bboxxmin x",
    "y1": "y1 ymin miny top ytl bboxy boxy bboxymin y",
    "x2": "x2 xmax maxx right xbr bboxxmax",
    "y2": "y2 ymax maxy bottom ybr bboxymax",
    "cx": "cx xc xcenter centerx xcentre centrex",
    "cy": "cy yc ycenter centery ycentre centrey",
    "w": "bboxwidth boxwidth bboxw boxw w width",
    "h": "bboxheight boxheight bboxh boxh h height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
    "split": "split subset set",
    "score": "score confidence conf",
}
"""Each column's usual names, in lower case and without punctuation, the surest first."""

_BOXES = (("x1", "y1", "x2", "y2"), ("x1", "y1", "w", "h"), ("cx", "cy", "w", "h"))
_GDXRAY_COLUMNS = ("image", "x1", "x2", "y1", "y2")
_PIXEL_UNIT = re.compile(r"(?<![a-z])(?:px|pixels?)$")
_REMARK = re.compile(r"[(\[](?![^)\]]*(?:%|\b(?:[mcµu]m|inch|percent)))[^)\]]*[)\]]")
"""Words in brackets, but for a unit other than pixels, which makes it another column."""

_POSITIONS = {name for names in _BOXES for name in names}
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_SKIPPED = ("", "_")
_DELIMITERS = "\t;, "
_TITLE_LINES = 20

_Columns = dict[str, int]
_Row = dict[str, str]
_Numbered = dict[float | None, list[Path]]


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a table whose columns are known."""
    return any(_is_known(path, context) for path in _tables(context))


def _is_known(path: Path, context: LoadContext) -> bool:
    return path.name.lower() == GDXRAY_TABLE or bool(_header(context.glance(path).splitlines()))


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per image that a table has a row for."""
    layout.name_images(context)
    beside = defaultdict(list)
    for image in context.listing.images:
        beside[image.parent].append(image)

    @functools.cache
    def numbered_near(folder: Path) -> _Numbered:
        """Return the images beside a table, or else in the dataset around it, by their number."""
        below = (
            [image for home, own in beside.items() if home.is_relative_to(top) for image in own]
            for top in layout.folders_above(folder)
        )
        numbered: _Numbered = defaultdict(list)
        for image in beside.get(folder) or next(filter(None, below), []):
            numbered[number_in(image.stem)].append(image)
        return numbered

    for path in _tables(context):
        try:
            rows = _rows(path, context)
            if rows is not None:
                yield from _entries(rows, path, numbered_near(path.parent), context)
                context.used.add(path)
        except FileError as error:
            context.report_error(error, *context.listing.images)


def _tables(context: LoadContext) -> list[Path]:
    listing, texts = context.listing, context.listing.with_suffix(".txt")
    if context.options.columns or context.options.format == "table":
        texts = [path for path in texts if not is_note(path)]
    else:  # An image's own text file is YOLO's.
        texts = [p for p in texts if not listing.named(p.stem) and _is_known(p, context)]
    return [*listing.with_suffix(".csv", ".tsv"), *texts]


def _plain(name: str) -> str:
    return re.sub(r"[^\w%]|_", "", _PIXEL_UNIT.sub("", _REMARK.sub("", name.lower())))


def _columns(names: Sequence[str]) -> _Columns:
    """Return the position of each column that a header names."""
    left = {_plain(name): at for at, name in enumerate(names)}
    if "x0" in left and "x2" not in left:  # The corners count from 0.
        corners = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
        left = {corners.get(name, name): at for name, at in left.items()}
    columns = {}
    for meaning, usual in _HEADERS.items():
        if meaning in ("w", "h") and "x2" in columns:
            continue  # Beside corners, a width is the image's.
        if name := next((name for name in usual.split() if name in left), None):
            columns[meaning] = left.pop(name)
    return columns


def _box_columns(columns: _Columns | _Row) -> tuple[str, ...]:
    return next((names for names in _BOXES if columns.keys() >= set(names)), ())


def _given_columns(text: str) -> _Columns:
    names = [name.strip() for name in text.split(",")]
    columns = _columns(names)
    for at, name in enumerate(names):
        if name not in _SKIPPED and at not in columns.values():
            choices = f"{near_match(name, _HEADERS)}; choose from {', '.join(_HEADERS)} and _"
            raise UsageError(f"--columns: {name!r} is unknown or one too many{choices}")
    if not _box_columns(columns):
        raise UsageError(f"--columns needs {' or '.join(','.join(each) for each in _BOXES)}")
    return columns


def _cells(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of its line."""
    lines = [line.strip() + "\n" for line in lines] if delimiter == " " else lines
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _header(lines: Sequence[str]) -> tuple[int, str, _Columns] | None:
    """Return the header's line number, its delimiter and its columns. A title may come first."""
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            for number, cells in _cells(lines[:_TITLE_LINES], delimiter):
                if _box_columns(columns := _columns(cells)):
                    return number, delimiter, columns
    return None


def _first_row(lines: Sequence[str], columns: _Columns) -> tuple[int, str, _Columns] | None:
    """Like `_header`, for known columns: all that comes before the first box is passed over."""
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            start = 0
            for number, cells in _cells(lines, delimiter):
                box = [cells[columns[n]] for n in _box_columns(columns) if columns[n] < len(cells)]
                if len(box) == 4 and any(re.match(r"[-+.]?\d", cell) for cell in box):
                    return start, delimiter, columns
                start = number if len(box) < 4 or any(box) else start
    return None


def _rows(path: Path, context: LoadContext) -> dict[int, _Row] | None:
    """Return a table's rows by line number, or None if the file is no table of boxes."""
    lines = context.text(path).splitlines(keepends=True)
    gdxray, given = path.name.lower() == GDXRAY_TABLE, context.options.columns
    found = _first_row(lines, _given_columns(given)) if given else _header(lines)
    if gdxray and not (found or given):
        return _gdxray_rows(lines, path)
    if not found:
        blank = not "".join(lines).strip()
        return {} if blank and context.listing.named(path.stem) else None
    start, delimiter, columns = found
    if "image" not in columns and not context.listing.named(path.stem):
        raise malformed(path, "no column names the image, and no image has this file's name")
    try:
        cells_at = dict(_cells(lines, delimiter))
    except csv.Error as error:
        raise malformed(path, f"it is not a valid table: {error}") from error
    rows = [(number, cells) for number, cells in cells_at.items() if number > start]
    if not given:
        _check_header(cells_at[start], rows, columns, path)
    # A decimal comma is one only where commas do not divide the cells.
    decimals = (*_box_columns(columns), "score") if delimiter != "," else ()
    return {
        number: {
            name: cells[at].replace(",", ".") if name in decimals else cells[at]
            for name, at in columns.items()
            if at < len(cells)
        }
        | ({} if "image" in columns else {"image": path.stem})
        for number, cells in rows
    }


def _check_header(
    header: list[str], rows: list[tuple[int, list[str]]], columns: _Columns, path: Path
) -> None:
    """Raise `FileError` if the rows say more of their boxes than the known columns do."""
    turning = ("x3", "angle", "rotation", "theta") if "w" in columns else ("x3",)
    turned = [at for at, name in enumerate(header) if _plain(name) in turning]
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise malformed(path, f"line {number} has more cells than the header")
        for at in turned:
            if at < len(cells) and cells[at].strip("0.,"):
                advice = "if its boxes are upright, skip that column with --columns"
                raise malformed(path, f"its {header[at]!r} may turn the boxes; {advice}")


def _gdxray_rows(lines: list[str], path: Path) -> dict[int, _Row]:
    rows = {}
    for number, line in enumerate(lines, 1):
        if cells := line.replace(",", " ").split():
            if len(cells) != len(_GDXRAY_COLUMNS) or (_number(cells[0]) or 0.5) % 1:
                expected = f"{', '.join(_GDXRAY_COLUMNS)}; name other columns with --columns"
                raise malformed(path, f"line {number} is not {expected}")
            rows[number] = dict(zip(_GDXRAY_COLUMNS, cells, strict=True))
    if not rows:
        raise malformed(path, "it is empty, which would make its whole series pass for sound")
    return rows


def _entries(
    rows: dict[int, _Row], path: Path, numbered: _Numbered, context: LoadContext
) -> Iterator[Entry]:
    by_number = all(_number(row.get("image", "")) is not None for row in rows.values())
    gdxray = by_number and path.name.lower() == GDXRAY_TABLE

    @functools.cache
    def image_of(stated: str) -> Path | None:
        number = _number(stated)
        if number is None or (not gdxray and context.listing.named(stated)):
            return context.find_image(stated, path)
        if len(own := numbered.get(number, [])) > 1:
            raise layout.ambiguous(path, own)
        return own[0] if own else None

    # GDXray's table speaks for its whole series, so an image with no row is sound.
    series = (image for images in numbered.values() for image in images)
    sound = series if gdxray else [] if rows else [image_of(path.stem)]
    entries: dict[Path | str, Entry] = {
        image: Entry(label_path=path, stated=image.name, image=image) for image in sound if image
    }
    values = [_number(row[n]) or 0 for row in rows.values() for n in _box_columns(row)]
    fractions = max(values, default=0) < 2 and any(value % 1 for value in values)
    if fractions and not context.options.columns and _BOXES[1] in map(_box_columns, rows.values()):
        advice = "name them x1,y1 or cx,cy with --columns"
        raise malformed(path, f"its fractions x and y may be a corner or the centre; {advice}")
    split = None if gdxray else layout.split_of(path, context)
    absent = set()
    for line, row in rows.items():
        if not (stated := row.get("image", "").replace("\\", "/")):
            raise malformed(path, f"line {line} names no image")
        image = image_of(stated)
        if image is None and gdxray:
            absent.add(stated)
            continue
        entry = entries.setdefault(
            image or stated, Entry(label_path=path, stated=stated, image=image)
        )
        entry.split = split_named(row.get("split", "")) or split
        width, height = (_number(row.get(name, "")) for name in ("image_width", "image_height"))
        entry.size = (int(width), int(height)) if width and height else entry.size
        score = row.get("score", "").removesuffix("%")
        if score.lower() not in _NO_VALUE and _number(score) not in (1, 100):
            entry.origin = Origin(provenance=("model-labelled",))
        if all(row.get(name, "").lower() in _NO_VALUE for name in _POSITIONS):
            entry.tags += filter(None, [row.get("label")])
            continue
        with context.shape_errors(entry, line - 1, f"line {line}"):
            scale = context.size_of(entry) if fractions else (1, 1)
            if not (label := row.get("label", SOLE_CLASS)):
                raise ShapeError("shape-malformed", "its box has no class")
            shape = _box(row, scale, first_pixel=int(gdxray))
            entry.annotations.append(annotate(label, [shape], index=line - 1))
    if absent:
        message = f"its rows for {counted(len(absent), 'absent image')} are passed over"
        context.report("file-ignored", path, message)
    yield from entries.values()


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if abs(number := float(text)) < 1e18:
            return number
    return None


def _box(row: _Row, scale: tuple[int, int], first_pixel: int) -> Shape:
    """Return a row's box. If pixels count from 1, both of its ends are included."""
    if not (names := _box_columns(row)):
        raise ShapeError("shape-malformed", "it has too few cells")
    values = []
    for axis, name in enumerate(names):
        if (value := _number(row[name])) is None:
            raise ShapeError("shape-malformed", f"its {name} {row[name][:40]!r} is not a number")
        values.append(value * scale[axis % 2])
    left, top, right, bottom = values
    if "w" in names:
        width, height = values[2:]
        if width < 0 or height < 0:
            raise ShapeError("shape-malformed", "its box has a negative width or height")
        left, top = (left - width / 2, top - height / 2) if "cx" in names else (left, top)
        right, bottom = left + width - first_pixel, top + height - first_pixel
    corners = (left - first_pixel, top - first_pixel, right, bottom)
    return make_shape("rectangle", [round(value, 6) for value in corners])
