"""Folder conventions of the formats whose label files are known by their place."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats.entries import LoadContext
from xrayprep.formats.paths import absolute, fold, split_named, take_split, words_in
from xrayprep.images.header import split_suffix

IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
LABEL_FOLDERS = frozenset({"labels", "label", "annotations", "annotation", "xmls", "xml", "txt"})
_MASK_FOLDERS = {"masks", "mask", "gt", "ground_truth", "segmentationclass"}
_LAYOUT_FOLDERS = IMAGE_FOLDERS | LABEL_FOLDERS | _MASK_FOLDERS
_LAYOUT_ENDING = re.compile(r"[-_ ](?:images|imgs|labels|masks|annotations)$")

_Parts = tuple[str, ...]


class ImageFinder:
    """Finds a label file's image: its namesake beside it, or in the matching image folder.

    Two files are namesakes if `key` gives the same for their stems.
    """

    def __init__(self, context: LoadContext, key: Callable[[str], str] = fold) -> None:
        self._key = key
        given = filter(None, (context.options.images, context.options.masks))
        self._roots = (context.listing.root, *map(absolute, given))
        self._keys = functools.cache(self._folder_keys)
        self._images: dict[tuple[_Parts, str], list[Path]] = defaultdict(list)
        for image in context.listing.images:
            folder, name = os.path.split(image)
            stem = key(os.path.splitext(name)[0])
            for place in self._keys(folder):
                self._images[place, stem].append(image)

    def _folder_keys(self, text: str) -> list[_Parts]:
        """Return what a folder has in common with its counterpart, from strict to loose."""
        folder = Path(text)
        inside = [root for root in self._roots if folder.is_relative_to(root)]
        parts = [fold(part) for part in folder.parts]
        own = parts[len(inside[-1].parts) :] if inside else parts
        return [
            ("beside", text),
            ("twin", *("*" if part in _LAYOUT_FOLDERS else part for part in parts)),
            ("near", *(_LAYOUT_ENDING.sub("", p) for p in own if p not in _LAYOUT_FOLDERS)),
        ]

    def candidates(self, label: Path, name: str | None = None) -> list[Path]:
        """Return the images in a label file's place that have its name, or else `name`."""
        folder, file = os.path.split(label)
        name = name or os.path.splitext(file)[0]
        found = self._in_place(folder, name) or self._in_place(folder, split_suffix(name)[0])
        return _spelt(found, name) if len(found) > 1 else found

    def _in_place(self, folder: str, stem: str) -> list[Path]:
        key = self._key(stem)
        for place in self._keys(folder):
            if found := self._images.get((place, key)):
                return found
        return []

    def image(self, label: Path, stated: str = "") -> Path | None:
        """Return a label file's image, or None if there is none in its place.

        Its own name counts first: the name inside goes stale when a pair of files is renamed.

        Raises:
            FileError: Several images could be it.
        """
        name = stated.rpartition("/")[2]
        found = self.candidates(label) or (self.candidates(label, name) if name else [])
        if len(found) > 1 and len(found := _spelt(found, name)) > 1:
            raise ambiguous(label, found)
        return found[0] if found else None


def ambiguous(label: Path, images: list[Path]) -> FileError:
    """Return the error for a label file that several images could belong to."""
    message = f"{len(images)} images could be its own: {', '.join(map(str, images[:4]))}"
    return FileError(finding("image-ambiguous", label, message))


def split_of(path: Path, context: LoadContext) -> str | None:
    """Return the split of a file that labels many images, from its name or else its folder."""
    by_name = next(filter(None, map(split_named, reversed(words_in(path.stem)))), None)
    return by_name or take_split(context.listing.relative(path))[0]


def _spelt(images: list[Path], name: str) -> list[Path]:
    """Keep the images with exactly this name, with or without a suffix, if there are any."""
    return [image for image in images if name in (image.name, image.stem)] or images


def in_label_folder(path: Path, context: LoadContext) -> bool:
    """Return whether a file lies below a folder of the source that is named for labels."""
    folders = (context.listing.root.name, *context.listing.relative(path).split("/")[:-1])
    return any(folder.lower() in LABEL_FOLDERS for folder in folders)


def name_images(context: LoadContext) -> None:
    """Name every image by its path less the image folder, which a writer adds again."""
    for image in context.listing.images:
        *folders, file = context.listing.relative(image).split("/")
        for index, folder in enumerate(folders):
            if folder.lower() in IMAGE_FOLDERS:
                context.names[image] = "/".join([*folders[:index], *folders[index + 1 :], file])
                break


def folders_above(folder: Path) -> Iterator[Path]:
    """Yield a folder, then its parents for as long as they are part of the same layout."""
    yield folder
    while folder.name.lower() in _LAYOUT_FOLDERS or split_named(folder.name):
        folder = folder.parent
        yield folder


def assign_split(images: Iterable[Path], split: str, source: Path, context: LoadContext) -> None:
    """Put images in a split. One that is in another already stays there, and is a leak."""
    for image in images:
        if (first := context.splits.setdefault(image, split)) != split:
            message = f"it is in {first}, and {source.name} lists it for {split} as well"
            context.report("leak", image, message, other=source)


def listed_lines(path: Path, context: LoadContext) -> list[str]:
    """Return the paths in a list of images, with `/`, and report a list that cannot be read."""
    try:
        lines = context.text(path).replace("\\", "/").splitlines()
    except FileError as error:
        context.listing.findings.append(error.finding)
        return []
    return [text for line in lines if (text := line.strip())]
