"""Choosing the format whose labels are read, and naming the label files that are not."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from xrayprep.errors import FileError
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.find_masks import AFFIX
from xrayprep.formats.listing import OPAQUE_LABEL_SUFFIXES
from xrayprep.formats.registry import READERS, reader_named
from xrayprep.loading.locating import locate_images
from xrayprep.text import read_text

_LABEL_KEY = re.compile(
    r"""["<](?:\w+:)?(?:b?box(?:es)?|bndbox|bounding_?box(?:es)?|x_?min|annotations?|shapes"""
    r"""|regions|objects?|points|polygons?|segmentation|coordinates|defects)["\s>/]""",
    re.IGNORECASE,
)
_NUMBER_ROW = re.compile(
    r"(?:(?<![\w.:/-])-?\d[\d.e+-]{0,30}[\]\")]*(?:[ \t,;]+[\[\"(]*|$)){4}", re.M
)
_CHARACTERS_SEARCHED = 2**20


class Labels(NamedTuple):
    """The format that was read, if any, its entries with their images, and the reader's state."""

    format: str | None
    entries: list[Entry]
    context: LoadContext


def read_labels(context: LoadContext) -> Labels:
    """Read the format that was asked for, or else the one that labels the most images."""
    options, listing = context.options, context.listing
    asked = options.format or ("masks" if options.masks else "table" if options.columns else None)
    attempts = [_attempt(asked, context)] if asked else []
    rivals = []
    for name, (_, suffixes) in READERS.items():
        if name == asked or not (listing.with_suffix(*suffixes) if suffixes else listing.masks):
            continue
        if not reader_named(name).recognise(context):
            continue
        rivals.append(name)
        if not (asked or any(_score(each)[0] >= len(listing.images) > 0 for each in attempts)):
            attempts.append(_attempt(name, context))
    if not attempts and listing.with_suffix(".json"):
        # No JSON file is recognisable, but a damaged one must not pass unnoticed.
        attempts = [
            each for each in [_attempt("labelme", context)] if each.context.listing.findings
        ]
    chosen = max(attempts, key=_score, default=Labels(None, [], context.fork()))
    _report_unread(chosen, attempts, rivals, context)
    chosen.context.listing.findings[:0] = listing.findings
    return chosen


def _attempt(name: str, shared: LoadContext) -> Labels:
    """Read a format apart from the others, which are then not shown the files that it took."""
    context = shared.fork()
    entries = list(reader_named(name).read(context))
    context.used.update(entry.label_path for entry in entries)
    shared.listing.discard(context.used)
    return Labels(name, locate_images(entries, context), context)


def _score(labels: Labels) -> tuple[int, int]:
    """Count the images that people labelled, then all that are labelled."""
    by_model = sum("model-labelled" in entry.origin.provenance for entry in labels.entries)
    return len(labels.entries) - by_model, len(labels.entries)


def _report_unread(
    chosen: Labels, attempts: list[Labels], rivals: list[str], shared: LoadContext
) -> None:
    """Name each file that may hold labels and was not read, and keep its images from being sound.

    It is an error if those images would be left out although we could read it, or taken as sound.
    """
    context, listing = chosen.context, shared.listing
    unlabelled = set(listing.images) - {entry.image for entry in chosen.entries}
    named = {item.path for item in context.listing.findings}
    unread: dict[Path, tuple[str | None, set[Path]]] = {}
    for other in (each for each in attempts if each is not chosen):
        unread |= {path: (other.format, set()) for path in sorted(other.context.used)}
        for entry in other.entries:
            unread[entry.label_path][1].update(unlabelled.intersection([entry.image]))
    readable = set(unread)
    for path in (*listing.label_files, *listing.masks):
        if str(path) in named:
            continue
        suffixes = READERS["masks"][1] if path in listing.masks else (path.suffix.lower(),)
        rival = next((n for n in rivals if n != chosen.format and _reads(n, suffixes)), None)
        own = listing.named(AFFIX.sub("", path.stem))
        if not suffixes or _looks_like_labels(path):
            unread[path] = rival, unlabelled.intersection(own) if own else unlabelled
        elif suffixes == (".json",) or (suffixes == (".xml",) and chosen.format in ("voc", "cvat")):
            context.report("file-ignored", path, "it is no label file of a known format")
            context.mark_unread(path)
    marked = False
    for path, (name, images) in unread.items():
        if images is not unlabelled or not marked:
            context.mark_unread(*images)
        marked = marked or images is unlabelled
        message = (
            f"{name} labels beside {chosen.format} labels are not read; --from {name} reads them"
            if name
            else "it looks like labels, but of no known format; a table may need --columns"
        )
        at_risk = images and (path in readable or context.options.unlabelled_as_sound)
        context.report("labels-unread" if at_risk else "file-ignored", path, message)


def _reads(name: str, suffixes: tuple[str, ...]) -> bool:
    return suffixes[0] in READERS[name][1] if suffixes else name == "masks"


def _looks_like_labels(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in OPAQUE_LABEL_SUFFIXES:
        return True
    try:
        text = read_text(path, "latin-1")[:_CHARACTERS_SEARCHED]
    except FileError:
        return True
    pattern = _NUMBER_ROW if suffix in (".txt", ".csv", ".tsv") else _LABEL_KEY
    return bool(pattern.search(text))
