"""Where an image came from, as label files carry it so that no manifest is needed."""

from __future__ import annotations

import msgspec

from xrayprep.dataset.model import Provenance, Sample

ORIGIN_KEY = "xrayprep"
"""The key, element or text chunk under which a label file holds its image's origin."""

ORIGINS_NAME = "xrayprep-origins.json"
"""Holds each image's origin and ignored regions, for which YOLO's label files have no room."""


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A sample's `source` by name, its `group` and its `provenance`."""

    source: str | None = None
    group: str | None = None
    provenance: tuple[Provenance, ...] = ()


ORIGINS = msgspec.json.Decoder(Origin)


def origin_of(sample: Sample) -> Origin:
    """Return what a label file should say of a sample's origin."""
    return Origin(sample.source.name if sample.source else None, sample.group, sample.provenance)


def origin_matters(sample: Sample) -> bool:
    """Return whether a later split could go wrong without the sample's origin."""
    return bool(sample.group or sample.provenance)
