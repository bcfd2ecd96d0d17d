"""Other tools doing xrayprep's work, and the floor: only reading and writing the same files.

Usage: python benchmarks/peers.py NAME SOURCE_FOLDER [ARGUMENT]

It runs in the environment of `peers.txt` and writes to `out`. Each function imports its own tool.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUT = Path("out")


def labelme2coco(source):
    import labelme2coco

    labelme2coco.convert(source, str(OUT))


def globox(source):
    """It keeps each polygon's box, and not its outline."""
    from globox import AnnotationSet

    labels = AnnotationSet.from_labelme(source, include_poly=True)
    labels.save_coco(OUT / "dataset.json", auto_ids=True)


def supervision(source):
    """It reads no mask files, so OpenCV finds each connected area. The images are copied too."""
    import cv2
    import numpy as np
    import supervision as sv

    def detections(path):
        mask = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        areas, boxes, classes = [], [], []
        for value in np.flatnonzero(cv2.calcHist([mask], [0], None, [255], [1, 256])):
            _, numbers, found, _ = cv2.connectedComponentsWithStats(np.uint8(mask == value + 1))
            for number, (x, y, width, height, _) in enumerate(found[1:], 1):
                areas.append(numbers == number)
                boxes.append((x, y, x + width, y + height))
                classes.append(value)
        if not areas:
            return sv.Detections.empty()
        return sv.Detections(np.array(boxes), np.array(areas), class_id=np.array(classes))

    root = Path(source)
    images = {path.stem: str(path) for path in sorted(root.glob("images/**/*.*"))}
    labels = {images[path.stem]: detections(path) for path in root.glob("masks/**/*.png")}
    names = (root / "class_names.txt").read_text().split()[1:]
    dataset = sv.DetectionDataset(names, list(images.values()), labels)
    dataset.as_coco(str(OUT / "images"), str(OUT / "dataset.json"))


def albumentations(source):
    """Write each original, and two flipped and shifted copies in grey, with their polygons."""
    import albumentations as A  # noqa: N812
    import cv2

    def augment(path):
        move = A.Compose(
            [
                A.HorizontalFlip(),
                A.VerticalFlip(),
                A.Affine(translate_percent=(-0.1, 0.1), interpolation=cv2.INTER_NEAREST, p=1),
            ],
            keypoint_params=A.KeypointParams("xy", remove_invisible=False),
        )
        text = path.with_suffix(".json").read_text()
        (OUT / path.name).write_bytes(path.read_bytes())
        (OUT / f"{path.stem}.json").write_text(text)
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for name in (f"{path.stem}_aug1", f"{path.stem}_aug2"):
            labels = json.loads(text) | {"imagePath": f"{name}.jpg"}
            moved = move(image=image, keypoints=[p for s in labels["shapes"] for p in s["points"]])
            points = iter(moved["keypoints"])
            for shape in labels["shapes"]:
                shape["points"] = [list(map(float, next(points))) for _ in shape["points"]]
            cv2.imwrite(str(OUT / f"{name}.jpg"), moved["image"], [cv2.IMWRITE_JPEG_QUALITY, 95])
            (OUT / f"{name}.json").write_text(json.dumps(labels))

    cv2.setNumThreads(1)
    _on_all_cores(augment, sorted(Path(source).glob("*.jpg")))


def jpeg_coding(source):
    """Decode each image once and encode it twice: what any tool must do to make two copies."""
    import cv2

    def code(path):
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for _ in range(2):
            cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 95])

    _on_all_cores(code, sorted(Path(source).glob("*.jpg")))


def cleanvision(source):
    """Its default checks: exact and near duplicates, and odd images. It reads no labels."""
    from cleanvision import Imagelab

    Imagelab(data_path=source).find_issues(verbose=False)


def floor(source, pattern, *sizes):
    """Read each file, and for each size write one that has that share of its bytes."""

    def move(path):
        data = memoryview(path.read_bytes())
        for number, size in enumerate(sizes):
            (OUT / f"{number}_{path.name}").write_bytes(data[: int(len(data) * float(size))])

    paths = [path for path in Path(source).rglob(pattern) if path.is_file()]
    small = sum(path.stat().st_size for path in paths[:10]) < 2**20  # Threads would slow these.
    list(map(move, paths)) if small else _on_all_cores(move, paths)


def _on_all_cores(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(function, items))


if __name__ == "__main__":
    OUT.mkdir()
    tools = (labelme2coco, globox, supervision, albumentations, jpeg_coding, cleanvision, floor)
    {tool.__name__: tool for tool in tools}[sys.argv[1]](*sys.argv[2:])
