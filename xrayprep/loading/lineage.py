"""What the manifests in and above a source say of its images."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.manifest import Record, digest_of, read_manifest
from xrayprep.dataset.model import Dataset, Provenance, Sample
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats.listing import Listing
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions
from xrayprep.images.header import split_suffix
from xrayprep.images.reader import read_bytes


class Lineage:
    """The records of a listing's files. Damaged and unfinished manifests become its findings.

    Attributes:
        classes: The manifests' class tables, one after the other.
    """

    def __init__(self, listing: Listing) -> None:
        self.classes: list[str] = []
        self._records: dict[Path, tuple[Path, Record]] = {}
        for path in listing.manifests:
            try:
                manifest = read_manifest(path)
            except FileError as error:
                listing.findings.append(error.finding)
                continue
            home = path.parent
            own = {
                home / name: (home, record)
                for name, record in manifest.records.items()
                if record.role in ("image", "preview", "result")
            }
            inside = listing.scanned is not None and home.is_relative_to(listing.scanned)
            # A manifest above the source may be about other files altogether.
            if inside or not own.keys().isdisjoint(listing.images):
                self._records |= own
                self.classes += manifest.head.classes
                if not manifest.head.finished:
                    message = "the run that wrote this folder did not finish"
                    listing.findings.append(finding("unfinished", path, message))

    def _record(self, image: Path) -> Record | None:
        return self._records[image][1] if image in self._records else None

    def is_preview(self, image: Path) -> bool:
        """Return whether a picture was made to be looked at, and is no data."""
        record = self._record(image)
        return record is not None and record.role != "image"

    def provenance(self, image: Path) -> tuple[Provenance, ...]:
        """Return why an image is no real exposure, as far as its record says."""
        record = self._record(image)
        return tuple(sorted(set(_provenance(record)))) if record else ()

    def withheld(self, image: Path) -> bool:
        """Return whether an image was written without labels because they were unusable."""
        record = self._record(image)
        return record is not None and record.labels == "unusable"

    def labelled_home(self, images: Iterable[Path]) -> Path | None:
        """Return the dataset in which we wrote labels for these images, if there is just one."""
        found = (self._records[image] for image in images if image in self._records)
        homes = {home for home, record in found if record.labels == "written"}
        return homes.pop() if len(homes) == 1 else None

    def applied(self, sample: Sample) -> Sample:
        """Return a sample with its recorded source, group and provenance."""
        record = self._record(sample.path)
        if record is None:
            return sample
        return replace(
            sample,
            source=record.source,
            group=record.group or sample.group,
            provenance=tuple(sorted({*sample.provenance, *_provenance(record)})),
            digest=record.digest,
        )

    def on_originals(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        """Return a dataset whose labels lie on the files that its images were enhanced from."""
        samples, findings = [], list(dataset.findings)
        for sample in dataset.samples:
            home, record = self._records.get(sample.path, (sample.path, None))
            try:
                enhanced = sample.header.recipe
                samples.append(on_original(sample, record, home, options) if enhanced else sample)
            except FileError as error:
                findings.append(error.finding)
        return replace(dataset, samples=tuple(samples), findings=tuple(findings))


def on_original(sample: Sample, record: Record | None, home: Path, options: ReadOptions) -> Sample:
    """Return a sample of the dataset in `home` with its labels on the file that it was made from.

    Raises:
        FileError: That file is unknown, gone or changed, or the sample was moved against it.
    """
    steps = (record and record.steps) or {}
    if not (record and record.input) or "transform" in steps:
        message = "no manifest names a raw image that its labels fit"
        raise FileError(finding("image-missing", sample.path, message))
    path = absolute(home / record.input)
    data = read_bytes(path)
    if digest_of(data) != record.input_digest:
        message = f"it is no longer the image that {sample.path} was made from"
        raise FileError(finding("image-ambiguous", path, message, other=sample.path))
    page, raw = steps.get("page", options.page), steps.get("raw", options.raw)
    header = dataclasses.replace(options, page=page, raw=raw).header(path, data)
    name = split_suffix(sample.name)[0] + split_suffix(path.name)[1]
    return replace(sample, name=name, path=path, header=header, page=page, digest=None)


def _provenance(record: Record) -> Iterator[Provenance]:
    # Only the label file can say whether a person has since checked a model's labels.
    yield from (word for word in record.provenance if word != "model-labelled")
    # Older manifests have no `provenance`, but show the same by what was done.
    if "transform" in (record.steps or {}):
        yield "augmented"
    if "simulate" in (record.steps or {}):
        yield "simulated"
    if "planted" in (record.measured or {}):
        yield "planted"
