"""YOLO text files with boxes or outlines, as Ultralytics and Darknet lay them out."""

from xrayprep.formats.registry import Format
from xrayprep.formats.yolo import reading, writing

FORMAT = Format(
    "yolo",
    reading.recognise,
    reading.read,
    writing.place,
    writing.label_files,
    writing.index_files,
    writing.losses,
    cautions=writing.cautions,
)
