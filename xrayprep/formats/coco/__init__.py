"""COCO instances JSON."""

from xrayprep.formats.coco import reading, writing
from xrayprep.formats.registry import Format

FORMAT = Format(
    "coco",
    reading.recognise,
    reading.read,
    writing.place,
    None,
    writing.index_files,
    writing.losses,
)
