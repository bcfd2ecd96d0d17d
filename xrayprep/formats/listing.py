"""Listing the files of a source."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from xrayprep.dataset.manifest import MANIFEST_NAME
from xrayprep.errors import InputError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import absolute, fold
from xrayprep.formats.read_options import ReadOptions
from xrayprep.images.header import IMAGE_SUFFIXES
from xrayprep.text import StrPath

_LABEL_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names")
_UNDECODED = re.compile("[\udc80-\udcff]")
_OTHER_PICTURES = (".avif", ".exr", ".gif", ".heic", ".jp2", ".jxl", ".pgm", ".ppm", ".raw")
_LITTER = ("__MACOSX", "$RECYCLE.BIN", "@eaDir")
_MOST_ROUTES = 4
"""Folders that link to each other would otherwise be listed by every route between them."""


@dataclass
class Listing:
    """The files of a source, as sorted absolute paths.

    Attributes:
        root: The folder that relative paths start from.
        scanned: The folder that was searched, or None if files were named one by one.
        images: Files with an image's suffix.
        manifests: Our manifests in and above the source.
        findings: Paths that could not be listed.
    """

    root: Path
    scanned: Path | None = None
    images: list[Path] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _others: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Return the label files and the like that end so, in any case."""
        return [path for suffix in suffixes for path in self._others[suffix]]

    def discard(self, paths: Iterable[Path]) -> None:
        """Forget some label files and the like."""
        if gone := set(paths):
            for suffix, files in self._others.items():
                self._others[suffix] = [path for path in files if path not in gone]

    @cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        """The images by their folded name without its suffix."""
        index = defaultdict(list)
        for image in self.images:
            index[fold(image.stem)].append(image)
        return dict(index)

    def relative(self, path: Path) -> str:
        """Return a path relative to the root; one outside it loses its `..` or its anchor."""
        text, root = str(path), os.path.join(self.root, "")
        if text.startswith(root):
            return text[len(root) :].replace(os.sep, "/")
        if self.scanned is None:
            # The name must not depend on the working folder or on the rest of the batch.
            return "/".join(path.parts[1:])
        shared = (
            len(Path(os.path.commonpath([path, self.root])).parts)
            if path.anchor == self.root.anchor
            else 1
        )
        return "/".join(path.parts[shared:])

    def add(self, paths: Iterable[str]) -> None:
        """Sort files into images, manifests and possible label files."""
        for path in sorted(set(paths)):
            suffix = os.path.splitext(path)[1].lower()
            if _UNDECODED.search(path) and suffix in (*IMAGE_SUFFIXES, *_LABEL_SUFFIXES):
                self.findings.append(finding("name-unusable", path, "its path is not Unicode"))
            elif suffix in IMAGE_SUFFIXES or _is_bare_dicom(path):
                self.images.append(Path(path))
            elif suffix in _LABEL_SUFFIXES:
                self._others[suffix].append(Path(path))
            elif os.path.basename(path) == MANIFEST_NAME:
                self.manifests.append(Path(path))
            elif suffix in _OTHER_PICTURES:
                self.findings.append(finding("file-ignored", path, f"{suffix} images are not read"))


def list_source(source: StrPath | Iterable[StrPath], options: ReadOptions) -> Listing:
    """List a folder recursively, or the named files with the label files beside them.

    Raises:
        InputError: A single path does not exist.
    """
    base = None if options.images is None else absolute(options.images)
    if isinstance(source, str | os.PathLike) and is_description(source):
        source = absolute(source).parent
    if not isinstance(source, str | os.PathLike):
        listing = Listing(base or Path.cwd())
        paths = _named([absolute(path) for path in source], listing)
    elif os.path.isdir(source):
        listing = Listing(absolute(source), scanned=absolute(source))
        paths = list(walk(listing.root, listing.findings))
        if base:
            paths += [path for path in walk(base, listing.findings) if _is_image(path)]
    elif os.path.isfile(source):
        listing = Listing(base or absolute(source).parent)
        paths = _named([absolute(source)], listing)
    else:
        raise InputError(f"{os.fspath(source)}: no such file or folder")
    if excluded := tuple(os.path.join(absolute(path), "") for path in options.exclude):
        paths = [path for path in paths if not (path + os.sep).startswith(excluded)]
    folders = {listing.scanned} if listing.scanned else {Path(path).parent for path in paths}
    above = {each / MANIFEST_NAME for folder in folders for each in (folder, *folder.parents)}
    listing.add([*paths, *(str(path) for path in above if os.path.isfile(path))])
    return listing


def walk(folder: Path, findings: list[Finding]) -> Iterator[str]:
    """Yield the files under a folder, following links but no loops, and skipping hidden names."""
    pending: deque[tuple[str, tuple[str, ...]]] = deque([(str(folder), ())])
    routes: Counter[tuple[str, str]] = Counter()
    while pending:
        current, above = pending.popleft()
        real = os.path.realpath(current)
        if real in above:
            continue
        try:
            with os.scandir(current) as scan:
                entries = [e for e in scan if e.name[0] != "." and e.name not in _LITTER]
        except OSError as error:
            findings.append(
                finding("image-unreadable", current, f"cannot list it: {error.strerror}")
            )
            continue
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft((entry.path, (*above, real)))
                elif entry.is_file():
                    yield entry.path
            elif os.path.isdir(entry):
                routes[real, entry.name] += 1
                if routes[real, entry.name] <= _MOST_ROUTES:
                    pending.append((entry.path, (*above, real)))
                elif routes[real, entry.name] == _MOST_ROUTES + 1:
                    message = f"this link was already followed by {_MOST_ROUTES} other routes"
                    findings.append(finding("file-ignored", entry.path, message))
            # A dead link is listed, so that it is reported. Reading a pipe would never end.
            elif os.path.isfile(entry) or not os.path.exists(entry):
                yield entry.path


def is_description(path: StrPath) -> bool:
    """Return whether a path is a YOLO dataset's YAML file, which stands for its folder."""
    return os.fspath(path).lower().endswith((".yaml", ".yml")) and os.path.isfile(path)


def _is_bare_dicom(path: str) -> bool:
    """Return whether a file is DICOM under one of its usual names: `IM0001`, or a dotted number."""
    name = os.path.basename(path)
    if name.upper() == "DICOMDIR" or ("." in name and not name.rpartition(".")[2].isdecimal()):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def _named(paths: list[Path], listing: Listing) -> list[str]:
    """Expand folders, and pair each image or label file with its namesakes."""
    found: list[str] = []
    neighbours: dict[Path, dict[str, list[str]]] = {}
    for path in dict.fromkeys(paths):
        if os.path.isdir(path):
            found.extend(walk(path, listing.findings))
        elif not os.path.isfile(path):
            listing.findings.append(finding("image-missing", path, "the file does not exist"))
        elif path.suffix.lower() in (*IMAGE_SUFFIXES, *_LABEL_SUFFIXES):
            if path.parent not in neighbours:
                neighbours[path.parent] = defaultdict(list)
                for name in os.listdir(path.parent):
                    neighbours[path.parent][os.path.splitext(name)[0]].append(name)
            is_image = _is_image(path.name)
            twins = [n for n in neighbours[path.parent][path.stem] if _is_image(n) != is_image]
            paired = (str(path.parent / name) for name in (path.name, *twins))
            found.extend(
                each for each in paired if os.path.isfile(each) or not os.path.exists(each)
            )
        elif _is_bare_dicom(str(path)):
            found.append(str(path))
        elif len(paths) == 1:
            listing.images.append(path)
        elif path.name != MANIFEST_NAME:
            listing.findings.append(finding("file-ignored", path, "it is no image or label file"))
    return found
