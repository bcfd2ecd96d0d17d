"""Run in `.venv-labelme`: read our output with LabelMe and supervision, and write theirs."""

import json
import sys
from pathlib import Path

import labelme
import numpy as np
import supervision as sv

root = Path(sys.argv[1])
opened = labelme.LabelFile(str(root / "labelme/a.json"))
size = json.loads((root / "labelme/a.json").read_text("utf-8"))
frame = size["imageHeight"], size["imageWidth"]
values = {shape["label"]: 1 for shape in opened.shapes}
instances = labelme.utils.shapes_to_label(frame, opened.shapes, values)[1]
found = {
    "labelme": {"labels": [s["label"] for s in opened.shapes], "instances": instances.tolist()}
}


def yolo(name, **options):
    folder = root / name
    paths = (str(folder / each) for each in ("images", "labels", "data.yaml"))
    return sv.DetectionDataset.from_yolo(*paths, **options)


datasets = {
    "coco": sv.DetectionDataset.from_coco(
        str(root / "coco/images"), str(root / "coco/annotations/instances.json"), force_masks=True
    ),
    "yolo": yolo("yolo", force_masks=True),
    "yolo_boxes": yolo("yolo_boxes"),
    "voc": sv.DetectionDataset.from_pascal_voc(
        str(root / "voc/JPEGImages"), str(root / "voc/Annotations")
    ),
}
for name, dataset in datasets.items():
    found[name] = {
        Path(path).name: {
            "labels": [dataset.classes[number] for number in each.class_id],
            "boxes": each.xyxy.tolist(),
            "masks": None if each.mask is None else np.asarray(each.mask).tolist(),
        }
        for path, each in dataset.annotations.items()
    }
theirs, boxes = root / "theirs", datasets["yolo_boxes"]
boxes.as_yolo(*(str(theirs / "yolo" / each) for each in ("images", "labels", "data.yaml")))
boxes.as_coco(str(theirs / "coco"), str(theirs / "coco/_annotations.coco.json"))
boxes.as_pascal_voc(str(theirs / "voc/images"), str(theirs / "voc/annotations"))
boxes.as_labelme(str(theirs / "labelme"), str(theirs / "labelme"))
(root / "found.json").write_text(json.dumps(found))
