"""Deciding every output file's name and labels before any is written."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from xrayprep.dataset.manifest import Head, Record, Role
from xrayprep.dataset.model import SPLITS, Annotation, Dataset, Sample, Shape
from xrayprep.dataset.packed import PackedDefects
from xrayprep.errors import InputError, OutputError
from xrayprep.findings import Finding, errors_in, finding
from xrayprep.formats.paths import fold
from xrayprep.formats.registry import Format, Placed, format_named, in_split, not_kept, written_as
from xrayprep.geometry import Transform, transform_sample
from xrayprep.images.header import split_suffix
from xrayprep.images.pixels import Pixels
from xrayprep.images.writer import JPEG_QUALITY, can_copy, suffix_to_write
from xrayprep.store.names import OutputNames

_FORMAT_OF = {".tif": "tiff", ".tiff": "tiff", ".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}


@dataclass(frozen=True)
class Step:
    """Pixel work whose settings determine its result. Equal steps of one image run once.

    Attributes:
        settings: Recorded in the manifest; other settings mean that the file is made again.
        apply: From grey pixels to the result.
        measure: From the same pixels to further arguments of `apply`, which the manifest records.
        portable: Both may run in other processes, since they change nothing in this one's memory.
    """

    settings: dict[str, Any]
    apply: Callable[..., Pixels]
    measure: Callable[[Pixels], dict[str, Any]] | None = None
    portable: bool = False


@dataclass(frozen=True)
class Product:
    """One image file to make from an input.

    Attributes:
        placed: Its sample, as it will be, and its paths.
        step: Pixel work, done first.
        transform: A move, made second.
        copied: The input's bytes serve unchanged.
        quality: JPEG quality.
        role: `image`, or `preview` for a picture that is not part of the dataset.
    """

    placed: Placed
    step: Step | None = None
    transform: Transform | None = None
    copied: bool = False
    quality: int = JPEG_QUALITY
    role: Role = "image"


class Correction(msgspec.Struct, frozen=True):
    """Where an image's labels came from, if from `review`'s copy and not from its input.

    Attributes:
        file: The label file of the copy, relative to the manifest.
        reviewed: The hash of the labels that were reviewed.
        replaces: The hash of the labels that its input has.
        taken: A hash of each edit that the image has had, with its file. None is taken twice.
    """

    file: str
    reviewed: str
    replaces: str
    taken: tuple[str, ...] = ()


@dataclass(frozen=True)
class Task:
    """An input and all that is made from its one decode.

    Attributes:
        sample: The input.
        products: What is made of it.
        record: Its record, if it lies in the output itself and only moves.
        correction: To be recorded with its labels.
    """

    sample: Sample
    products: list[Product]
    record: Record | None = None
    correction: Correction | None = None


@dataclass
class Plan:
    """A whole run.

    Attributes:
        dataset: The input; it gives the class table and the findings so far.
        format: The label format to write, or None.
        tasks: The work.
        kept: If the caller has decided what stays of earlier runs, those images; all else goes.
        head: What the manifest is to remember of the splits.
        from_output: Some images or labels exist only in the output, so its old files go last.
        per_image: Go on for the good images, where labels are per image, when some are bad.
        decoded: Every input is known to decode, so a plain copy need not check that.
    """

    dataset: Dataset
    format: Format | None
    tasks: list[Task]
    kept: list[Placed] | None = None
    head: Head | None = None
    from_output: bool = False
    per_image: bool = False
    decoded: bool = False

    @property
    def whole(self) -> bool:
        """Whether the plan covers the whole output: a split folder does, unless it is filtered."""
        complete = self.dataset.scanned is not None and not self.dataset.subset
        return self.kept is not None or (complete and len(self.dataset.splits) > 1)


def with_suffix(name: str, suffix: str) -> str:
    """Return a name with its image suffix replaced, or with the suffix added if it has none."""
    return split_suffix(name)[0] + suffix


def place(sample: Sample, layout: Format | None) -> Placed:
    """Return where a sample goes; an unlabelled one has no label file."""
    placed = layout.place(sample) if layout else Placed(sample, in_split(sample), None)
    return placed if sample.labelled else placed._replace(label=None)


def rewritten(sample: Sample, suffix: str | None = None, **changes: Any) -> Sample:
    """Return a sample as it is once encoded by us: as `suffix`, or else with its depth kept."""
    suffix = suffix or suffix_to_write(sample.header, sample.name)
    header = replace(sample.header.written_as(_FORMAT_OF[suffix.lower()]), **changes)
    return replace(sample, name=with_suffix(sample.name, suffix), header=header)


def unchanged(sample: Sample, layout: Format | None) -> Product:
    """Return a copy of an image: its own bytes, unless other programs would misread them."""
    labels = layout.name if layout else None
    if can_copy(sample.header, sample.name, labels):
        return Product(place(sample, layout), copied=True)
    suffix = suffix_to_write(sample.header, sample.name, labels)
    return Product(place(rewritten(sample, suffix), layout), quality=100)


def moved(product: Product, name: str, transform: Transform, layout: Format | None) -> Product:
    """Return a moved copy of a product, under a name whose suffix may yet change."""
    sample = product.placed.sample
    sample = replace(sample, name=name, provenance=tuple(sorted({*sample.provenance, "augmented"})))
    sample = rewritten(transform_sample(sample, transform))
    quality = product.quality if product.step else JPEG_QUALITY
    return Product(place(sample, layout), product.step, transform, quality=quality)


def format_to_write(dataset: Dataset, to: str | None) -> Format | None:
    """Return the format that was asked for, or else the one that was read."""
    # Images that the user declares sound have labels now, which need a format.
    name = to or dataset.format or ("labelme" if any(s.labelled for s in dataset.samples) else None)
    return format_named(to or written_as(name)) if name else None


def for_format(dataset: Dataset, layout: Format | None) -> Dataset:
    """Return the samples that a labelled output can hold, reporting what it cannot.

    Raises:
        InputError: No image is labelled.
    """
    if layout is None:
        return dataset
    findings = [*dataset.findings, *unlabelled_findings(dataset, "it is left out")]
    labelled = tuple(sample for sample in dataset.samples if sample.labelled)
    if not labelled:
        advice = "label some, or pass --unlabelled-as-sound if they have no defects"
        doubtful = errors_in(findings) or all(sample.doubtful for sample in dataset.samples)
        cause = "no labels are usable" if doubtful else f"no image is labelled; {advice}"
        raise InputError(f"{dataset.root}: {cause}", dataset.findings)
    return in_format(replace(dataset, samples=labelled, findings=tuple(findings)), layout)


def in_format(dataset: Dataset, layout: Format | None) -> Dataset:
    """Return a dataset without the keys that only its own format has, reporting every loss."""
    if layout is None:
        return dataset
    findings = [*dataset.findings, *layout.losses(dataset)]
    if layout.name != dataset.format:
        what = (
            f"{layout.name} has no place for other {dataset.format} keys, such as notes and flags"
        )
        findings += not_kept(dataset, _count_extras, what)
        dataset = replace(dataset, samples=tuple(map(_without_extras, dataset.samples)), extra=None)
    return replace(dataset, findings=tuple(findings))


def unlabelled_findings(dataset: Dataset, consequence: str) -> list[Finding]:
    """Return a warning for each image without usable labels."""
    repair = "Repair its labels; it is never taken as sound."
    return [
        replace(
            finding("unlabelled", each.path, f"its labels are unusable; {consequence}"), fix=repair
        )
        if each.doubtful
        else finding("unlabelled", each.path, f"it has no label file; {consequence}")
        for each in dataset.samples
        if not (each.labelled or "model-labelled" in each.provenance)  # Reading names those.
    ]


_EXPRESSED = {"group_id", "flags", "difficult"}
"""Carried keys whose meaning the dataset type holds as well."""


def _count_extras(sample: Sample) -> int:
    def carries(extra: dict[str, Any] | None) -> bool:
        flags = (extra or {}).get("flags")
        if isinstance(flags, dict):
            flags = set(flags) - {"iscrowd", "difficult"}
        return bool(extra) and bool(flags or set(extra or ()) - _EXPRESSED)

    defects = () if _has_plain_defects(sample) else sample.defects
    owners: list[Sample | Annotation | Shape] = [
        sample,
        *defects,
        *(s for a in defects for s in a.shapes),
    ]
    return sum(carries(owner.extra) for owner in owners if owner.extra)


def _without_extras(sample: Sample) -> Sample:
    def bare(annotation: Annotation) -> Annotation:
        if not (annotation.extra or any(shape.extra for shape in annotation.shapes)):
            return annotation
        shapes = tuple(replace(shape, extra=None) for shape in annotation.shapes)
        return replace(annotation, shapes=shapes, extra=None)

    if not _has_plain_defects(sample):
        sample = replace(sample, annotations=tuple(map(bare, sample.defects)))
    return replace(sample, extra=None) if sample.extra else sample


def _has_plain_defects(sample: Sample) -> bool:
    return not sample.defects or isinstance(sample.defects, PackedDefects)


def splits_apart(plan: Plan) -> list[Task]:
    """Return the tasks with a folder per split, if its layout has none and a name needs one."""
    if not (plan.format and (place_apart := plan.format.place_apart)):
        return plan.tasks
    splits: dict[str, str | None] = {}
    images = [each.placed for task in plan.tasks for each in task.products if each.role == "image"]
    if all(
        splits.setdefault(fold(posixpath.splitext(image)[0]), sample.split) == sample.split
        for sample, image, _ in images
    ):
        return plan.tasks

    def apart(product: Product) -> Product:
        placed = place_apart(product.placed.sample)
        placed = placed._replace(label=product.placed.label and placed.label)
        return dataclasses.replace(product, placed=placed) if product.role == "image" else product

    return [dataclasses.replace(t, products=list(map(apart, t.products))) for t in plan.tasks]


def check_names(tasks: Sequence[Task]) -> None:
    """Refuse outputs that would share a name, also on a disk that ignores case."""
    OutputNames().check((name, t.sample.path) for t in tasks for name in paths_of(t.products))


def check_listable(tasks: Sequence[Task], index: Iterable[str]) -> None:
    """Refuse names with line breaks where their split is listed with one image to a line."""
    names = {posixpath.basename(path) for path in index}
    listed = {split for split in SPLITS if f"{split}.txt" in names}
    message = "its name has a line break, which this format's lists of images cannot hold"
    broken = [
        replace(finding("name-unusable", task.sample.path, message), fix="Rename it, or use COCO.")
        for task in tasks
        if (placed := task.products[0].placed).sample.split in listed
        and len(placed.image.splitlines()) > 1
    ]
    if broken:
        raise OutputError("some images could not be listed", broken)


def paths_of(products: Iterable[Product]) -> list[str]:
    """Return the image and label files of some products."""
    return [path for each in products for path in (each.placed.image, each.placed.label) if path]
