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
from xrayprep.simulation.backdrop import Levels, grain_of, levels_of, overview, step_of, to_unit
from xrayprep.simulation.shapes import DEFECT_KINDS
from xrayprep.simulation.specimens import Cutting, Points, Specimen, cut_out, draw_specimen

Example: TypeAlias = tuple[Pixels, NDArray[np.floating], NDArray[np.int64]]
"""Grey pixels, boxes (N x 4 as left, top, right, bottom) and their class indices (N)."""

_T = TypeVar("_T")

_KEPT_PER_CLASS = 256
_KEPT_IMAGES = 1024
_CUTS_PER_IMAGE = 12
_DRAWN = 256
# Fewer measured defects than this say too little to overrule a default.
_ENOUGH = 5
_LOOSE = 0.8
# The least visibility: noise alone reaches about 4 somewhere in an image.
_FAINT = 6.5
_NAMES = {
    "crack": r"cracks?|tears?",
    "inclusion": r"inclusions?|slag|dross",
    "pore": r"pores?|porosity|blow ?holes?|gas|bubbles?|voids?",
    "shrinkage": r"shrink(age|s)?|sponge",
}
# Per kind: its length in pixels in an image of up to 1024 a side, and the least that shows it.
_LENGTHS = {"crack": (20, 80), "inclusion": (5, 16), "pore": (4, 16), "shrinkage": (14, 60)}
_SHORTEST = {"crack": 14, "inclusion": 3, "pore": 3, "shrinkage": 10}
_COMMONNESS = {"crack": 0.12, "inclusion": 0.1, "pore": 0.53, "shrinkage": 0.25}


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
class Habits:
    """What `plant` needs to know of a dataset. `learn_habits` makes one.

    Attributes:
        real: Defects cut out of the dataset's images.
        drawn: Synthetic defects in the dataset's sizes, polarities and classes.
        style: How boxes are drawn.
        visibility: The range of a defect's peak, in deviations of the background at its scale.
        exponent: The most that a defect changes the logarithm of the intensity.
        levels: Grey levels that most images reach at both ends, or None if none was seen.
        step: The distance between two grey levels, with white at 1.
        negative: Whether thick metal is bright, as on film.
    """

    real: tuple[Specimen, ...]
    drawn: tuple[Specimen, ...]
    style: BoxStyle
    visibility: tuple[float, float]
    exponent: float
    levels: Levels | None
    step: float
    negative: bool = False

    def for_whole(self, pixels: Pixels) -> "Habits":
        """Return the habits for a whole image, which shows its own exposure and depth."""
        return replace(self, levels=None, step=step_of(overview(pixels)[0]))


def kind_named(name: str) -> str | None:
    """Return the one of `DEFECT_KINDS` that a class name means, if any."""
    words = re.sub(r"[\W_\d]+", " ", name.casefold())
    # "Shrinkage porosity" is shrinkage, so pores come last.
    for kind in ("crack", "inclusion", "shrinkage", "pore"):
        if re.search(rf"\b({_NAMES[kind]})\b", words):
            return kind
    return None


def learn_habits(
    examples: Iterable[Example], classes: Sequence[str] = (), *, negative: bool = False
) -> Habits:
    """Measure a dataset's images and labelled defects, in one pass and in bounded memory.

    Args:
        examples: Images with their boxes; sound images help too. Pixels are integers, or floats
            from 0 to 1, and must be scaled in size and brightness as `plant` will get them.
        classes: The names that the labels index. A class whose name means one of `DEFECT_KINDS`
            gets synthetic defects of that kind, and an only class of another name gets all kinds.
            Other classes get only their own real defects.
        negative: Thick metal is bright and the open beam dark, as on film.

    Returns:
        The same habits for the same examples in the same order. Without labelled defects they
        are physical defaults: bright cavities, dark inclusions and tight boxes.
    """
    rng = np.random.default_rng(0)
    images: _Reservoir[tuple[float, ...]] = _Reservoir(_KEPT_IMAGES)
    known: dict[int, _Class] = defaultdict(_Class)
    for pixels, given, labels in examples:
        boxes = np.asarray(given, np.float64).reshape(-1, 4)
        if len(boxes) != len(labels) or not np.isfinite(boxes).all():
            raise UsageError("each box needs four finite numbers and one label")
        images.add(_measure(pixels), rng)
        for index in rng.permutation(len(boxes))[:_CUTS_PER_IMAGE].tolist():
            label = int(labels[index])
            known[label].sides.add(boxes[index, 2:] - boxes[index, :2], rng)
            if cutting := cut_out(pixels, boxes, index, label):
                known[label].cuttings.add(cutting, rng)

    levels, step, grain, side = None, 0.0, 0.7, 1024.0
    if images.kept:
        darks, brights, steps, grains, sides = np.array(images.kept).T
        # The open beam of nearly every image must lie beyond its end.
        low, high = (0.9, 0.25) if negative else (0.75, 0.1)
        levels = Levels(float(np.quantile(darks, low)), float(np.quantile(brights, high)))
        step, grain, side = (float(np.median(each)) for each in (steps, grains, sides))
    cuttings = [cutting for each in known.values() for cutting in each.cuttings.kept]
    style = _fit_style(cuttings, [sides for each in known.values() for sides in each.sides.kept])
    plain, exponent = 16.0, 0.5
    if len(cuttings) >= _ENOUGH:
        plain = float(np.clip(np.quantile([each.visibility for each in cuttings], 0.9), 14, 24))
        strong = np.quantile([each.exponent for each in cuttings], 0.95)
        exponent = float(np.clip(1.5 * strong, 0.3, 0.9))

    names = list(classes) or [""] * (max(known, default=0) + 1)
    kinds = {label: kind_named(name) for label, name in enumerate(names)}
    drawable = [label for label, kind in kinds.items() if kind or len(names) == 1]
    scale = max(1.0, side / 1024)
    drawn = tuple(
        _draw(label, kinds[label], known[label], style, grain, scale, negative, rng)
        for label in (drawable * _DRAWN)[: max(_DRAWN, len(drawable))]
    )
    real = tuple(cutting.specimen for each in known.values() for cutting in each.typical())
    return Habits(real, drawn, style, (_FAINT, plain), exponent, levels, step, negative)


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


def _measure(pixels: Pixels) -> tuple[float, ...]:
    """Return an image's dark and bright levels, its grey step, its blur and its mean side."""
    cells, stride = overview(pixels)
    levels = levels_of(cells)
    middle = np.abs(cells - (levels.dark + levels.bright) / 2).argmin()
    row, column = (max(0, int(at) * stride - 24) for at in np.unravel_index(middle, cells.shape))
    grain = grain_of(to_unit(pixels[row : row + 48, column : column + 48]))
    return levels.dark, levels.bright, step_of(cells), max(0.7, grain or 0), math.sqrt(pixels.size)


def _fit_style(cuttings: Sequence[Cutting], all_sides: Sequence[Points]) -> BoxStyle:
    """Fit the sides of boxes to the visible extents, by medians, which bad cuts do not move."""
    if not cuttings:
        return BoxStyle(least=float(np.quantile(all_sides, 0.03)) if all_sides else 0.0)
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


def _draw(
    label: int,
    kind: str | None,
    seen: _Class,
    style: BoxStyle,
    grain: float,
    scale: float,
    negative: bool,
    rng: np.random.Generator,
) -> Specimen:
    """Draw a defect for a class, of its kind if it has one, and else of any that suits."""
    share = seen.dark_share
    length = None
    if seen.sides.kept:
        lengths = np.array(seen.sides.kept).max(axis=1)
        # Some come evenly from the whole range, lest the most often imaged part set every size.
        low, high = np.log(np.maximum(np.quantile(lengths, [0.02, 0.97]), 1))
        side = math.exp(rng.uniform(low, high)) if rng.random() < 0.35 else rng.choice(lengths)
        length = style.extent(float(side))
    if kind is None:
        if share is None:
            share = 1 - _COMMONNESS["inclusion"] if negative else _COMMONNESS["inclusion"]
        dark = rng.random() < share
        # Most defects are cavities, so the rarer sign is that of the inclusions.
        dense = dark != (share > 0.5)
        cavities = [
            each
            for each in DEFECT_KINDS
            if each != "inclusion" and _SHORTEST[each] <= max(length or math.inf, 3)
        ]
        odds = np.array([_COMMONNESS[each] for each in cavities])
        kind = "inclusion" if dense else str(rng.choice(cavities, p=odds / odds.sum()))
    else:
        dark = (kind == "inclusion") != negative if share is None else share > 0.5
    if length is None:
        length = scale * math.exp(rng.uniform(*np.log(_LENGTHS[kind])))
    softness = 0.0 if kind == "crack" else rng.uniform(0, 0.07) * length
    sigma = math.hypot(grain * rng.uniform(0.8, 1.5), softness)
    # The blur widens the outline by about a sigma.
    length = max(length - sigma, _SHORTEST[kind])
    return draw_specimen(kind, length, sigma, dark=dark, label=label, rng=rng)
