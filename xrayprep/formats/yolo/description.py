"""What describes a YOLO dataset as a whole: class names and splits, in YAML or plain lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from xrayprep.dataset.manifest import MANIFEST_NAME
from xrayprep.dataset.model import SPLITS
from xrayprep.errors import FileError
from xrayprep.formats import layout
from xrayprep.formats.carried import Carried
from xrayprep.formats.class_files import LABELMAP, Description, files_named, read_description
from xrayprep.formats.entries import LoadContext
from xrayprep.formats.origin import ORIGINS_NAME
from xrayprep.formats.paths import split_named, take_split
from xrayprep.images.header import IMAGE_SUFFIXES
from xrayprep.text import parse_json

UNSPLIT_NAME = "unsplit.txt"
"""The empty list that stands for `val` in a dataset that has no splits."""

_ORIGINS = msgspec.json.Decoder(dict[str, Carried])
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_CLASS_LISTS = (
    "classes.txt",
    "obj.names",
    "labels.txt",
    "class_names.txt",
    "_classes.txt",
    "_darknet.labels",
    LABELMAP,
)
_NAMES_KEY = re.compile(r"""\bnames["']?\s*:""", re.IGNORECASE)


def is_class_list(path: Path) -> bool:
    """Return whether a file is named like a list of classes."""
    return path.name.lower() in _CLASS_LISTS or path.suffix.lower() == ".names"


def yaml_files(context: LoadContext) -> Iterator[Path]:
    """Yield the YAML files that describe a dataset, rather than a model or a training run."""
    return context.holding(_NAMES_KEY, ".yaml", ".yml")


def descriptions(labels: list[Path], context: LoadContext) -> list[Description]:
    """Return the source's descriptions, the most authoritative first.

    Raises:
        FileError: One cannot be used, so that no class id can be trusted.
    """
    listing, taken = context.listing, set(labels)
    usual = (path for path in listing.with_suffix(".yaml", ".yml") if path.name in _USUAL_YAML)
    lists = [
        p
        for p in listing.with_suffix(".txt", ".names", ".labels")
        if is_class_list(p) and p not in taken
    ]
    paths = {*usual, *yaml_files(context), *lists}
    if not paths:  # The source may be one split, or some piped files.
        folders = {listing.scanned} if listing.scanned else {label.parent for label in labels}
        above = {each for folder in folders for each in layout.folders_above(folder)}
        names = (*_USUAL_YAML, *_CLASS_LISTS)
        paths = {path for folder in above for path in files_named(folder, names)} - taken
    ranked = sorted(
        paths, key=lambda p: (len(p.parts), is_class_list(p), p.name not in _USUAL_YAML, p)
    )
    has_usual = any(path.name in _USUAL_YAML for path in paths)
    found = []
    for path in ranked:
        try:
            found.append(read_description(path, context.options.encoding))
        except FileError:
            if not has_usual or path.name in _USUAL_YAML or is_class_list(path):
                raise
            context.report("file-ignored", path, "it is not a dataset description")
    return found


def read_origins(labels: list[Path], context: LoadContext) -> dict[Path, Carried]:
    """Return what we wrote in `ORIGINS_NAME` above these label files, or raise `FileError`."""
    folders = {label.parent for label in labels}
    files = {each / ORIGINS_NAME for folder in folders for each in (folder, *folder.parents)}
    return {
        path.parent / image: origin
        for path in sorted(filter(os.path.isfile, files))
        for image, origin in parse_json(context.text(path), path, _ORIGINS).items()
    }


def read_splits(found: list[Description], labels: list[Path], context: LoadContext) -> None:
    """Assign images to splits by the descriptions, or else by Darknet's `train.txt` and such."""
    listing, taken = context.listing, set(labels)
    if listing.scanned is None:
        return
    own = [each for each in found if each.splits and each.path.is_relative_to(listing.root)]
    if not own:
        own = [
            Description(path, {}, {split: [path.name]})
            for path in listing.with_suffix(".txt")
            if path not in taken and (split := split_named(path.stem))
        ]
    # Several descriptions in one folder are alternatives, such as folds.
    rivals = {each.path.parent: each for each in reversed(own) if each.names}
    own = [each for each in own if not each.names or rivals[each.path.parent] is each]
    own = [each for each in own if each.splits.get("val") != [UNSPLIT_NAME]]
    places: dict[str, list[Path]] = {}
    for image in listing.images if own else ():
        place = str(image)
        while len(place) >= len(str(listing.root)) and place != os.path.dirname(place):
            places.setdefault(place, []).append(image)
            place = os.path.dirname(place)
    for split in SPLITS:
        for each in own:
            stated = each.splits.get(split, [])
            # YOLO demands a `val`, so an unsplit dataset names the same images twice.
            if split != "test" and stated == each.splits.get("val") == each.splits.get("train"):
                if split == "val":
                    _report_shared(each, context)
                continue
            for item in dict.fromkeys(stated):
                images = _images_at(item.replace("\\", "/"), each, split, places, context)
                layout.assign_split(images, split, each.path, context)


def _report_shared(owner: Description, context: LoadContext) -> None:
    """Report a `val` that is the `train`, unless an earlier release wrote it so for no split."""
    if owner.path.with_name(MANIFEST_NAME) not in context.listing.manifests:
        is_split = any(take_split(f"{item}/")[0] for item in owner.splits["val"])
        message = "its `val` names the same images as its `train`"
        context.report("leak" if is_split else "split-missing", owner.path, message)


def _images_at(
    stated: str, owner: Description, split: str, places: dict[str, list[Path]], context: LoadContext
) -> list[Path]:
    """Return the images in a folder or a list that a description names."""
    home = owner.path.parent
    bases = [
        os.path.join(home, owner.base.replace("\\", "/")),
        str(home),
        str(context.listing.root),
    ]
    for place in _guesses(stated, bases):
        if place in places:
            return places[place]
        if place.lower().endswith(".txt") and os.path.isfile(place):
            return list(_listed(Path(place), bases, places, context))
    if split == "train" and not context.listing.images:
        message = f"its images ({stated}) are not in its folder; name their folder as the source"
        context.report("image-missing", owner.path, f"{message}, with --labels {owner.path}")
    elif split != "test":  # Exports name a test split whether or not they have one.
        context.report("split-empty", owner.path, f"its `{split}` ({stated}) leads to no image")
    return []


def _listed(
    path: Path, bases: list[str], places: dict[str, list[Path]], context: LoadContext
) -> Iterator[Path]:
    bases = [str(path.parent), *bases]
    for line in layout.listed_lines(path, context):
        if line.lower().endswith(IMAGE_SUFFIXES):
            if place := next((each for each in _guesses(line, bases) if each in places), None):
                yield from places[place]
            else:
                context.report("image-missing", path, f"it lists {line!r}, which is not there")


def _guesses(stated: str, bases: list[str]) -> Iterator[str]:
    """Yield a path from each base, then ever shorter tails of it, since datasets get moved."""
    parts = stated.rstrip("/").split("/")[-64:]
    for start in range(len(parts)):
        # The tail `images` of an absent `../test/images` would claim another split's folder.
        if start and split_named(parts[start - 1]):
            return
        for base in bases:
            yield os.path.normpath(os.path.join(base, "/".join(parts[start:])))
