"""Making one input's files, from a single read and at most one decode."""

from __future__ import annotations

import functools
import os
import posixpath
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from xrayprep._version import __version__
from xrayprep.dataset.manifest import Record, digest_of
from xrayprep.dataset.model import Sample, Source
from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.formats.registry import Placed
from xrayprep.geometry import transform_image
from xrayprep.images.pixels import Pixels
from xrayprep.images.writer import encode_image
from xrayprep.loading.pixels import decode_sample, decoding_steps, non_finite, sample_bytes
from xrayprep.store.folder import OutputFolder
from xrayprep.store.plan import Product, Task
from xrayprep.store.staging import Staged, Staging

CORRECTED = "corrected"
"""The key of a record's `steps` that holds its `Correction`."""


class Context(NamedTuple):
    """What all the tasks of a plan share.

    Attributes:
        staging: Where their files go.
        encoding: The code page of label files that are not Unicode.
        labelled: Labels are written too.
        decoded: Every input is known to decode.
    """

    staging: Staging
    encoding: str | None
    labelled: bool
    decoded: bool


class Made(NamedTuple):
    """A file for each of a task's products, whether each was made anew, and any doubts."""

    files: list[Staged]
    fresh: list[bool]
    findings: list[Finding]


def make(context: Context, task: Task) -> Made:
    """Stage the task's image files that are not up to date, or raise `FileError`."""
    sample, staging = task.sample, context.staging
    data = sample_bytes(sample, context.encoding)
    digest = digest_of(data)
    source = sample.source or Source(sample.name, digest)
    made = Made([], [], [])
    decodes: dict[bool, Pixels] = {}
    results: dict[int, Pixels] = {}
    measured: dict[int, dict[str, Any] | None] = {}

    def decoded(*, grey: bool) -> Pixels:
        if grey not in decodes:
            decodes[grey], header = decode_sample(sample, data, grey=grey)
            if (header.width, header.height) != (sample.width, sample.height):
                raise FileError(finding("size-mismatch", sample.path, "it changed during the run"))
            made.findings.extend(non_finite(decodes[grey], sample.path))
        return decodes[grey]

    def encoded(product: Product) -> bytes:
        if product.copied:
            if not context.decoded:
                # A damaged file must not pass into a dataset. Grey is a JPEG's quickest check.
                decoded(grey=sample.header.format == "jpeg" and len(task.products) == 1)
            return data
        if step := product.step:
            if id(step) not in results:
                raw = decoded(grey=True)
                found = measured[id(step)] = step.measure(raw) if step.measure else None
                results[id(step)] = step.apply(raw, **found or {})
                if _is_flat(results[id(step)]) and not _is_flat(raw):
                    message = f"{product.placed.image} came out as one grey level"
                    made.findings.append(finding("image-blank", sample.path, message))
            pixels = results[id(step)]
        else:
            pixels = decoded(grey=False)
        if product.transform:
            pixels = transform_image(pixels, product.transform)
        suffix = os.path.splitext(product.placed.image)[1]
        notes = product.placed.sample.header.notes
        return encode_image(pixels, suffix, quality=product.quality, **notes)

    for product in task.products:
        placed = product.placed
        steps = _steps(product, sample)
        settings = msgspec.json.encode(
            [__version__, digest, steps, product.step and product.step.settings]
        )
        record = Record(
            placed.image,
            product.role,
            key=digest_of(settings),
            input=input_name(sample.path, staging.root),
            input_digest=digest,
            source=source,
            group=placed.sample.group,
            provenance=placed.sample.provenance,
            labels=_labels(product, context),
            label_digest=label_digest(placed.sample) if product.role == "image" else "",
            recipe=placed.sample.header.recipe,
            steps=steps or None,
        )
        if task.record:
            record = _inherited(record, task.record, copied=product.copied)
        if task.correction:
            steps = (record.steps or {}) | {CORRECTED: msgspec.to_builtins(task.correction)}
            record = replace(record, steps=steps, label_digest=label_digest(placed.sample))
        staged = staging.kept(record)
        made.fresh.append(staged is None or staged.file is not None)
        if staged is None:
            try:
                content = encoded(product)
            except (ValueError, MemoryError) as error:
                message = f"cannot make {placed.image}: {str(error) or 'not enough memory'}"
                raise FileError(finding("image-unreadable", sample.path, message)) from error
            found = measured.get(id(product.step), record.measured)
            staged = staging.stage(replace(record, measured=found), content)
        made.files.append(staged)
    return made


def copy_image(
    folder: OutputFolder, sample: Sample, product: Product, encoding: str | None = None
) -> None:
    """Write one claimed image, which is known to decode and has labels, or raise `FileError`."""
    context = Context(folder.staging, encoding, labelled=True, decoded=True)
    folder.commit(*make(context, Task(sample, [product])).files)


def as_written(placed: Placed, record: Record, root: Path) -> Placed:
    """Return a product's image as it lies in the output."""
    sample = replace(
        placed.sample,
        path=root / placed.image,
        label_path=root / placed.label if placed.label else None,
        embedded=False,
        digest=record.digest,
        source=record.source,
    )
    return Placed(sample, placed.image, placed.label)


def _labels(product: Product, context: Context) -> Literal["written", "unusable"] | None:
    if product.role != "image":
        return None
    sample = product.placed.sample
    if sample.labelled and context.labelled:
        return "written"
    return "unusable" if sample.doubtful else None


def label_digest(sample: Sample) -> str:
    """Return a hash of all that a person says of an image by labelling it."""
    labels: list[object] = [
        (ascii(each.label), each.box, each.crowd, [(s.points, s.mask) for s in each.shapes])
        for each in (*sample.defects, *sample.reserved)
    ]
    labels += [at for at, each in enumerate(sample.defects) if each.difficult]
    labels += {"model-labelled"} & {*sample.provenance}
    data = msgspec.msgpack.encode(labels, enc_hook=lambda array: array.tobytes())
    return digest_of(data)


def _inherited(record: Record, old: Record, *, copied: bool) -> Record:
    """Return the record of a file that is made from one of the folder's own, with its past."""
    return replace(
        record,
        key=old.key if copied else record.key,
        input=old.input,
        input_digest=old.input_digest,
        label_digest=old.label_digest if copied else record.label_digest,
        steps=(old.steps or {}) | (record.steps or {}) or None,
        measured=old.measured,
    )


def _is_flat(pixels: Pixels) -> bool:
    # One row nearly always settles it.
    return all(bool((part == pixels.flat[0]).all()) for part in (pixels[len(pixels) // 2], pixels))


def input_name(path: Path, root: Path) -> str:
    """Return a path as the manifest records it: from the output folder, so both can move."""
    text, start = str(path), str(root)
    if path.anchor != root.anchor:
        return text.replace(os.sep, "/")
    if start.startswith(text) or not path.anchor:
        return os.path.relpath(text, start).replace(os.sep, "/")
    folder, name = os.path.split(text)
    return posixpath.normpath(f"{_way_to(folder, start)}/{name}")


@functools.lru_cache(maxsize=1024)
def _way_to(folder: str, start: str) -> str:
    return os.path.relpath(folder, start).replace(os.sep, "/")


def _steps(product: Product, sample: Sample) -> dict[str, Any]:
    """Return all that is done to the input besides a product's own step."""
    if product.copied:
        return {}
    steps = decoding_steps(sample) | {
        "transform": msgspec.to_builtins(product.transform),
        "quality": product.quality
        if product.placed.image.lower().endswith((".jpg", ".jpeg"))
        else None,
    }
    return {name: value for name, value in steps.items() if value is not None}
