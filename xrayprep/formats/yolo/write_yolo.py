"""Writing YOLO datasets in Ultralytics' layout."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Sequence

import yaml

from xrayprep.dataset.model import SPLITS, Annotation, Dataset, Sample
from xrayprep.dataset.regions import outlines
from xrayprep.dataset.shapes import box_differs
from xrayprep.findings import Finding, finding
from xrayprep.formats.entries import split_named
from xrayprep.formats.registry import Placed, defects_not_kept, in_split, not_kept
from xrayprep.formats.yolo import rings

_UNSPLIT = (
    "# Not split: val repeats train, so scores mean nothing until `xrayprep split` has run.\n"
)


def place(sample: Sample) -> Placed:
    """Put the image under `images/<split>` and its labels under `labels/<split>`."""
    # Trainers find labels by replacing the last `images` in a path, so there may be only one.
    name = "/".join(part for part in in_split(sample).split("/") if part != "images")
    return Placed(sample, f"images/{name}", f"labels/{posixpath.splitext(name)[0]}.txt")


def has_outlines(samples: Iterable[Sample]) -> bool:
    """Return whether rows must be outlines. If one is, all are: trainers drop them from a mix."""
    return any(not each.box_only for sample in samples for each in sample.defects)


def label_files(placed: Sequence[Placed], dataset: Dataset) -> Iterator[bytes]:
    """Yield each image's rows; a sound image has an empty file."""
    ids = {name: number for number, name in enumerate(dataset.classes)}
    outlined = has_outlines(each.sample for each in placed)
    for sample, _, _ in placed:
        size = sample.width, sample.height
        rows = []
        for annotation in sample.defects:
            values = _outline(annotation) if outlined else _centred(annotation)
            # Twelve decimals give back a millionth of a pixel in any image.
            fractions = (f"{abs(v) / size[axis % 2]:.12f}" for axis, v in enumerate(values))
            rows.append(f"{ids[annotation.label]} {' '.join(fractions)}\n")
        yield "".join(rows).encode()


def _centred(annotation: Annotation) -> Sequence[float]:
    left, top, right, bottom = (round(edge, 6) for edge in annotation.box)
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def _outline(annotation: Annotation) -> Sequence[float]:
    return rings.join([[round(value, 6) for value in ring] for ring in outlines(annotation)[0]])


def index_files(placed: Sequence[Placed], dataset: Dataset) -> dict[str, bytes]:
    """Return `data.yaml`, and a list of images for each split that has no folder to itself.

    It has no `path`, so that the other paths start from wherever the file is.
    """
    files = {}
    content: dict[str, object] = {}
    for split in SPLITS:
        images = [each.image for each in placed if each.sample.split == split]
        if not images:
            continue
        folder = _folder_of(images, split)
        others = (each.image for each in placed if each.sample.split != split)
        if folder == "." or any(image.startswith(f"{folder}/") for image in others):
            folder = f"{split}.txt"
            files[folder] = "".join(f"./{image}\n" for image in images).encode(errors="replace")
        content[split] = folder
    note = "" if content else _UNSPLIT
    content = content or dict.fromkeys(("train", "val"), _folder_of([p.image for p in placed]))
    content |= {"nc": len(dataset.classes), "names": dict(enumerate(dataset.classes))}
    text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
    return files | {"data.yaml": (note + text).encode()}


def _folder_of(images: list[str], split: str | None = None) -> str:
    """Return the folder that holds all the images, going no deeper than the layout does."""
    parts = posixpath.commonpath([posixpath.dirname(image) for image in images]).split("/")
    own = [i for i, p in enumerate(parts) if p == "images" or (split and split_named(p) == split)]
    return "/".join(parts[: own[-1] + 1] if own else parts) or "."


def losses(dataset: Dataset) -> Iterator[Finding]:
    """Yield what YOLO cannot hold."""
    outlined = has_outlines(dataset.samples)
    yield from defects_not_kept(
        dataset,
        {
            "YOLO cannot mix boxes with outlines, so boxes become four-point outlines": (
                lambda each: outlined and each.box_only
            ),
            "YOLO outlines have no holes, so holes are filled": lambda each: outlines(each)[1],
            "YOLO takes a box from its outline, so one that differs is lost": box_differs,
            "YOLO has no crowd mark": lambda each: each.crowd,
            "YOLO has no difficult mark": lambda each: each.difficult,
        },
    )
    what = "YOLO has no place for `__ignore__` and `_background_` shapes"
    yield from not_kept(dataset, lambda sample: len(sample.reserved), what)


def cautions(placed: Sequence[Placed], earlier: Sequence[Placed]) -> Iterator[Finding]:
    """Yield what a trainer will lose of the files as they are written."""
    if deep := [each.sample for each in placed if each.sample.header.bits > 8]:
        message = (
            f"YOLO trainers read only 8 bits, and {len(deep)} image{'s' * (len(deep) > 1)} "
            "will keep more; `enhance --to yolo` and `prepare --to yolo` write 8-bit images"
        )
        yield finding("not-kept", deep[0].path, message)
    before = [each.sample for each in earlier if each.sample.defects]
    if before and not has_outlines(before) and has_outlines(each.sample for each in placed):
        message = (
            "an earlier batch has boxes and this one outlines, which trainers drop from such a "
            "mix; `convert` the whole folder to make them alike"
        )
        yield finding("not-kept", before[0].label_path or before[0].path, message)
