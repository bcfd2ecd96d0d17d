"""Writing YOLO datasets in Ultralytics' layout."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import yaml

from xrayprep.dataset.model import SPLITS, Annotation, Dataset, Sample
from xrayprep.dataset.regions import outlines
from xrayprep.dataset.shapes import box_differs
from xrayprep.errors import InputError
from xrayprep.findings import Finding, finding
from xrayprep.formats.carried import carried_of, carries, unseen_regions
from xrayprep.formats.origin import ORIGINS_NAME
from xrayprep.formats.paths import split_named
from xrayprep.formats.registry import Format, Placed, defects_not_kept, in_split
from xrayprep.formats.yolo import rings
from xrayprep.formats.yolo.description import UNSPLIT_NAME

_MOST_BITS = 16
_NO_VAL = "YOLO trainers need a val split, and this dataset has none; `xrayprep split` makes one"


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


def index_paths(placed: Sequence[Placed]) -> set[str]:
    """Return the paths of `data.yaml` and of the files beside it."""
    origins = [ORIGINS_NAME] if any(carries(each.sample) for each in placed) else []
    return {"data.yaml", *_splits(placed)[1], *origins}


def index_files(placed: Sequence[Placed], dataset: Dataset) -> dict[str, bytes]:
    """Return `data.yaml`, the lists of images that it names, and the images' origins.

    It has no `path`, so that the other paths start from wherever the file is.
    """
    splits, lists = _splits(placed)
    content = splits | {"nc": len(dataset.classes), "names": dict(enumerate(dataset.classes))}
    note = "" if any(each.sample.split == "val" for each in placed) else f"# {_NO_VAL}.\n"
    texts = {name: "".join(f"./{image}\n" for image in images) for name, images in lists.items()}
    texts["data.yaml"] = note + yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    if origins := {p.image: carried_of(p.sample) for p in placed if carries(p.sample)}:
        files[ORIGINS_NAME] = msgspec.json.format(msgspec.json.encode(origins), indent=1) + b"\n"
    return files


def _splits(placed: Sequence[Placed]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return each split's folder or list, and the images in each list.

    Trainers demand `train` and `val`. An absent one is an empty list, so that a trainer stops
    rather than scores itself on the images that it trains on.
    """
    if not any(each.sample.split for each in placed):
        whole = _folder_of([each.image for each in placed]) if placed else "images"
        return {"train": whole, "val": UNSPLIT_NAME}, {UNSPLIT_NAME: []}
    splits, lists = {}, {}
    for split in SPLITS:
        images = [each.image for each in placed if each.sample.split == split]
        if split == "test" and not images:
            continue
        folder = _folder_of(images, split) if images else "."
        others = (each.image for each in placed if each.sample.split != split)
        if folder == "." or any(image.startswith(f"{folder}/") for image in others):
            folder = f"{split}.txt"
            lists[folder] = images
        splits[split] = folder
    return splits, lists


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
    yield from unseen_regions(dataset)


def cautions(placed: Sequence[Placed], earlier: Sequence[Placed]) -> Iterator[Finding]:
    """Yield what a trainer will lose of the files as they are written.

    Raises:
        InputError: No trainer could open some of the images, and the folder has none such yet.
    """
    unreadable = [each.sample for each in placed if each.sample.header.bits > _MOST_BITS]
    if unreadable and not any(each.sample.header.bits > _MOST_BITS for each in earlier):
        fix = (
            "`enhance --to yolo` and `prepare --to yolo` write 8 bits; `--to coco` keeps them all."
        )
        message = "YOLO trainers cannot open an image of floats or of more than 16 bits"
        faults = (Finding("not-kept", "error", str(each.path), message, fix) for each in unreadable)
        raise InputError("no YOLO trainer could read this dataset", list(faults))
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


FORMAT = Format(
    "yolo", place, losses, label_files, index_files, index_paths=index_paths, cautions=cautions
)
