"""A run's images at the network's scale, kept in memory as far as a bound allows."""

from __future__ import annotations

from collections.abc import Sequence

from xrayprep.batch.manifest import digest_of
from xrayprep.batch.runner import Runner
from xrayprep.dataset.model import Sample
from xrayprep.errors import FileError, InputError
from xrayprep.findings import Finding, finding
from xrayprep_detector.preprocessing import Prepared, Preprocessing, scaled_size
from xrayprep_detector.reading import read_sample

DEFAULT_CACHE_BYTES = 2 << 30


class ImageStore:
    """Samples that have all been decoded once. Nothing is cached on disk, so nothing goes stale.

    Attributes:
        samples: Those that could be read.
        digests: The hash of each one's file.
        findings: The others, each with its cause.
        cached_bytes: The memory that the kept images take.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        preprocessing: Preprocessing,
        *,
        encoding: str | None = None,
        runner: Runner,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self._preprocessing = preprocessing
        self._encoding = encoding
        self.cached_bytes = 0
        fits = []
        for sample in samples:
            width, height = scaled_size((sample.width, sample.height), max(preprocessing.canvas))
            fits.append(self.cached_bytes + 2 * width * height <= cache_bytes)
            self.cached_bytes += 2 * width * height * fits[-1]

        def first_read(index: int) -> tuple[Sample, str, Prepared | None]:
            seen = read_sample(samples[index], preprocessing, encoding)
            return samples[index], seen.digest, seen.image if fits[index] else None

        outcomes = runner.map("decode", first_read, range(len(samples)))
        good = [each for each in outcomes if not isinstance(each, Finding)]
        self.findings = [each for each in outcomes if isinstance(each, Finding)]
        self.samples = [sample for sample, _, _ in good]
        self.digests = [digest for _, digest, _ in good]
        self._kept = [image for _, _, image in good]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Prepared:
        """Return an image, or raise `InputError` if its file is no longer what it was."""
        if kept := self._kept[index]:
            return kept
        sample = self.samples[index]
        try:
            seen = read_sample(sample, self._preprocessing, self._encoding)
            if seen.digest != self.digests[index]:
                raise FileError(finding("image-unreadable", sample.path, "its bytes are new"))
        except FileError as error:
            raise InputError("an image changed during the run", [error.finding]) from error
        return seen.image

    def fingerprint(self) -> str:
        """Return a hash of the images and their labels, in order."""
        labels = [[(a.label, *map(float, a.box), a.crowd) for a in s.defects] for s in self.samples]
        return digest_of(repr((self.digests, labels)).encode())
