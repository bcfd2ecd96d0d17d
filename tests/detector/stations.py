"""Stations for tests: on loopback, with the spotter for a model."""

import io
from contextlib import contextmanager

import httpx
import tifffile

from detector.spots import spot_pixels, spotter
from xrayprep_detector import ServeOptions, serve


def tiff(*spots):
    tifffile.imwrite(file := io.BytesIO(), spot_pixels(*spots))
    return file.getvalue()


@contextmanager
def serving(folder, model=None, options=None, **keys):
    """Yield a client of a station on a free port."""
    with (
        serve(model or spotter(), folder, ServeOptions(port=0, **options or {}), **keys) as url,
        httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client,
    ):
        yield client


def post(client, *images, part=None, **keys):
    """Send files, each as bytes or as a name and bytes."""
    named = [each if isinstance(each, tuple) else ("a.tif", each) for each in images]
    files = [("images", each) for each in named]
    return client.post("/inspect", files=files, data={"part": part} if part else None, **keys)
