"""YOLO text files with boxes or outlines, as Ultralytics and Darknet lay them out."""

from xrayprep.formats.registry import Format
from xrayprep.formats.yolo import read_yolo, write_yolo

FORMAT = Format(
    "yolo",
    read_yolo.recognise,
    read_yolo.read,
    write_yolo.place,
    write_yolo.label_files,
    write_yolo.index_files,
    write_yolo.losses,
    index_paths=write_yolo.index_paths,
    cautions=write_yolo.cautions,
)
