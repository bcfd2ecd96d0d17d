"""What a dataset's defects look like, and how its boxes are drawn round them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep.images.pixels import Pixels
from xrayprep.simulation.backdrop import (
    Levels,
    grain_of,
    has_surround,
    levels_of,
    overview,
    step_of,
)
from xrayprep.simulation.outlines import Points
from xrayprep.simulation.shapes import DEFECT_KINDS
from xrayprep.simulation.specimens import Cutting, Specimen, cut_out

Example: TypeAlias = tuple[Pixels, NDArray[np.floating], NDArray[np.int64]]
"""Grey pixels, boxes (N x 4 as left, top, right, bottom) and their class indices (N)."""

_T = TypeVar("_T")

_KEPT_PER_CLASS = 256
_KEPT_IMAGES = 1024
_CUTS_PER_IMAGE = 12
# Fewer measured defects than this say too little to overrule a default.
_ENOUGH = 5
_LOOSE = 0.8
_NAMES = {
    "crack": r"cracks?|tears?",
    "inclusion": r"inclusions?|slag|dross",
    "pore": r"pores?|porosity|blow ?holes?|gas|bubbles?|voids?",
    "shrinkage": r"shrink(age|s)?|sponge",
}
# Per kind: its length in pixels in an image of up to 1024 a side.
_LENGTHS = {"crack": (16, 150), "inclusion": (5, 40), "pore": (5, 64), "shrinkage": (14, 130)}
_COMMONNESS = {"crack": 0.07, "inclusion": 0.07, "pore": 0.75, "shrinkage": 0.11}
_FILM_SHARE = 0.25
_SURROUNDED_SHARE = 0.2
_OTHER_POLARITY = 0.04
# The share of defects that may be longer than those that were asked for.
_BEYOND_WANTED = 0.25
# No defect is longer than this share of an image's side, unless that is asked for or seen.
_LONGEST_SHARE = 0.3
_MOST_DRAWN_OUT = 3
_LEAST_BLUR = 0.65
# People leave more room round a defect in an unsharp image: so many pixels at so much grain.
_GRAINS, _MARGINS = (0.5, 0.65), (0.0, 8.0)


@dataclass(frozen=True)
class BoxStyle:
    """How a dataset draws boxes: a side is ``margin + growth * extent``, and at least ``least``.

    All are in pixels. The default is a tight box.
    """

    margin: float = 0.0
    growth: float = 1.0
    least: float = 0.0

    def around(self, outline: Points, scale: float = 1.0) -> Points:
        """Return the box of an outline, in an image that was resized by ``scale``."""
        low, high = outline.min(axis=0), outline.max(axis=0)
        sides = np.maximum(self.margin * scale + self.growth * (high - low), self.least * scale)
        return np.asarray(np.concatenate([low + high - sides, low + high + sides]) / 2)

    def extent(self, side: float) -> float:
        """Return the visible extent that a box's side stands for."""
        return max((side - self.margin) / self.growth, side / 4)


@dataclass(frozen=True, eq=False)
class Synthetic:
    """One kind of synthetic defect for one class.

    Attributes:
        label: The index of the class.
        kind: One of `DEFECT_KINDS`.
        dark: Whether it is darker than its surroundings.
        odds: How often it is planted, beside the others.
        lengths: Equally likely lengths in pixels, from the least to the greatest.
    """

    label: int
    kind: str
    dark: bool
    odds: float
    lengths: Points


@dataclass(frozen=True, eq=False)
class Habits:
    """What `plant` needs to know of a dataset. `learn_habits` makes one.

    Attributes:
        real: Defects cut out of the dataset's images.
        drawn: Synthetic defects in the dataset's sizes, polarities and classes.
        style: How boxes are drawn.
        blur: The images' unsharpness, as a Gaussian's sigma in pixels.
        levels: Grey levels that most images reach at both ends, or None if none was seen.
        step: The distance between two grey levels, with white at 1.
        negative: Whether thick metal is bright, as on film.
        surround: Whether the darkest area may be a collimator. If not, it is the thickest metal.
    """

    real: tuple[Specimen, ...]
    drawn: tuple[Synthetic, ...]
    style: BoxStyle
    blur: float
    levels: Levels | None
    step: float
    negative: bool = False
    surround: bool = True

    def for_whole(self, pixels: Pixels, *, resized: bool = False) -> "Habits":
        """Return the habits for a whole image and its windows: it shows its exposure and depth.

        A ``resized`` image has grey levels between the original's, so it does not show its depth.
        """
        cells = overview(pixels)[0]
        return replace(self, levels=levels_of(cells), step=self.step if resized else step_of(cells))


def usual_lengths(kind: str, side: float) -> tuple[float, float]:
    """Return the least and greatest length of a kind, in images whose mean side is given."""
    low, high = _LENGTHS[kind]
    high_here = min(high * math.sqrt(max(1, side / 1024)), _LONGEST_SHARE * side)
    return low, max(high_here, 1.5 * low)


def kind_named(name: str) -> str | None:
    """Return the one of `DEFECT_KINDS` that a class name means, if any."""
    words = re.sub(r"[\W_\d]+", " ", name.casefold())
    # "Shrinkage porosity" is shrinkage, so pores come last.
    for kind in ("crack", "inclusion", "shrinkage", "pore"):
        if re.search(rf"\b({_NAMES[kind]})\b", words):
            return kind
    return None


def learn_habits(
    examples: Iterable[Example],
    classes: Sequence[str] = (),
    *,
    negative: bool = False,
    kinds: Sequence[str] = DEFECT_KINDS,
    lengths: tuple[float, float] | None = None,
) -> Habits:
    """Measure a dataset's images and labelled defects, in one pass and in bounded memory.

    Args:
        examples: Images with their boxes; sound images help too. Pixels are integers, or floats
            from 0 to 1, and must be scaled in size and brightness as `plant` will get them.
        classes: The names that the labels index. A class whose name means one of `DEFECT_KINDS`
            gets synthetic defects of that kind, and an only class of another name gets all kinds.
            Other classes get only their own real defects.
        negative: Thick metal is bright and the open beam dark, as on film. Labelled defects may
            show that too.
        kinds: The kinds of synthetic defects.
        lengths: The least and greatest length in pixels of the defects that must be found. Most
            synthetic ones are in this range, and the rest are longer.

    Returns:
        The same habits for the same examples in the same order. Without labelled defects they
        are physical defaults: bright cavities, dark inclusions, and boxes that are tight in sharp
        images and have a margin in unsharp ones.
    """
    for kind in sorted(set(kinds) - set(DEFECT_KINDS)):
        raise UsageError(f"no kind of defect {kind!r}: choose from {', '.join(DEFECT_KINDS)}")
    if lengths and not 0 < lengths[0] <= lengths[1] < math.inf:
        raise UsageError(f"lengths must be above 0 and in order, not {lengths}")
    rng = np.random.default_rng(0)
    images: _Reservoir[tuple[float, ...]] = _Reservoir(_KEPT_IMAGES)
    known: dict[int, _Class] = defaultdict(_Class)
    brightest = 0
    for pixels, given, labels in examples:
        boxes = np.asarray(given, np.float64).reshape(-1, 4)
        if len(boxes) != len(labels) or not np.isfinite(boxes).all():
            raise UsageError("each box needs four finite numbers and one label")
        measured = _measure(pixels, negative)
        images.add(measured, rng)
        _, air = Levels(measured[0], measured[1]).metal(negative=False)
        for index in rng.permutation(len(boxes))[:_CUTS_PER_IMAGE].tolist():
            label = int(labels[index])
            known[label].sides.add(boxes[index, 2:] - boxes[index, :2], rng)
            if cutting := cut_out(pixels, boxes, index, label):
                known[label].cuttings.add(cutting, rng)
                brightest += cutting.specimen.dark and cutting.background > air
    # Dark defects where a positive would show the open beam are the cavities of a film.
    cut = sum(each.cuttings.seen for each in known.values())
    negative = negative or brightest > max(_ENOUGH, _FILM_SHARE * cut)

    levels, step, grain, side, surround = None, 0.0, 0.0, 1024.0, True
    if images.kept:
        darks, brights, steps, grains, sides, surrounds = np.array(images.kept).T
        # A collimator belongs to the station, so a few images that show one speak for all.
        surround = negative or bool(surrounds.mean() > _SURROUNDED_SHARE)
        # The open beam of nearly every image must lie beyond its end.
        low, high = (0.9, 0.25) if negative else (0.75, 0.1)
        levels = Levels(float(np.quantile(darks, low)), float(np.quantile(brights, high)))
        step, grain, side = (float(np.median(each)) for each in (steps, grains, sides))
    cuttings = [cutting for each in known.values() for cutting in each.cuttings.kept]
    all_sides = [sides for each in known.values() for sides in each.sides.kept]
    style = _fit_style(cuttings, all_sides, grain)
    names = list(classes) or [""] * (max(known, default=0) + 1)
    drawn = []
    for label, name in enumerate(names):
        named, seen = kind_named(name), known[label]
        own = [each for each in kinds if each == named or (not named and len(names) == 1)]
        for kind, dark, odds in _sorts(own, seen.dark_share, negative, named=bool(named)):
            sizes = _lengths(kind, seen, style, side, lengths)
            # A kind that is too long for most of the class's defects is that much rarer.
            fitting = sizes[sizes >= min(_LENGTHS[kind][0], lengths[0] if lengths else math.inf)]
            if named or len(own) == 1 or kind in ("pore", "inclusion"):
                fitting = sizes
            if len(fitting):
                drawn.append(Synthetic(label, kind, dark, odds * len(fitting), fitting))
    real = tuple(cutting.specimen for each in known.values() for cutting in each.typical())
    return Habits(
        real, tuple(drawn), style, max(grain, _LEAST_BLUR), levels, step, negative, surround
    )


@dataclass
class _Reservoir(Generic[_T]):
    """An even sample of a stream."""

    size: int
    kept: list[_T] = field(default_factory=list)
    seen: int = 0

    def add(self, item: _T, rng: np.random.Generator) -> None:
        self.seen += 1
        if len(self.kept) < self.size:
            self.kept.append(item)
        elif (place := int(rng.integers(self.seen))) < self.size:
            self.kept[place] = item


@dataclass
class _Class:
    """What was seen of one class: the sides of its boxes, and the defects that could be cut."""

    sides: _Reservoir[Points] = field(default_factory=lambda: _Reservoir(_KEPT_PER_CLASS))
    cuttings: _Reservoir[Cutting] = field(default_factory=lambda: _Reservoir(_KEPT_PER_CLASS))

    @property
    def dark_share(self) -> float | None:
        """The share that is darker than its surroundings, or None if too few were measured."""
        darks = [each.specimen.dark for each in self.cuttings.kept]
        if len(darks) < _ENOUGH:
            return None
        # A few of the other sign are more likely the part's own marks in a loose box.
        share = sum(darks) / len(darks)
        return share if 0.12 <= share <= 0.88 else float(round(share))

    def typical(self) -> list[Cutting]:
        """Return the cuttings whose polarity the class has."""
        share = self.dark_share
        return [each for each in self.cuttings.kept if share != float(not each.specimen.dark)]


def _measure(pixels: Pixels, negative: bool) -> tuple[float, ...]:
    """Return an image's dark and bright levels, grey step, grain, mean side and surround."""
    cells, _ = overview(pixels)
    levels = levels_of(cells)
    grain = grain_of(pixels, *levels.metal(negative=negative))
    side, surround = math.sqrt(pixels.size), has_surround(pixels, levels)
    return levels.dark, levels.bright, step_of(cells), grain or 0, side, surround


def _fit_style(cuttings: Sequence[Cutting], all_sides: Sequence[Points], grain: float) -> BoxStyle:
    """Fit the sides of boxes to the visible extents, by medians, which bad cuts do not move."""
    if not cuttings:
        margin = float(np.interp(grain, _GRAINS, _MARGINS))
        least = float(np.quantile(all_sides, 0.03)) if all_sides else 0.0
        return BoxStyle(margin, 1 + margin / 100, least)
    extents = np.concatenate([each.extent for each in cuttings])
    sides = np.concatenate([each.sides for each in cuttings])
    small, large = extents <= np.quantile(extents, 0.4), extents >= np.quantile(extents, 0.8)
    run = np.median(extents[large]) - np.median(extents[small])
    growth = 1.0
    if len(cuttings) >= _ENOUGH and run >= 4:
        growth = float(np.clip((np.median(sides[large]) - np.median(sides[small])) / run, 1, 2))
    # Only plain defects can be cut out, and people draw looser boxes round the faint ones.
    margin = max(0.0, float(np.quantile(sides - growth * extents, _LOOSE)))
    return BoxStyle(margin, growth, float(np.quantile(all_sides, 0.03)))


def _sorts(
    kinds: Sequence[str], dark_share: float | None, negative: bool, *, named: bool
) -> list[tuple[str, bool, float]]:
    """Return each kind of a class with its polarity and odds, given the share seen to be dark."""
    if named:
        # The square root evens out the classes, each of which has to be learnt.
        return [
            (
                kind,
                (kind == "inclusion") != negative if dark_share is None else dark_share > 0.5,
                math.sqrt(_COMMONNESS[kind]),
            )
            for kind in kinds
        ]
    if dark_share is None:
        # Few files say whether they are negatives, so every kind comes at both polarities.
        return [
            (kind, ((kind == "inclusion") != negative) != other, _COMMONNESS[kind] * share)
            for kind in kinds
            for other, share in ((False, 1 - _OTHER_POLARITY), (True, _OTHER_POLARITY))
        ]
    # Most defects are cavities, so the rarer sign is that of the inclusions.
    common, rare = dark_share > 0.5, min(dark_share, 1 - dark_share)
    sorts = [(k, common, _COMMONNESS[k] * (1 - rare)) for k in kinds if k != "inclusion"]
    if "inclusion" in kinds and (rare or len(kinds) < len(DEFECT_KINDS)):
        sorts.append(("inclusion", not common, rare or _COMMONNESS["inclusion"]))
    return sorts


def _lengths(
    kind: str, seen: _Class, style: BoxStyle, side: float, wanted: tuple[float, float] | None
) -> Points:
    """Return equally likely lengths: those asked for, or the class's own, or the kind's."""
    shares = np.linspace(0, 1, 64)
    low, high = usual_lengths(kind, side)
    if wanted:
        within = np.geomspace(*wanted, 64)
        beyond = np.geomspace(wanted[1], max(high, wanted[1]), 64)
        return np.sort([*within, *beyond[:: round(1 / _BEYOND_WANTED) - 1]])
    if not seen.sides.kept:
        # Small defects are the commoner, and the harder to learn.
        return np.asarray(low * (high / low) ** shares**1.2)
    short, long = np.sort(seen.sides.kept, axis=1).T
    if kind != "crack":
        # A long line of lack of fusion does not make pores of that length.
        long = np.minimum(long, _MOST_DRAWN_OUT * short)
    own = np.maximum([style.extent(each) for each in long], 3)
    # Some come evenly from the whole range, lest the most often imaged part set every size.
    low, high = np.quantile(own, [0.02, 0.97]).tolist()
    even = np.geomspace(0.85 * low, 1.15 * high, 48)
    return np.sort([*np.quantile(own, shares), *even])
