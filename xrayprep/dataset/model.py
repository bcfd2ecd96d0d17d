"""Shapes, annotations, samples and datasets.

Coordinates are continuous zero-based pixels: pixel (0, 0) covers (0, 0) to (1, 1).
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NewType, overload

import msgspec

import xrayprep
from xrayprep.errors import UsageError, counted, near_match
from xrayprep.findings import Finding
from xrayprep.images.header import Header, Page

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SPLITS = ("train", "val", "test")
RESERVED_LABELS = ("__ignore__", "_background_")
LINE_WIDTH = 10.0
"""Width of a line and diameter of a point, in pixels, as in LabelMe's masks."""
_LABELS_IN_REPR = 5

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

BoxXYWH = NewType("BoxXYWH", tuple[float, float, float, float])
"""Left, top, width, height."""

Provenance = Literal["simulated", "planted", "augmented", "model-labelled"]
"""A way in which an image or its labels are not a real, checked exposure."""

Kind = Literal[
    "polygon", "oriented_rectangle", "rectangle", "circle", "line", "linestrip", "point", "mask"
]


class Shape(msgspec.Struct, frozen=True, gc=False):
    """One drawn figure.

    Attributes:
        kind: How to read `points`.
        points: x, y, x, y and so on. A rectangle or a mask has its box; a circle has its
            centre and a point on its rim.
        mask: For a mask, the pixels inside it, covering its box.
        width: For a line or a point, its thickness.
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    kind: Kind
    points: Sequence[float]
    mask: NDArray[np.bool_] | None = None
    width: float = LINE_WIDTH
    extra: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<Shape {self.kind}: {counted(len(self.points) // 2, 'point')}>"


class Annotation(msgspec.Struct, frozen=True, gc=False):
    """One defect: the part of its shapes that lies inside its box.

    Attributes:
        label: The class name.
        box: Its bounds, inside the image.
        shapes: Its parts; at least one. A defect known only by its box has one rectangle.
        index: Zero-based position of its first shape in the label file.
        crowd: A region of many defects, which COCO scoring ignores.
        difficult: Pascal VOC's mark for a defect that scoring ignores.
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    label: str
    box: Box
    shapes: tuple[Shape, ...]
    index: int = 0
    crowd: bool = False
    difficult: bool = False
    extra: dict[str, Any] | None = None

    @property
    def xywh(self) -> BoxXYWH:
        """The box as left, top, width, height."""
        left, top, right, bottom = self.box
        return BoxXYWH((left, top, round(right - left, 9), round(bottom - top, 9)))

    @property
    def box_only(self) -> bool:
        """Whether the box says all that is known of its outline."""
        return len(self.shapes) == 1 and self.shapes[0].kind == "rectangle"

    def __repr__(self) -> str:
        box = ", ".join(f"{edge:g}" for edge in self.box)
        return f"<Annotation {self.label!r}: box ({box}), {counted(len(self.shapes), 'shape')}>"


class Source(msgspec.Struct, frozen=True, gc=False):
    """The original that an image was derived from: its name, and a hash of its bytes."""

    name: str
    digest: str = ""


class Reviewed(msgspec.Struct, frozen=True, gc=False):
    """What an image of `review`'s copy stands for, as its label file states it.

    Attributes:
        name: Its name in the source that was reviewed.
        split: Its split there.
        image: The hash of its file there.
        labels: The hash of its labels there.
    """

    name: str
    split: Annotated[str, msgspec.Meta(pattern=r"^(train|val|test)\Z")] | None
    image: str
    labels: str


class Sample(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One image and what is known of it.

    Attributes:
        name: Its relative path, with `/`, without split or layout folders.
        path: The file that holds its pixels: a label file if it is `embedded`.
        header: Its size, depth and tags.
        annotations: Its defects. Empty for a sound part, None if nobody labelled it. It may only
            act as a tuple, so compare defects with `==`, and give `tuple(...)` to a serialiser.
        doubtful: It is unlabelled because its labels cannot be used, so it may have defects.
        reserved: Shapes named `__ignore__` or `_background_`, which are never classes.
        label_path: The file that its labels came from.
        embedded: The image exists only inside its label file.
        page: The page that is read, if the file is a stack.
        split: `train`, `val`, `test` or None.
        group: Images that share a group stay in one split.
        source: Its original, if xrayprep derived it.
        provenance: Why it is no real, checked exposure, sorted; empty if it is one.
        digest: The hash of its file as xrayprep wrote it, if it did.
        image_id: Its id in the COCO file that it was read from.
        reviewed: What it stands for, if it was read from the copy that `review` made.
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    name: str
    path: Path
    header: Header
    annotations: Sequence[Annotation] | None = None
    doubtful: bool = False
    reserved: tuple[Annotation, ...] = ()
    label_path: Path | None = None
    embedded: bool = False
    page: Page = None
    split: str | None = None
    group: str | None = None
    source: Source | None = None
    provenance: tuple[Provenance, ...] = ()
    digest: str | None = None
    image_id: int | str | None = None
    reviewed: Reviewed | None = None
    extra: dict[str, Any] | None = None

    @property
    def ignored_regions(self) -> list[Annotation]:
        """Its `__ignore__` shapes, in which a detection is neither right nor wrong."""
        return [each for each in self.reserved if each.label == "__ignore__"]

    @property
    def width(self) -> int:
        """Pixels across."""
        return self.header.width

    @property
    def height(self) -> int:
        """Pixels down."""
        return self.header.height

    @property
    def labelled(self) -> bool:
        """Whether someone checked it, whether or not they found a defect."""
        return self.annotations is not None

    @property
    def defects(self) -> Sequence[Annotation]:
        """Its annotations, none if it is unlabelled."""
        return () if self.annotations is None else self.annotations

    @property
    def labels(self) -> Sequence[str]:
        """The class of each of its defects."""
        return labels_of(self.defects)

    @property
    def summary(self) -> str:
        """Its split, size and defects, in a few words."""
        labels = _commonest(self.labels)
        state = labels or ("sound" if self.labelled else "unlabelled")
        return ", ".join(filter(None, (self.split, f"{self.width}×{self.height}", state)))

    def __repr__(self) -> str:
        return f"<Sample {self.name!r}: {self.summary}>"

    def _repr_png_(self) -> bytes:
        return xrayprep.sample_png(self)


class Dataset(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """Samples and their class table.

    It has a length and iterates like its samples. `dataset[0]` and `dataset["a.tif"]` give a
    sample; `dataset[:10]`, and a list of positions or names, give a dataset. A name that several
    splits have is given as `val/a.tif`.

    Attributes:
        samples: Sorted by split and name.
        classes: Class names; a class's id is its position.
        format: The label format that was read, or None for bare images.
        root: The folder that relative paths start from.
        scanned: The folder that was searched, if the source was one.
        subset: It was filtered or sliced, so its source may hold other images too.
        findings: Faults and doubts met while reading.
        encoding: The code page of its label files that are not Unicode.
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    format: str | None
    root: Path
    scanned: Path | None = None
    subset: bool = False
    findings: tuple[Finding, ...] = ()
    encoding: str | None = None
    extra: dict[str, Any] | None = None

    @property
    def files(self) -> set[Path]:
        """The image and label files that its samples come from."""
        return {path for each in self.samples for path in (each.path, each.label_path) if path}

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that hold an image, in their usual order."""
        present = {sample.split for sample in self.samples}
        return tuple(split for split in SPLITS if split in present)

    def filter(
        self,
        predicate: Callable[[Sample], object] | None = None,
        *,
        split: str | Iterable[str] | None = None,
        label: str | Iterable[str] | None = None,
    ) -> Dataset:
        """Return the samples that meet every condition, with all their defects and class ids.

        Args:
            predicate: Says whether to keep a sample.
            split: Keep this split, or any of these.
            label: Keep the samples that show a defect of this class, or of any of these.

        Raises:
            UsageError: There is no such split or class.
        """
        if not (predicate is None or callable(predicate)):
            raise UsageError(f"filter takes a function, split= or label=, not {predicate!r:.40}")
        splits, labels = _chosen("split", split, SPLITS), _chosen("class", label, self.classes)
        samples = (
            sample
            for sample in self.samples
            if (split is None or sample.split in splits)
            and (label is None or not labels.isdisjoint(sample.labels))
            and (predicate is None or predicate(sample))
        )
        return msgspec.structs.replace(self, samples=tuple(samples), subset=True)

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each defect, as `pandas.DataFrame` takes them.

        The keys are `image`, `split`, `part`, `label`, the box's `x`, `y`, `width` and `height`,
        the outline's `area`, and `crowd`.
        """
        from xrayprep.dataset import areas

        pairs = [(sample, defect) for sample in self.samples for defect in sample.defects]
        keys = ("image", "split", "part", "label", "x", "y", "width", "height", "area", "crowd")
        rows = (
            (sample.name, sample.split, sample.group, each.label, *each.xywh, area, each.crowd)
            for (sample, each), area in zip(pairs, areas([d for _, d in pairs]), strict=True)
        )
        return [dict(zip(keys, row, strict=True)) for row in rows]

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    def __contains__(self, item: object) -> bool:
        return item in (self._by_name if isinstance(item, str) else self.samples)

    @overload
    def __getitem__(self, key: int | str) -> Sample: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, key: slice | Iterable[int | str]) -> Dataset: ...

    def __getitem__(self, key: int | slice | Iterable[int | str]) -> Sample | Dataset:
        if isinstance(key, slice):
            return msgspec.structs.replace(self, samples=self.samples[key], subset=True)
        if not isinstance(key, Iterable):
            return self.samples[key]
        if not isinstance(key, str):
            import numpy as np

            keys = list(key)
            if any(isinstance(each, bool | np.bool_) for each in keys):
                raise UsageError("choose samples by a condition with `filter`, not with a mask")
            chosen = {id(self[each]) for each in keys}
            return self.filter(lambda sample: id(sample) in chosen)
        if key not in self._by_name:
            raise KeyError(f"no image {key!r}{near_match(key, self._by_name)}")
        first, *others = self._by_name[key]
        if others:
            raise KeyError(f"several images are named {key!r}; put the split and a / before it")
        return first

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Sample]]:
        names = defaultdict(list)
        for sample in self.samples:
            names[sample.name].append(sample)
            if sample.split:
                names[f"{sample.split}/{sample.name}"].append(sample)
        return dict(names)

    def __repr__(self) -> str:
        sizes = Counter(sample.split for sample in self.samples)
        splits = ", ".join(f"{sizes[split]:,} {split}" for split in self.splits)
        labels = _commonest(label for sample in self.samples for label in sample.labels)
        clauses = (counted(len(self), "image"), splits, labels or "no defects")
        return f"<Dataset: {'; '.join(filter(None, clauses))}>"

    def _repr_html_(self) -> str:
        # Pictures need the layers above this one, so they come by the package's lazy names.
        return xrayprep.dataset_html(self)


def labels_of(defects: Sequence[Annotation]) -> Sequence[str]:
    """Return each defect's class. Packed defects know theirs without being unpacked."""
    return getattr(defects, "labels", None) or [each.label for each in defects]


def _chosen(noun: str, names: str | Iterable[str] | None, known: Sequence[str]) -> set[str]:
    """Return one name or several as a set, or raise `UsageError` for an unknown one."""
    chosen = set() if names is None else {names} if isinstance(names, str) else set(names)
    for name in sorted(chosen.difference(known)):
        raise UsageError(f"no {noun} {name!r}{near_match(name, known)}")
    return chosen


def _commonest(labels: Iterable[str]) -> str:
    """Return such a text as `3 'pore', 1 'crack'`, of bounded length."""
    ranked = Counter(labels).most_common()
    shown = [f"{count:,} {label[:40]!r}" for label, count in ranked[:_LABELS_IN_REPR]]
    return ", ".join([*shown, "…"] if len(ranked) > _LABELS_IN_REPR else shown)
