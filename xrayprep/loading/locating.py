"""Finding the image of a label file whose stated path leads nowhere."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path, PurePosixPath

from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.labelme import embedded_image
from xrayprep.formats.paths import best_matches, fold
from xrayprep.images.pixels import Pixels
from xrayprep.images.reader import decode_image, read_image

_COMPARED_SIDE = 512
_SAME_PICTURE = 0.5
"""Least correlation of fine detail between an image and LabelMe's JPEG preview of it."""


def locate_images(entries: list[Entry], context: LoadContext) -> list[Entry]:
    """Return the entries that have an image of their own, on disk or embedded; report the rest."""
    taken = {entry.image for entry in entries if entry.image}
    labels = [] if all(entry.image for entry in entries) else [e.label_path for e in entries]
    beside = {(label.parent, fold(label.stem)) for label in labels}
    claims: dict[Path, list[Entry]] = defaultdict(list)
    for entry in entries:
        try:
            if entry.image is None:
                entry.image = _search(entry, context, taken, beside)
            claims[entry.image or entry.label_path].append(entry)
        except FileError as error:
            context.report_error(error, entry.stated, entry.label_path)
    for image, rivals in claims.items():
        _report_namesake(rivals[0], context, taken)
        for entry, other in zip(rivals[1:], rivals, strict=False):
            message = f"it labels {image}, and so does {other.label_path}"
            context.report("image-ambiguous", entry.label_path, message, other=other.label_path)
            context.mark_unread(image, entry.label_path, other.label_path)
    return [rivals[0] for rivals in claims.values() if len(rivals) == 1]


def _report_namesake(entry: Entry, context: LoadContext, taken: set[Path]) -> None:
    """Warn of a label file that was copied or renamed for one image but still states another."""
    label = entry.label_path
    if entry.image and not entry.name and entry.image.stem != label.stem:
        for image in context.listing.by_stem.get(fold(label.stem), ()):
            if image.parent == label.parent and image not in taken:
                message = f"it is named after {image.name}, but states and labels {entry.stated!r}"
                context.report("image-relocated", label, message, other=image)
                context.mark_unread(image)


def _search(
    entry: Entry, context: LoadContext, taken: set[Path], beside: set[tuple[Path, str]]
) -> Path | None:
    """Return the image, or None if only the embedded one is left."""
    label, stated = entry.label_path, PurePosixPath(entry.stated)
    own_place = (label.parent, fold(label.stem))
    stems = dict.fromkeys(map(fold, (stated.stem, stated.name, label.stem)))
    for stem in stems:
        candidates = [
            image
            for image in context.in_split_of(label, context.listing.named(stem))
            # An image with a label file of its own beside it belongs to that one.
            if image not in taken
            and ((image.parent, stem) == own_place or (image.parent, stem) not in beside)
        ]
        candidates = best_matches(candidates, entry.stated, label)
        trusted = len(candidates) == 1 and candidates[0].parent == label.parent
        if entry.has_embedded and candidates and not trusted:
            candidates = _like_embedded(candidates, label, context)
        if len(candidates) > 1:
            names = ", ".join(map(str, candidates[:4]))
            message = (
                f"{entry.stated!r} is not there, and {len(candidates)} files could be it: {names}"
            )
            raise FileError(finding("image-ambiguous", label, message))
        if candidates:
            message = (
                f"{entry.stated!r} is not there; using {context.listing.relative(candidates[0])}"
            )
            context.report("image-relocated", label, message, other=candidates[0])
            return candidates[0]
    if not entry.has_embedded:
        message = f"its image {entry.stated!r} is not there, and no other file can be it"
        raise FileError(finding("image-missing", label, message))
    message = f"{entry.stated!r} is not there; using the embedded copy, which may be an 8-bit JPEG"
    context.report("image-embedded", label, message)
    return None


def _like_embedded(candidates: list[Path], label: Path, context: LoadContext) -> list[Path]:
    """Return the candidate that shows the embedded picture, if one does."""
    try:
        data = embedded_image(label, context.options.encoding)
        preview = decode_image(data, label, grey=True).pixels
    except FileError:
        return candidates
    wanted = _detail(preview)
    if not wanted.any():
        return candidates
    scores = {}
    for image in candidates:
        options = context.options
        pixels = read_image(image, grey=True, page=options.page, raw=options.raw).pixels
        if pixels.shape == preview.shape:
            # LabelMe shows some white-is-zero files uninverted, so the sign says nothing.
            scores[image] = abs(float((wanted * _detail(pixels)).sum()))
    best = max(scores, key=scores.__getitem__, default=None)
    return [best] if best and scores[best] >= _SAME_PICTURE else []


def _detail(pixels: Pixels) -> Pixels:
    """Return a reduced, high-passed copy of unit length."""
    import cv2
    import numpy as np

    scale = min(1.0, _COMPARED_SIDE / max(pixels.shape))
    size = max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))
    small = cv2.resize(np.nan_to_num(pixels.astype(np.float32)), size, interpolation=cv2.INTER_AREA)
    detail = small - cv2.GaussianBlur(small, (0, 0), 3)
    length = float(np.linalg.norm(detail))
    return detail / length if length > 1e-4 * float(np.ptp(small)) > 0 else np.zeros_like(detail)
