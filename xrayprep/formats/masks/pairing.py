"""Finding each mask's image, by the first naming rule that fits any mask of the source."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from xrayprep.formats import layout
from xrayprep.formats.entries import LoadContext
from xrayprep.formats.find_masks import AFFIX, LAST_WORD, MASK_FOLDER, MASK_WORD
from xrayprep.formats.paths import absolute, best_matches, fold, number_in, split_named

_IMAGE_WORD = re.compile(r"(?<![a-z])(?:images?|imgs?|raw|orig(?:inal)?|input|x-?ray)(?![a-z])")


class _Match(NamedTuple):
    """The images that could be a mask's, and the class that its folder or name gives it."""

    images: list[Path]
    label: str | None = None


def paired_masks(context: LoadContext) -> Iterator[tuple[Path, list[tuple[Path, str | None]]]]:
    """Yield images with their masks, and for each mask the class that its path names, if any."""
    listing, given = context.listing, context.options.masks
    masks = [m for m in listing.masks if not given or m.is_relative_to(absolute(given))]
    if classed := [m for m in masks if "SegmentationObject" not in m.parts]:
        context.used.update(set(masks) - set(classed))  # VOC's same areas, numbered one by one.
        masks = classed
    for rule in (_by_name, _by_start, _by_rest, _by_number):
        found = rule(masks, context)
        if any(match.images for match in found.values()):
            break
    pairs = defaultdict(list)
    for mask, (images, label) in found.items():
        if len(images) == 1:
            # Only the masks of one folder, or of a folder per class, can be meant to add up.
            home = mask.parents[1] if label == mask.parent.name else mask.parent
            pairs[images[0], home].append((mask, label))
        elif images:
            context.report_error(layout.ambiguous(mask, images), *images)
        elif listing.scanned or not given:
            # A folder of masks may serve more images than this source holds.
            code = "file-ignored" if given and rule is not _by_number else "image-missing"
            context.report(code, mask, "it is a mask, and neither name nor number gives its image")
        else:
            context.used.add(mask)
    return ((image, own) for (image, _), own in pairs.items())


def _by_name(masks: list[Path], context: LoadContext) -> dict[Path, _Match]:
    """Pair `a` and `a_mask` with `a`."""
    finder = layout.ImageFinder(context)

    def match(mask: Path) -> _Match:
        name, folder = AFFIX.sub("", mask.stem), mask.parent
        if found := finder.candidates(mask) or finder.candidates(mask, name):
            return _Match(found)
        per_class = MASK_FOLDER.fullmatch(folder.parent.name) and not split_named(folder.name)
        found = finder.candidates(folder, name) if per_class else []
        if found and not MASK_FOLDER.fullmatch(folder.name):
            return _Match(found, folder.name)
        namesakes = context.in_split_of(mask, context.listing.named(name))
        stated = f"{folder.as_posix()}/{namesakes[0].name}" if namesakes else ""
        return _Match(best_matches(namesakes, stated, mask))

    return {mask: match(mask) for mask in masks}


def _by_start(masks: list[Path], context: LoadContext) -> dict[Path, _Match]:
    """Pair `a_defects`, `a_2` and `a_crack_mask` with `a`. The last names its class."""
    finder, found = layout.ImageFinder(context), {}
    for mask in masks:
        start, images = mask.stem, list[Path]()
        while not images and start != (start := LAST_WORD.sub("", start)):
            images = finder.candidates(mask, start)
        rest = MASK_WORD.sub("", mask.stem[len(start) :]).strip("-_. 0123456789")
        found[mask] = _Match(images, rest or None)
    # An ending that all masks share only says that they are masks, unless another word does.
    several = len({match.label for match in found.values() if match.images}) > 1
    return {
        mask: match if several or MASK_WORD.search(mask.stem) else _Match(match.images)
        for mask, match in found.items()
    }


def _by_rest(masks: list[Path], context: LoadContext) -> dict[Path, _Match]:
    """Pair `a_mask` with `a_img`, and `mask` with `image`."""
    return _by_key(masks, context, lambda s: _IMAGE_WORD.sub("", fold(MASK_WORD.sub("", s))))


def _by_number(masks: list[Path], context: LoadContext) -> dict[Path, _Match]:
    """Pair `W0002_0003` with `W0001_0003`, unless another mask beside it has that number too."""
    found = _by_key(masks, context, lambda s: s if (n := number_in(s)) is None else str(n))
    uses = Counter((mask.parent, number_in(mask.stem)) for mask in masks)
    return {m: found[m] if uses[m.parent, number_in(m.stem)] == 1 else _Match([]) for m in masks}


def _by_key(
    masks: list[Path], context: LoadContext, key: Callable[[str], str]
) -> dict[Path, _Match]:
    finder, anywhere = layout.ImageFinder(context, key), defaultdict(list)
    for image in context.listing.images:
        anywhere[key(image.stem)].append(image)
    return {
        mask: _Match(finder.candidates(mask) or context.in_split_of(mask, anywhere[key(mask.stem)]))
        for mask in masks
    }
