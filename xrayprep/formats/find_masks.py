"""Telling masks from radiographs, a folder at a time.

A name only raises the question, since radiographs can lie in a folder called `labels`. The pixels
of a few files settle it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from xrayprep.errors import FileError
from xrayprep.formats.paths import fold, number_in, words_in
from xrayprep.images.pixels import Pixels
from xrayprep.images.reader import read_header, read_image

MASK_FOLDER = re.compile(
    r"masks?|labels?|gt|ground[-_ ]?truths?|segs?|segmentation(?:s|class|object)?|annotations?"
    r"|anns?|\w*annot",
    re.IGNORECASE,
)
AFFIX = re.compile(
    r"^(?:mask|gt|label|seg)[-_. ]|[-_. ](?:masks?|gt|label|lab|seg|segmentation)(?:[-_]?\d+)?$",
    re.IGNORECASE,
)
"""What a mask's name adds to its image's."""

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff")
_FOLDERS_ABOVE = 3
_FILES_PROBED = 4
_FEW_VALUES = 16
_LEAST_SHARE = 0.8
_MOST_CHANGES = 0.4
"""Share of pixels that differ from their neighbour. In a radiograph nearly all do."""

_PIXELS_PER_BYTE = 4
"""A compressed mask has far more, and a radiograph, with its noise, fewer."""

_Kind = Literal["blank", "flat", "blurred", "radiograph"]


def find_masks(images: Sequence[Path], root: Path | None) -> set[Path]:
    """Return the images that are masks.

    Args:
        images: All the pictures of a source.
        root: The folder that was searched, if any. The names of folders above it do not count.
    """
    groups: dict[tuple[str, str, bool], list[Path]] = defaultdict(list)
    for image in images:
        folder, name = os.path.split(image)
        stem, suffix = os.path.splitext(name)
        groups[folder, suffix.lower(), bool(AFFIX.search(stem))].append(image)
    masks: set[Path] = set()
    suspects: set[Path] = set()
    for (folder, suffix, affixed), files in groups.items():
        if affixed or _named_for_masks(Path(folder), root):
            kinds = _kinds(files)
            if kinds and "radiograph" not in kinds:
                # A small part on a black ground passes for blurred too.
                sure = "blurred" not in kinds or "mask" in f"{files[0].parent.name}/{files[0].name}"
                (masks if sure else suspects).update(files)
        elif suffix in _LOSSLESS and len(groups) > 1 and _may_be_mask(files[0], groups):
            suspects.update(files if _kinds(files) - {"blank"} == {"flat"} else ())
    # Where name and pixels leave a doubt, a picture is a mask only if it has a radiograph.
    others = set(images) - masks - suspects if suspects else set()
    keys = set(map(_pairing_key, others))
    paired = {each.parent for each in suspects if _pairing_key(each) in keys}
    return masks | {each for each in suspects if each.parent in paired}


def _named_for_masks(folder: Path, root: Path | None) -> bool:
    """Return whether a path has a name like `masks`; inside the source, a word like it will do."""
    if root is None or not folder.is_relative_to(root):
        return any(map(MASK_FOLDER.fullmatch, folder.parts[-_FOLDERS_ABOVE:]))
    inside = folder.parts[len(root.parts) :]
    words = (word for name in inside for word in (name, *words_in(name)))
    return any(map(MASK_FOLDER.fullmatch, (root.name, *words)))


def _pairing_key(path: Path) -> int | str:
    return fold(path.stem) if (number := number_in(path.stem)) is None else number


def _may_be_mask(path: Path, groups: dict[tuple[str, str, bool], list[Path]]) -> bool:
    """Return whether a file is worth decoding: it is very small, or lies beside JPEG files."""
    try:
        header = read_header(path)
    except FileError:
        return False
    small = os.path.getsize(path) * _PIXELS_PER_BYTE < header.width * header.height
    return small or (str(path.parent), ".jpg", False) in groups


def _kinds(files: list[Path]) -> set[_Kind]:
    """Return what some of the files look like. A damaged one is reported whatever it is."""
    kinds: set[_Kind] = set()
    for path in files[:: -(-len(files) // _FILES_PROBED)]:
        with contextlib.suppress(FileError):
            kinds.add(_kind(read_image(path, grey=True).pixels))
        if "radiograph" in kinds:
            break
    return kinds


def _kind(pixels: Pixels) -> _Kind:
    values, counts = np.unique(pixels, return_counts=True)
    if len(values) == 1:
        return "blank"
    if np.count_nonzero(np.diff(pixels)) > _MOST_CHANGES * pixels.size:
        return "radiograph"
    if len(values) <= _FEW_VALUES and values[0] == 0:
        return "flat"
    in_few_values = np.sort(counts)[-_FEW_VALUES:].sum() >= _LEAST_SHARE * pixels.size
    dark_ground = values[counts.argmax()] <= values[-1] / 2
    return (
        "blurred" if len(values) <= _FEW_VALUES or (in_few_values and dark_ground) else "radiograph"
    )
