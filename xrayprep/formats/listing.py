"""Listing the files of a source."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from mimetypes import types_map
from pathlib import Path
from urllib.parse import unquote

from xrayprep.dataset.manifest import MANIFEST_NAME
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats.find_masks import find_masks
from xrayprep.formats.origin import ORIGINS_NAME
from xrayprep.formats.paths import absolute, before_upload, fold, path_order
from xrayprep.formats.read_options import ReadOptions
from xrayprep.images.signatures import is_image, why_unread
from xrayprep.text import StrPath

GDXRAY_TABLE = "ground_truth.txt"
OPAQUE_LABEL_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".mat", ".npz", ".pkl", ".parquet", ".tfrecord", ".roi"),
)
"""Labels are often kept in such files, which we cannot look into."""

_LABEL_SUFFIXES = (
    *(".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels", ".csv", ".tsv"),
    *(".jsonl", ".ndjson", ".geojson", *OPAQUE_LABEL_SUFFIXES),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_LITTER = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "System Volume Information")
_MOST_ROUTES = 4
"""Folders that link to each other would otherwise be listed by every route between them."""


@dataclass
class Listing:
    """The files of a source, as sorted absolute paths.

    Attributes:
        root: The folder that relative paths start from.
        scanned: The folder that was searched, or None if files were named one by one.
        raw: The layout of frames without a header, if there are any.
        images: The pictures that are no masks.
        masks: The masks.
        manifests: Our manifests in and above the source.
        findings: Paths that could not be listed.
    """

    root: Path
    scanned: Path | None = None
    raw: str | None = None
    images: list[Path] = field(default_factory=list)
    masks: dict[Path, None] = field(default_factory=dict)
    manifests: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _others: dict[str, list[Path]] = field(default_factory=dict)

    @property
    def label_files(self) -> list[Path]:
        """The files whose suffix label files have."""
        return self.with_suffix(*_LABEL_SUFFIXES)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Return the label files and the like that end so, in any case."""
        return [path for suffix in suffixes for path in self._others.get(suffix, ())]

    def discard(self, gone: Container[Path]) -> None:
        """Forget some label files and masks. A copy of the listing keeps them."""
        self.masks = {path: None for path in self.masks if path not in gone}
        self._others = {
            suffix: [path for path in files if path not in gone]
            for suffix, files in self._others.items()
        }

    def named(self, stem: str) -> list[Path]:
        """Return the images of this name, or of the name that Label Studio changed into it."""
        found = self.by_stem.get(fold(stem)) or self.by_stem.get(fold(unquote(stem)))
        return found or self._by_uploaded_stem.get(_as_uploaded(before_upload(stem)), [])

    @functools.cached_property
    def _by_uploaded_stem(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self.by_stem.items():
            index[_as_uploaded(stem)] += images
        return dict(index)

    @functools.cached_property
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

    def ignore(self, path: StrPath, otherwise: str | None = None) -> None:
        """Warn of a file that is not read, if it may hold pictures or there is another reason."""
        if types_map.get(os.path.splitext(path)[1].lower(), "").startswith("image/"):
            otherwise = "it is named as a picture, but is none that we read"
        if reason := why_unread(path, self.raw) or otherwise:
            self.findings.append(finding("file-ignored", path, reason))

    def add(self, paths: Iterable[str]) -> None:
        """Sort files into images, manifests and possible label files."""
        as_path = functools.cache(Path)  # A folder is parsed once, and not again for each file.
        for path in sorted(set(paths), key=path_order):
            folder, _, name = path.rpartition(os.sep)
            suffix = os.path.splitext(name)[1].lower()
            labels = suffix in _LABEL_SUFFIXES
            if name == MANIFEST_NAME:
                self.manifests.append(Path(path))
            elif name.endswith(ORIGINS_NAME):
                continue  # The YOLO reader looks for it, also above the source.
            elif not (labels or is_image(path, self.raw)):
                self.ignore(path)
            elif not path.isascii() and _UNDECODED.search(path):
                self.findings.append(finding("name-unusable", path, "its path is not Unicode"))
            else:
                files = self._others.setdefault(suffix, []) if labels else self.images
                files.append(as_path(folder + os.sep) / name)


def _as_uploaded(stem: str) -> str:
    """Return a name as a web upload leaves it: spaces become `_`, and punctuation goes."""
    return re.sub(r"[^\w.-]", "", fold(stem).replace(" ", "_"))


def list_source(source: StrPath | Iterable[StrPath], options: ReadOptions) -> Listing:
    """List a folder recursively, or the named files with the label files beside them.

    Raises:
        InputError: A single path does not exist.
    """
    base = None if options.images is None else absolute(options.images)
    if isinstance(source, str | os.PathLike) and is_description(source):
        source = absolute(source).parent
    if not isinstance(source, str | os.PathLike):
        listing = Listing(base or Path.cwd(), raw=options.raw)
        paths = _named([absolute(path) for path in source], listing)
    elif os.path.isdir(source):
        listing = Listing(absolute(source), scanned=absolute(source), raw=options.raw)
        paths = list(_walk(listing.root, listing.findings))
        if base:
            paths += _pictures(base, listing)
        if frames := set(map(os.path.realpath, options.calibration_files)):
            paths = [path for path in paths if os.path.realpath(path) not in frames]
    elif os.path.isfile(source):
        listing = Listing(base or absolute(source).parent, raw=options.raw)
        paths = _named([absolute(source)], listing)
    else:
        raise InputError(f"{os.fspath(source)}: no such file or folder")
    if excluded := tuple(os.path.join(absolute(path), "") for path in options.exclude):
        paths = [path for path in paths if not (path + os.sep).startswith(excluded)]
    folders = {listing.scanned} if listing.scanned else {Path(path).parent for path in paths}
    above = {each / MANIFEST_NAME for folder in folders for each in (folder, *folder.parents)}
    listing.add([*paths, *(str(path) for path in above if os.path.isfile(path))])
    if not os.path.isfile(source if isinstance(source, str | os.PathLike) else ""):
        _take_masks(find_masks(listing.images, listing.scanned), listing)
    if options.masks is not None:
        if not os.path.isdir(folder := absolute(options.masks)):
            raise UsageError(f"--masks {os.fspath(options.masks)} is not a folder")
        if folder != listing.scanned:  # Otherwise they lie beside their images.
            _take_masks(set(map(Path, _pictures(folder, listing))), listing)
    return listing


def _pictures(folder: Path, listing: Listing) -> list[str]:
    """Return the pictures of a further folder, and name those that we cannot read."""
    paths = {path: _is_picture(path, listing) for path in _walk(folder, listing.findings)}
    if not (listing.scanned and folder.is_relative_to(listing.scanned)):
        for path, picture in paths.items():
            if not (picture or path.lower().endswith(_LABEL_SUFFIXES)):
                listing.ignore(path)
    return [path for path, picture in paths.items() if picture]


def _is_picture(path: StrPath, listing: Listing) -> bool:
    return not os.fspath(path).lower().endswith(_LABEL_SUFFIXES) and is_image(path, listing.raw)


def _take_masks(masks: set[Path], listing: Listing) -> None:
    if masks:
        listing.masks |= dict.fromkeys(sorted(masks, key=path_order))
        listing.images = [image for image in listing.images if image not in masks]


def _walk(folder: Path, findings: list[Finding]) -> Iterator[str]:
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
    """Return whether a file stands for its folder, as a YAML, GDXray's table or DICOMDIR does."""
    name = os.path.basename(path).lower()
    known = name in (GDXRAY_TABLE, "dicomdir") or name.endswith((".yaml", ".yml"))
    return known and os.path.isfile(path)


def _named(paths: list[Path], listing: Listing) -> list[str]:
    """Expand folders, and pair each image or label file with its namesakes."""
    found: list[str] = []
    neighbours: dict[Path, dict[str, list[str]]] = {}
    for path in dict.fromkeys(paths):
        if os.path.isdir(path):
            found.extend(_walk(path, listing.findings))
        elif not os.path.isfile(path):
            listing.findings.append(finding("image-missing", path, "the file does not exist"))
        elif (picture := _is_picture(path, listing)) or path.suffix.lower() in _LABEL_SUFFIXES:
            if path.parent not in neighbours:
                neighbours[path.parent] = defaultdict(list)
                for name in os.listdir(path.parent):
                    neighbours[path.parent][os.path.splitext(name)[0]].append(name)
            namesakes = (str(path.parent / name) for name in neighbours[path.parent][path.stem])
            # Reading a pipe would never end.
            files = [each for each in namesakes if os.path.isfile(each) or not os.path.exists(each)]
            found += [str(path), *(each for each in files if _is_picture(each, listing) != picture)]
        elif len(paths) == 1:
            listing.images.append(path)
        else:
            listing.ignore(path, "it is no image or label file")
    return found
