"""Writing a dataset of simulated wheels."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.errors import UsageError
from xrayprep.formats.paths import absolute
from xrayprep.formats.registry import format_named
from xrayprep.images.header import Header, check_size
from xrayprep.images.writer import encode_image
from xrayprep.simulation import DEFECT_KINDS, MIN_SIZE, simulate_wheel
from xrayprep.store.generating import write_generated
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.text import StrPath


def simulate(
    output: StrPath,
    *,
    count: int = 20,
    size: int = 2048,
    seed: int = 0,
    sound_share: float = 0.2,
    kinds: Sequence[str] = DEFECT_KINDS,
    defect_size: tuple[float, float] | None = None,
    contrast_to_noise: tuple[float, float] = (4, 10),
    to: str = "labelme",
    run: RunOptions | None = None,
) -> Result:
    """Write labelled 16-bit radiographs of simulated wheels, replacing earlier ones there.

    Args:
        output: The folder to write.
        count: The number of images.
        size: Pixels a side.
        seed: With an image's number, this decides the image.
        sound_share: The share of images without a defect.
        kinds: The kinds of defect to draw, which are the classes.
        defect_size: The least and greatest length of a defect in pixels; by default by its kind.
        contrast_to_noise: The range of a defect's peak contrast, in deviations of the noise.
        to: The label format.
        run: Workers, progress, and what to do about existing files.
    """
    for flag, value, least in (
        ("--count", count, 1),
        ("--size", size, MIN_SIZE),
        ("--seed", seed, 0),
    ):
        if value < least:
            raise UsageError(f"{flag} must be at least {least}, not {value}")
    if not 0 <= sound_share <= 1:
        raise UsageError(f"--sound-share must be from 0 to 1, not {sound_share}")
    try:
        check_size(size, size)
    except ValueError as error:
        raise UsageError(f"--size: {error}") from None
    digits = max(4, len(str(count)))
    names = [f"wheel_{number:0{digits}}.tif" for number in range(1, count + 1)]
    sound = set(random.Random(seed).sample(range(count), round(count * sound_share)))
    header = Header("tiff", size, size, 16)
    blanks = [
        Sample(
            name=name,
            path=absolute(output) / name,
            header=header,
            annotations=(),
            provenance=("simulated",),
        )
        for name in names
    ]
    dataset = Dataset(
        samples=tuple(blanks), classes=tuple(sorted(set(kinds))), format=None, root=absolute(output)
    )

    def draw(index: int) -> tuple[Sample, bytes]:
        rng = np.random.default_rng([seed, index])
        wheel = simulate_wheel(
            size,
            rng=rng,
            defects=0 if index in sound else None,
            kinds=kinds,
            defect_size=defect_size,
            contrast_to_noise=contrast_to_noise,
        )
        annotations = tuple(
            annotate(each.label, [make_shape("polygon", each.outline.ravel().tolist())], index=at)
            for at, each in enumerate(wheel.defects)
        )
        return replace(blanks[index], annotations=annotations), encode_image(wheel.pixels, ".tif")

    steps = {
        "simulate": {
            "seed": seed,
            "size": size,
            "kinds": list(kinds),
            "defect_size": defect_size,
            "contrast_to_noise": contrast_to_noise,
        }
    }
    return write_generated(dataset, draw, steps, format_named(to), run or RunOptions())
