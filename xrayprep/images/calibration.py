"""Reading a detector's dark and flat frames, once in each process while they stay the same."""

from __future__ import annotations

import functools
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from xrayprep.errors import FileError, UsageError
from xrayprep.images.decoding import read_bytes, stored_header, stored_image
from xrayprep.images.header import Correction, Header
from xrayprep.images.pixels import Pixels
from xrayprep.images.signatures import is_image, why_unread
from xrayprep.text import StrPath

if TYPE_CHECKING:
    from xrayprep.images.correction import PanelMaps

_FRAMES_FOR_NOISE = 30
_LOADING = threading.Lock()


def calibrate(
    dark: StrPath | None, flat: StrPath | None, raw: str | None, *, raw_stacks: bool
) -> Correction:
    """Return the correction that some frames give, or raise `UsageError`.

    Args:
        dark: A file or a folder of dark frames.
        flat: A file or a folder of flat frames.
        raw: The layout of files without a header.
        raw_stacks: Such a file may hold several frames. Otherwise it is taken to have a wrong size.
    """
    files = _frames(dark, "--dark", raw), _frames(flat, "--flat", raw)
    try:
        return _loaded(*files, raw, raw_stacks=raw_stacks)[0]
    except (FileError, OSError, ValueError) as error:
        raise UsageError(f"cannot use the calibration: {error}") from error


def calibration_of(correction: Correction) -> PanelMaps:
    """Return a correction's maps, or raise `ValueError` if its frames have changed since."""
    try:
        now, maps = _loaded(correction.dark, correction.flat, correction.raw, raw_stacks=True)
    except (FileError, OSError) as error:
        raise ValueError(f"its calibration is no longer there: {error}") from error
    if now.digest != correction.digest:
        raise ValueError("its calibration frames changed during the run")
    return maps


def _frames(path: StrPath | None, flag: str, raw: str | None) -> tuple[str, ...]:
    if path is None:
        return ()
    place = Path(os.path.abspath(path))
    if place.is_file():
        return (str(place),)
    if not place.is_dir():
        raise UsageError(f"{flag} {os.fspath(path)}: no such file or folder")
    frames = []
    for file in sorted((each for each in place.glob("[!.]*") if each.is_file()), key=str):
        if is_image(file, raw):
            frames.append(str(file))
        elif reason := why_unread(file, raw):
            raise UsageError(f"{flag} {file}: {reason}")
    if not frames:
        raise UsageError(f"{flag} {os.fspath(path)}: no frames in this folder")
    return tuple(frames)


def _loaded(
    dark: tuple[str, ...], flat: tuple[str, ...], raw: str | None, *, raw_stacks: bool
) -> tuple[Correction, PanelMaps]:
    stamps = tuple(
        (each.st_size, each.st_ctime_ns, each.st_mtime_ns) for each in map(os.stat, dark + flat)
    )
    with _LOADING:
        correction, maps, stacks = _load(dark, flat, raw, stamps)
    if not raw_stacks:
        for path in stacks:
            stored_header(path, None, None, raw)  # It refuses the file, and says why.
    return correction, maps


@functools.lru_cache(maxsize=1)
def _load(
    dark: tuple[str, ...], flat: tuple[str, ...], raw: str | None, stamps: object
) -> tuple[Correction, PanelMaps, list[str]]:
    """Return the correction, its maps, and the headerless files that hold several frames."""
    from xrayprep.images.correction import panel_maps

    headers = {path: stored_header(path, None, 0, raw) for path in dark + flat}
    (first, header), *others = headers.items()
    for path, other in others:
        if (other.width, other.height) != (header.width, header.height):
            sizes = f"{other.width}×{other.height}, but {first} is {header.width}×{header.height}"
            raise ValueError(f"{path} is {sizes}")
    offset, noise = _field({path: headers[path] for path in dark}, raw)
    beam, _ = _field({path: headers[path] for path in flat}, raw)
    may_fall = header.inverted if header.negative is None else header.negative
    maps = panel_maps(offset, beam, noise, may_fall=may_fall)
    digest = xxhash.xxh3_128()
    for values in (maps.offset, maps.gain, maps.bad):
        digest.update(values.tobytes())
    correction = Correction(
        dark,
        flat,
        raw,
        digest.hexdigest(),
        header.width,
        header.height,
        level=max(float(np.nanmedian(each)) for each in (offset, beam) if each is not None),
        bad_pixels=int(maps.bad.sum()),
        bad_rows=maps.bad_rows,
        bad_columns=maps.bad_columns,
    )
    return correction, maps, [path for path, each in headers.items() if each.raw and each.pages > 1]


def _field(files: dict[str, Header], raw: str | None) -> tuple[Pixels | None, Pixels | None]:
    """Return the mean of all the files' frames, and each pixel's deviation if there are enough."""
    count = sum(header.pages for header in files.values())
    if not count:
        return None, None
    total = squares = np.zeros(())
    for path, header in files.items():
        data = read_bytes(path)
        for page in range(header.pages):
            frame = stored_image(data, path, page, raw, grey=True)[1].astype(np.float64)
            total, squares = total + frame, squares + frame * frame
    mean = total / count
    noise = np.sqrt(np.maximum(squares / count - mean * mean, 0))
    return mean.astype(np.float32), noise if count >= _FRAMES_FOR_NOISE else None
