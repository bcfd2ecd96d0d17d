"""COCO instances JSON."""

from xrayprep.formats.coco import read_coco, write_coco
from xrayprep.formats.registry import Format

FORMAT = Format(
    "coco",
    read_coco.recognise,
    read_coco.read,
    write_coco.place,
    None,
    write_coco.index_files,
    write_coco.losses,
    index_paths=write_coco.index_paths,
)
