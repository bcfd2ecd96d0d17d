"""A run's images at the network's scale, decoded once."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Container, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from xrayprep.copies import sketch
from xrayprep.dataset import Sample, digest_of, outlines
from xrayprep.errors import OutputError
from xrayprep.findings import Finding
from xrayprep.splitting import Scan, scan_image
from xrayprep.store import RunOptions
from xrayprep_detector.checkpoints.appearance import Appearance, measure
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inference.preprocessing import Levels, Prepared

DEFAULT_CACHE_BYTES = 2 << 30


class ImageStore:
    """Decoded images, in memory as far as a bound allows.

    The others go to a temporary file that has no name, so none is left behind or goes stale. A
    tile then costs the reading of its rows, and not the decoding of its whole image.

    Attributes:
        samples: Those that could be read.
        preprocessing: What was done to them.
        encoding: The code page of the label files that hold images.
        scans: What the check for leaks needs of each, with a fingerprint if they are `compared`.
        sketches: By which a model knows each one again; None for an augmented image.
        appearances: Those of the files named in `measured`: of a raw image as it was read, and of
            an enhanced one at the network's scale.
        findings: The others, each with its cause.
        cached_bytes: The memory that the kept images take.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        preprocessing: Preprocessing,
        *,
        encoding: str | None = None,
        run: RunOptions,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        compared: bool = False,
        measured: Container[Path] = (),
    ) -> None:
        self.preprocessing, self.encoding = preprocessing, encoding
        self.samples: list[Sample] = []
        self.scans: list[Scan] = []
        self.sketches: list[bytes | None] = []
        self.appearances: dict[Path, Appearance] = {}
        self.findings: list[Finding] = []
        self.cached_bytes = 0
        self._images: list[Prepared] = []

        def read(sample: Sample) -> tuple[Scan, bytes | None, Prepared, Appearance | None]:
            image = load_image(sample, preprocessing, encoding)
            # An augmented image's original stands for it; if not, it is fingerprinted later.
            original = "augmented" not in sample.provenance
            scan = scan_image(sample, image.pixels, image.digest, compared=compared and original)
            sketched = sketch(image.pixels) if original else None
            if sample.path not in measured:
                return scan, sketched, image.prepared, None
            appearance = image.prepared.appearance() if image.enhanced else measure(image.pixels)
            return scan, sketched, image.prepared, appearance

        spilled = {}
        outcomes = zip(samples, run.runner_for(samples).each("decode", read, samples), strict=True)
        with tempfile.TemporaryFile() as file:
            for sample, outcome in outcomes:
                if isinstance(outcome, Finding):
                    self.findings.append(outcome)
                    continue
                scan, sketched, image, appearance = outcome
                if appearance:
                    self.appearances[sample.path] = appearance
                levels = image.levels
                if self.cached_bytes + levels.nbytes <= cache_bytes:
                    self.cached_bytes += levels.nbytes
                else:
                    spilled[len(self._images)] = (levels.shape, levels.dtype, file.tell())
                    _spill(levels, file)
                    image = image._replace(levels=levels[:0].copy())
                self.samples.append(sample)
                self.scans.append(scan)
                self.sketches.append(sketched)
                self._images.append(image)
            if spilled:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                for index, (shape, dtype, offset) in spilled.items():
                    levels = np.ndarray(shape, dtype, memory, offset)
                    self._images[index] = self._images[index]._replace(levels=levels)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Prepared:
        return self._images[index]

    @property
    def digests(self) -> list[str]:
        """The hash of each image's file."""
        return [scan.digest for scan in self.scans]

    def fingerprint(self, *, outlined: bool) -> str:
        """Return a hash of the images and their labels, in order, with or without the outlines."""
        labels = [[(a.label, *map(float, a.box), a.crowd) for a in s.defects] for s in self.samples]
        # A detector correction changes the pixels, but not the file's hash.
        corrections = [s.header.correction.digest for s in self.samples if s.header.correction]
        drawn = (a for s in self.samples for a in s.defects if outlined and not a.box_only)
        rings = [
            digest_of(np.array(ring, float).tobytes()) for a in drawn for ring in outlines(a)[0]
        ]
        return digest_of(repr((self.digests + corrections + rings, labels)).encode())


def _spill(levels: Levels, file: IO[bytes]) -> None:
    try:
        # An even length keeps the next image aligned.
        file.writelines([levels.tobytes(), bytes(levels.nbytes % 2)])
        file.flush()
    except OSError as error:
        raise OutputError(
            f"cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}; "
            "raise --cache, or set TMPDIR to a folder with more room"
        ) from None
