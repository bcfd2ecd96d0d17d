"""Making one input's files, from a single read and at most one decode."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from xrayprep._version import __version__
from xrayprep.batch.folder import OutputFolder
from xrayprep.batch.manifest import Record, digest_of
from xrayprep.dataset.model import Sample, Source
from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.formats.registry import Placed
from xrayprep.geometry import transform_image
from xrayprep.images.pixels import Pixels
from xrayprep.images.reading import decode_image
from xrayprep.images.writing import encode_image
from xrayprep.output.plan import Plan, Product, Task
from xrayprep.sources.samples import non_finite, sample_bytes


class Made(NamedTuple):
    """A task's images as they lie in the output, how many were made anew, and any doubts."""

    images: list[Placed]
    written: int
    findings: list[Finding]


def make(task: Task, plan: Plan, folder: OutputFolder) -> Made:
    """Write the task's image files that are not up to date, or raise `FileError`."""
    sample = task.sample
    data = sample_bytes(sample, plan.dataset.encoding)
    digest = digest_of(data)
    source = sample.source or Source(sample.name, digest)
    images: list[Placed] = []
    findings: list[Finding] = []
    results: dict[int, Pixels] = {}
    measured: dict[int, dict[str, Any] | None] = {}
    written = 0

    @functools.cache
    def decoded(*, grey: bool) -> Pixels:
        pixels, header = decode_image(data, sample.path, grey=grey, page=sample.page)
        if (header.width, header.height) != (sample.width, sample.height):
            raise FileError(finding("size-mismatch", sample.path, "it changed during the run"))
        findings.extend(non_finite(pixels, sample.path))
        return pixels

    def encoded(product: Product) -> bytes:
        if product.copied:
            if not plan.decoded:
                decoded(grey=False)  # A damaged file must not pass into a dataset.
            return data
        if step := product.step:
            if id(step) not in results:
                raw = decoded(grey=True)
                found = measured[id(step)] = step.measure(raw) if step.measure else None
                results[id(step)] = step.apply(raw, **found or {})
                if _is_flat(results[id(step)]) and not _is_flat(raw):
                    message = f"{product.placed.image} came out as one grey level"
                    findings.append(finding("image-blank", sample.path, message))
            pixels = results[id(step)]
        else:
            pixels = decoded(grey=False)
        if product.transform:
            pixels = transform_image(pixels, product.transform)
        suffix = os.path.splitext(product.placed.image)[1]
        recipe = product.placed.sample.header.recipe
        return encode_image(pixels, suffix, recipe=recipe, quality=product.quality)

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
            input=input_name(sample.path, folder.root),
            input_digest=digest,
            source=source,
            group=placed.sample.group,
            labels=_labels(product, plan),
            recipe=placed.sample.header.recipe,
            steps=steps or None,
        )
        if fresh := not folder.keep(record):
            try:
                content = encoded(product)
                folder.write(replace(record, measured=measured.get(id(product.step))), content)
            except (ValueError, MemoryError) as error:
                message = f"cannot make {placed.image}: {error or 'not enough memory'}"
                raise FileError(finding("image-unreadable", sample.path, message)) from error
        if product.role == "image":
            written += fresh
            label = folder.root / placed.label if placed.label else None
            result = replace(
                placed.sample,
                path=folder.root / placed.image,
                label_path=label,
                embedded=False,
                digest=folder.records[placed.image].digest,
                source=source,
            )
            images.append(placed._replace(sample=result))
    return Made(images, written, findings)


def _labels(product: Product, plan: Plan) -> Literal["written", "unusable"] | None:
    if product.role != "image":
        return None
    sample = product.placed.sample
    return "written" if sample.labelled and plan.format else "unusable" if sample.doubtful else None


def _is_flat(pixels: Pixels) -> bool:
    # One row nearly always settles it.
    return all(bool((part == pixels.flat[0]).all()) for part in (pixels[len(pixels) // 2], pixels))


def input_name(path: Path, root: Path) -> str:
    """Return a path as the manifest records it: from the output folder, so both can move."""
    return (os.path.relpath(path, root) if path.anchor == root.anchor else str(path)).replace(
        os.sep, "/"
    )


def _steps(product: Product, sample: Sample) -> dict[str, Any]:
    """Return all that is done to the input besides a product's own step."""
    if product.copied:
        return {}
    header = sample.header
    steps = {
        "page": sample.page if header.pages > 1 else None,
        "spacing": msgspec.to_builtins(header.spacing),
        "inverted": header.inverted or None,
        "orientation": header.orientation if header.turned else None,
        "transform": msgspec.to_builtins(product.transform),
        "quality": product.quality
        if product.placed.image.lower().endswith((".jpg", ".jpeg"))
        else None,
    }
    return {name: value for name, value in steps.items() if value is not None}
