"""YOLO text files with boxes or outlines, as Ultralytics and Darknet lay them out."""
