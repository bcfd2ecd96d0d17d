"""Shapes, annotations, samples and datasets.

Coordinates are continuous zero-based pixels: pixel (0, 0) covers (0, 0) to (1, 1).
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from xrayprep.findings import Finding
from xrayprep.images.header import Header, Page

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SPLITS = ("train", "val", "test")
RESERVED_LABELS = ("__ignore__", "_background_")
LINE_WIDTH = 10.0
"""Width of a line and diameter of a point, in pixels, as in LabelMe's masks."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

BoxXYWH = tuple[float, float, float, float]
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
        return left, top, round(right - left, 9), round(bottom - top, 9)

    @property
    def box_only(self) -> bool:
        """Whether the box says all that is known of its outline."""
        return len(self.shapes) == 1 and self.shapes[0].kind == "rectangle"


class Source(msgspec.Struct, frozen=True, gc=False):
    """The original that an image was derived from: its name, and a hash of its bytes."""

    name: str
    digest: str = ""


class Sample(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One image and what is known of it.

    Attributes:
        name: Its relative path, with `/`, without split or layout folders.
        path: The file that holds its pixels: a label file if it is `embedded`.
        header: Its size, depth and tags.
        annotations: Its defects. Empty for a sound part, None if nobody labelled it.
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
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    name: str
    path: Path
    header: Header
    annotations: tuple[Annotation, ...] | None = None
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
    extra: dict[str, Any] | None = None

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
    def defects(self) -> tuple[Annotation, ...]:
        """Its annotations, none if it is unlabelled."""
        return self.annotations or ()


class Dataset(msgspec.Struct, frozen=True, kw_only=True):
    """Samples and their class table.

    Attributes:
        samples: Sorted by split and name.
        classes: Class names; a class's id is its position.
        format: The label format that was read, or None for bare images.
        root: The folder that relative paths start from.
        scanned: The folder that was searched, if the source was one.
        findings: Faults and doubts met while reading.
        encoding: The code page of its label files that are not Unicode.
        extra: Keys of the format it came from that xrayprep only carries along.
    """

    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    format: str | None
    root: Path
    scanned: Path | None = None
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
