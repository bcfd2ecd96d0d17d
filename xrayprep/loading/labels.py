"""Choosing the format whose labels are read, and naming the label files that are not."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from xrayprep.errors import FileError
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.find_masks import AFFIX, MASK_WORD
from xrayprep.formats.listing import OPAQUE_LABEL_SUFFIXES
from xrayprep.formats.paths import path_order
from xrayprep.formats.registry import READERS, reader_named
from xrayprep.loading.locating import locate_images
from xrayprep.text import read_text

_LABEL_KEY = re.compile(
    r"""["<](?:\w+:)?(?:b?box(?:es)?|bndbox|bounding_?box(?:es)?|x_?min|annotations?|shapes"""
    r"""|regions|objects?|points|polygons?|segmentation|coordinates|defects)["\s>/]""",
    re.IGNORECASE,
)
_NUMBER_ROW = re.compile(
    r"(?:(?<![\w.:/-])-?\d[\d.e+-]{0,30}[\]\")]*(?:[ \t,;]+[\[\"(]*|\r?$)){4}", re.M
)
_LABEL_HEADER = re.compile(r"\A.*(?:label|class|defect|box|region|annotat|\bx\W+y\b)", re.I)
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
        if not (asked or any(_is_complete(each) for each in attempts)):
            attempts.append(_attempt(name, context))
    if not attempts and listing.with_suffix(".json"):
        # No JSON file is recognisable, but a damaged one must not pass unnoticed.
        attempts = [
            each for each in [_attempt("labelme", context)] if each.context.listing.findings
        ]
    chosen = max(attempts, key=_score, default=Labels(None, [], context.fork()))
    chosen = _report_unread(chosen, attempts, rivals, context)
    chosen.context.listing.findings[:0] = listing.findings
    return chosen


def _attempt(name: str, shared: LoadContext) -> Labels:
    """Read a format apart from the others, which are then not shown the files that it took."""
    context = shared.fork()
    entries = list(reader_named(name).read(context))
    context.used.update(entry.label_path for entry in entries)
    shared.listing.discard(context.used)
    return Labels(name, locate_images(entries, context), context)


def _by_people(labels: Labels) -> list[Entry]:
    return [each for each in labels.entries if "model-labelled" not in each.origin.provenance]


def _is_complete(labels: Labels) -> bool:
    """Return whether people drew shapes on every image, so that no other format can say more."""
    drawn = sum(bool(entry.drawn) for entry in _by_people(labels))
    return drawn >= len(labels.context.listing.images) > 0


def _score(labels: Labels) -> tuple[int, int, bool]:
    """Count the images that people labelled, then all that are; in a tie, any shape beats none."""
    drawn = any(entry.drawn or entry.dropped for entry in labels.entries)
    return len(_by_people(labels)), len(labels.entries), drawn


def _report_unread(
    chosen: Labels, attempts: list[Labels], rivals: list[str], shared: LoadContext
) -> Labels:
    """Name each file that may hold labels and was not read, and keep its images from being sound.

    It is an error if those images would be left out although we could read it, or taken as sound.
    Returns the chosen labels, less the sound images on which another format has shapes.
    """
    context, listing = chosen.context, shared.listing
    claimed = {entry.image for entry in chosen.entries}
    unlabelled = {image for image in listing.images if image not in claimed}
    sound = {e.image for e in chosen.entries if e.image and not (e.drawn or e.dropped)}
    unread: dict[Path, tuple[str | None, set[Path]]] = {}
    disputed = set()
    for other in (each for each in attempts if each is not chosen):
        unread |= {
            path: (other.format, set()) for path in sorted(other.context.used, key=path_order)
        }
        disputed |= {each.image for each in _by_people(other) if each.drawn} & sound
        for entry in other.entries:
            if entry.image and (entry.image in unlabelled or entry.image in disputed):
                unread[entry.label_path][1].add(entry.image)
    readable = set(unread)
    named = {item.path for item in context.listing.findings}
    # Masks in a file type that is not read, and archives of labels, are named already.
    opaque = dict.fromkeys(
        path
        for path in (Path(each.path) for each in listing.findings if each.code == "file-ignored")
        if context.options.unlabelled_as_sound and MASK_WORD.search(listing.relative(path))
    )
    for path in (*listing.label_files, *listing.masks, *opaque):
        if str(path) in named:
            continue
        suffix = path.suffix.lower()
        readers = (
            ["masks"] if path in listing.masks else [n for n in rivals if suffix in READERS[n][1]]
        )
        if path in listing.masks or path in opaque or _looks_like_labels(path):
            own = listing.named(AFFIX.sub("", path.stem))
            rival = next((name for name in readers if name != chosen.format), None)
            unread[path] = rival, unlabelled.intersection(own) if own else unlabelled
        elif suffix == ".json" or (suffix == ".xml" and chosen.format in ("voc", "cvat")):
            context.report("file-ignored", path, "it is no label file of a known format")
            context.mark_unread(path)
    for images in {id(images): images for _, images in unread.values()}.values():
        context.mark_unread(*images)
    for path, (name, images) in unread.items():
        if path in claimed:  # It looks like a mask, but a label file says that it is an image.
            continue
        message = (
            f"{name} labels beside {chosen.format} labels are not read; --from {name} reads them"
            if name
            else "it looks like labels, but of no known format; a table may need --columns"
        )
        at_risk = images and (path in readable or context.options.unlabelled_as_sound)
        context.report("labels-unread" if at_risk else "file-ignored", path, message)
    return chosen._replace(entries=[e for e in chosen.entries if e.image not in disputed])


def _looks_like_labels(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in OPAQUE_LABEL_SUFFIXES:
        return True
    try:
        text = read_text(path, "latin-1")[:_CHARACTERS_SEARCHED]
    except FileError:
        return True
    if suffix in (".csv", ".tsv", ".xml") and not text.strip():  # A failed export
        return True
    if suffix in (".csv", ".tsv") and _LABEL_HEADER.match(text):
        return True
    pattern = _NUMBER_ROW if suffix in (".txt", ".csv", ".tsv") else _LABEL_KEY
    return bool(pattern.search(text))
