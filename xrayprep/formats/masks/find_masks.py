"""Telling masks from radiographs, a folder at a time.

A name only raises the question, since radiographs can lie in a folder called `labels`. The pixels
of a few files settle it.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from xrayprep.errors import FileError
from xrayprep.formats.paths import fold, number_in, words_in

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
_PIXELS_PER_BYTE = 4
"""A compressed mask has far more, and a radiograph, with its noise, fewer."""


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
    suspects = []
    for (folder, suffix, affixed), files in groups.items():
        if affixed or _named_for_masks(Path(folder), root):
            masks.update(files if _look_like_masks(files, named=True) else ())
        elif suffix in _LOSSLESS and len(groups) > 1 and _may_be_mask(files[0], groups):
            suspects += files if _look_like_masks(files, named=False) else []
    # With nothing in its name to say so, a flat picture is a mask only if it has a radiograph.
    others = set(images) - masks - set(suspects) if suspects else set()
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
    from xrayprep.images.reader import read_header

    try:
        header = read_header(path)
    except FileError:
        return False
    small = os.path.getsize(path) * _PIXELS_PER_BYTE < header.width * header.height
    return small or (str(path.parent), ".jpg", False) in groups


def _look_like_masks(files: list[Path], *, named: bool) -> bool:
    """Return whether files are flat pictures of a few values; if `named`, they may be blurred."""
    import numpy as np

    from xrayprep.images.reader import read_image

    probed = marked = False
    for path in files[:: -(-len(files) // _FILES_PROBED)]:
        try:
            pixels = read_image(path, grey=True).pixels
        except FileError:
            continue  # It is reported as either kind.
        counts = np.sort(np.unique(pixels, return_counts=True)[1])
        in_few_values = counts[-_FEW_VALUES:].sum() / pixels.size
        changes = np.count_nonzero(np.diff(pixels)) / pixels.size
        if in_few_values < (0.8 if named else 1) or changes > (0.4 if named else 0.1):
            return False
        probed, marked = True, marked or (len(counts) > 1 and not pixels.all())
    return probed if named else marked
