"""Splits as Pascal VOC lists them: a text file for each, with one image to a line."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from pathlib import Path

from xrayprep.dataset.model import SPLITS
from xrayprep.formats import layout
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.paths import fold, split_named

_TASKS = ("main", "segmentation")


def read_image_sets(entries: list[Entry], context: LoadContext) -> None:
    """Take the splits from `ImageSets/Main`, whose lines name label files or images."""
    lists: dict[Path, list[tuple[str, Path]]] = defaultdict(list)
    for path in context.listing.with_suffix(".txt"):
        sets = path.parent.parent if path.parent.name.lower() in _TASKS else path.parent
        split = "trainval" if path.stem.lower() == "trainval" else split_named(path.stem)
        if split and sets.name.lower() == "imagesets":
            lists[sets.parent].append((split, path))
        elif split and path.parent == context.listing.scanned:
            lists[path.parent].append((split, path))
    for folder, found in lists.items():
        # VOC's own tasks divide the images differently, and `Main` is the one for detection.
        lists[folder] = [each for each in found if each[1].parent.name.lower() == "main"] or found
    if not lists:
        return
    owners = {entry.label_path: entry.image for entry in entries}
    owners |= {image: image for image in context.listing.images}
    known: dict[Path, dict[str, Path | None]] = defaultdict(dict)
    for file, image in owners.items():
        if home := next((folder for folder in file.parents if folder in lists), None):
            for name in (file.name, file.stem, identifier(file.relative_to(home).as_posix())):
                known[home].setdefault(fold(name), image)
            known[home][fold(identifier(file.relative_to(home).as_posix()))] = image
    for home, found in lists.items():
        for split, path in sorted(found, key=lambda each: (*SPLITS, "trainval").index(each[0])):
            images = []
            for line in layout.listed_lines(path, context):
                name = next(
                    (n for n in (fold(line), fold(identifier(line))) if n in known[home]), ""
                )
                if not name:
                    context.report("image-missing", path, f"it lists {line!r}, which is not there")
                elif image := known[home][name]:
                    images.append(image)
            if split == "trainval":
                split = "train"
                images = [image for image in images if context.splits.get(image) != "val"]
            layout.assign_split(images, split, path, context)


def identifier(relative: str) -> str:
    """Return a file's line in an image set: its path less the layout's folder and its suffix."""
    first, _, rest = relative.partition("/")
    in_layout = rest and first.lower() in layout.IMAGE_FOLDERS | layout.LABEL_FOLDERS
    return posixpath.splitext(rest if in_layout else relative)[0]
