"""Telling masks from radiographs, a folder at a time.

A name only raises the question, since radiographs can lie in a folder called `labels`. The pixels
of a few files settle it.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from xrayprep.errors import FileError
from xrayprep.formats.paths import fold, number_in, words_in
from xrayprep.images.pixels import Pixels
from xrayprep.images.reader import read_header, read_image

_WORDS = (
    r"masks?|lab(?:els?)?|gt|(?:ground[-_ ]?)?truths?|seg(?:s|mented|mentations?)?|"
    r"ann(?:s|os?|otations?)?"
)
MASK_FOLDER = re.compile(rf"{_WORDS}|segmentation(?:class|object)|\w*annot|targets?", re.I)
MASK_WORD = re.compile(rf"(?<![a-z])(?:{_WORDS})(?![a-z])|(?-i:Mask)$", re.I)
AFFIX = re.compile(rf"^(?:{_WORDS})[-_. ]|(?:[-_. ](?:{_WORDS})|(?-i:Mask))(?:[-_]?\d+)?$", re.I)
"""What a mask's name adds to its image's."""

LAST_WORD = re.compile(r"[-_. ]+[^-_. ]*$")

_LOSSLESS = ("png", "bmp", "tif", "tiff")
_FOLDERS_ABOVE = 3
_FILES_PROBED = 4
_FEW_VALUES = 16
_LEAST_SHARE = 0.8
_MOST_CHANGES = 0.4
"""Share of pixels that differ from their neighbour. In a radiograph nearly all do."""

_PIXELS_PER_BYTE = 4
"""A compressed mask has far more, and a radiograph, with its noise, fewer."""

_BYTES_SAMPLED = 2**14

_Kind = Literal["blank", "flat", "blurred", "radiograph"]


def find_masks(images: Sequence[Path], root: Path | None) -> set[Path]:
    """Return the images that are masks.

    Args:
        images: All the pictures of a source.
        root: The folder that was searched, if any. The names of folders above it do not count.
    """
    masks: set[Path] = set()
    suspects: set[Path] = set()
    groups = _groups(images)
    for (folder, suffix, naming), files in groups.items():
        if naming == "mask" or _named_for_masks(Path(folder), root):
            kinds = _kinds(files)
            if kinds >= {"flat", "radiograph"}:  # Overlays lie among them.
                masks.update(each for each in files if _kinds([each]) != {"radiograph"})
            elif kinds and "radiograph" not in kinds:
                # A small part on a black ground passes for blurred too.
                sure = "blurred" not in kinds or "mask" in f"{files[0].parent.name}/{files[0].name}"
                (masks if sure else suspects).update(files)
        elif suffix in _LOSSLESS and len(groups) > 1:
            likely = (folder, "jpg", "") in groups or _holds_little(files[0])
            if likely and _kinds(files) - {"blank"} == {"flat"}:
                suspects.update(files)
    # Where name and pixels leave a doubt, a picture is a mask only if it has a radiograph.
    others = set(images) - masks - suspects if suspects else set()
    keys = {key for each in others for key in (fold(each.stem), number_in(each.stem))} - {None}
    paired = {each.parent for each in suspects if not keys.isdisjoint(_image_keys(each.stem))}
    return masks | {each for each in suspects if each.parent in paired}


def _groups(images: Sequence[Path]) -> dict[tuple[str, str, str], list[Path]]:
    """Return the files that are likely to be of one kind, by folder, suffix and sort of name."""
    folders: dict[str, list[tuple[Path, str, str]]] = defaultdict(list)
    for image in images:
        folder, _, name = str(image).rpartition(os.sep)  # Far quicker than `Path.parent`
        stem, _, suffix = name.rpartition(".")
        folders[folder].append((image, stem, suffix.lower() if stem else ""))
    groups = defaultdict(list)
    for folder, files in folders.items():
        stems = {stem for _, stem, _ in files}
        for image, stem, suffix in files:
            shorter = LAST_WORD.sub("", stem)
            longer = shorter != stem and shorter in stems  # Such as `a_defects` beside `a`
            naming = "mask" if MASK_WORD.search(stem) else "longer" if longer else ""
            groups[folder, suffix, naming].append(image)
    return groups


def _named_for_masks(folder: Path, root: Path | None) -> bool:
    """Return whether a path has a name like `masks`; inside the source, a word like it will do."""
    if root is None or not folder.is_relative_to(root):
        return any(map(MASK_FOLDER.fullmatch, folder.parts[-_FOLDERS_ABOVE:]))
    inside = folder.parts[len(root.parts) :]
    words = (word for name in inside for word in (name, *words_in(name)))
    return any(map(MASK_FOLDER.fullmatch, (root.name, *words)))


def _image_keys(stem: str) -> tuple[str | int | None, ...]:
    """Return the names and the number that a mask's image may have."""
    return *map(fold, (stem, AFFIX.sub("", stem), LAST_WORD.sub("", stem))), number_in(stem)


def _holds_little(path: Path) -> bool:
    """Return whether a file is worth decoding: it is very small, or would be if compressed."""
    try:
        header, size = read_header(path), os.path.getsize(path)
        if size < (pixels := header.width * header.height):
            return size * _PIXELS_PER_BYTE < pixels
        with open(path, "rb") as file:
            file.seek(size // 2)
            part = file.read(_BYTES_SAMPLED)
    except (FileError, OSError):
        return False
    return len(zlib.compress(part, 1)) * _PIXELS_PER_BYTE * size < len(part) * pixels


def _kinds(files: list[Path]) -> set[_Kind]:
    """Return what some of the files look like. A damaged one is reported whatever it is."""
    kinds: set[_Kind] = set()
    shown = 0
    step = -(-len(files) // _FILES_PROBED)
    for path in (each for start in range(step) for each in files[start::step]):
        with contextlib.suppress(FileError):
            kinds.add(kind := _kind(read_image(path, grey=True).pixels))
            shown += kind != "blank"  # Most masks of a dataset may be blank.
        if shown == _FILES_PROBED or (shown > 1 and kinds == {"radiograph"}):
            break
    return kinds


def _kind(pixels: Pixels) -> _Kind:
    if pixels.min() == pixels.max():
        return "blank"
    if np.count_nonzero(np.diff(pixels)) > _MOST_CHANGES * pixels.size:
        return "radiograph"
    values, counts = np.unique(pixels, return_counts=True)
    if len(values) <= _FEW_VALUES and values[0] == 0:
        return "flat"
    in_few_values = np.sort(counts)[-_FEW_VALUES:].sum() >= _LEAST_SHARE * pixels.size
    dark_ground = values[counts.argmax()] <= values[-1] / 2
    return (
        "blurred" if len(values) <= _FEW_VALUES or (in_few_values and dark_ground) else "radiograph"
    )
