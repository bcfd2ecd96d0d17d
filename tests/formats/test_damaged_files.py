"""Any label file gives a dataset that every format can write, or a clear error."""

import contextlib
import json
import random
import re

import pytest

import xrayprep
from formats.files import FORMATS, SIZE, every_shape, image, put, read
from helpers import write_labelme
from xrayprep.formats.registry import format_named
from xrayprep.store.plan import for_format
from xrayprep.store.writing import index_files

ROUNDS = 120
VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    1e8,
    1e308,
    10**30,
    "",
    "7",
    "nan",
    "a\0/..",
    [],
    {},
    [[]],
    [1, 2],
]
WORDS = [
    *("", "-1", "0", "1e999", "nan", "9" * 5000, "1,5", "1e-320", "²", "\0", "\n", "/", "../.."),
    *("[", "{a: b}", "*x", "&", "<a>", '"', '"\\ud800"', "null", "!!python/name:os.x"),
]
FILES = [
    ("labelme", "train/a.json"),
    ("coco", "annotations/instances_train.json"),
    ("voc", "Annotations/a.xml"),
    ("voc", "ImageSets/Main/train.txt"),
    ("voc", "labels.txt"),
    ("yolo", "labels/train/a.txt"),
    ("yolo", "data.yaml"),
    ("masks", "masks/train/a.png"),
    ("masks", "class_names.txt"),
]


def mistyped(data, rng):
    content = json.loads(data)
    node = content
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list) and rng.random() < 0.85):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)
    return json.dumps(content).encode()


def damaged(data, rng):
    at, kind = rng.randrange(len(data)), rng.random()
    if kind < 0.1:
        return data[:at]
    if kind < 0.25:
        return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + 1 :]
    if kind < 0.8 and data.startswith((b"{", b"[")):
        return mistyped(data, rng)
    word = rng.choice(list(re.finditer(rb"[\w.]+", data)))
    return data[: word.start()] + rng.choice(WORDS).encode() + data[word.end() :]


@pytest.mark.parametrize(("form", "name"), FILES)
def test_damage_never_gives_a_traceback(tmp_path, form, name):
    image(tmp_path / "in/train/a.png", size=SIZE)
    write_labelme(tmp_path / "in/train/a.json", "a.png", every_shape(), SIZE)
    xrayprep.convert(tmp_path / "in", tmp_path / "set", to=form)
    path = tmp_path / "set" / name
    data = path.read_bytes()
    for seed in range(ROUNDS):
        path.write_bytes(damaged(data, random.Random(seed)))
        with contextlib.suppress(xrayprep.XrayprepError):
            dataset = read(tmp_path / "set")
            for sample in dataset.samples:
                for left, top, right, bottom in (each.box for each in sample.defects):
                    assert 0 <= left < right <= sample.width and 0 <= top < bottom <= sample.height
            layout = format_named(FORMATS[seed % 4])
            dataset = for_format(dataset, layout)
            placed = [layout.place(sample) for sample in dataset.samples]
            index_files(layout, placed, dataset)
            list(layout.label_files(placed, dataset) if layout.label_files else ())


CVAT = """<annotations><meta><job><labels><label><name>pore</name></label></labels></job></meta>
<image id="0" name="a.png" subset="Train" width="101" height="67">
<box label="pore" xtl="10" ytl="20" xbr="40" ybr="24" rotation="30" group_id="1"/>
<ellipse label="pore" cx="30" cy="20" rx="10" ry="4"/><points label="pore" points="10,20;40,20"/>
<mask label="pore" rle="1, 3, 1, 1" left="5" top="7" width="3" height="2"/></image>
<track label="pore"><polyline frame="0" outside="0" points="10,20;40,20"/></track></annotations>"""
REGIONS = [
    {"x": 10, "y": 40, "width": 20, "height": 8, "rotation": 30, "rectanglelabels": ["pore"]},
    {"x": 30, "y": 40, "radiusX": 10, "radiusY": 8},
    {"points": [[10, 40], [30, 40], [20, 60]]},
    {"rle": [0, 0, 105, 188, 57, 27, 255, 240, 105, 187, 255]},
]
RESULTS = [{"original_width": 101, "original_height": 67, "value": each} for each in REGIONS]
READ_ONLY = {
    "annotations.xml": CVAT,
    "p.json": json.dumps([{"data": {"image": "/u/a.png"}, "annotations": [{"result": RESULTS}]}]),
    "b.csv": "filename,width,height,class,xmin,ymin,xmax,ymax,score\na.png,101,67,pore,1,2,30,40,1",
    "c.csv": "image,cx,cy,w,h\n1,0.5,0.5,0.25,0.125",
    "ground_truth.txt": "1.0e+00 11 40 21 25\n1 2 5 3 9",
}


@pytest.mark.parametrize("name", READ_ONLY)
def test_damage_to_a_format_that_is_only_read_gives_no_traceback(tmp_path, name):
    image(tmp_path / ("a.png" if "a.png" in READ_ONLY[name] else "a_1.png"), size=SIZE)
    path = put(tmp_path / name, READ_ONLY[name])
    assert xrayprep.load(tmp_path).samples[0].defects
    for seed in range(ROUNDS):
        path.write_bytes(damaged(READ_ONLY[name].encode(), random.Random(seed)))
        for sample in read(tmp_path).samples:
            for left, top, right, bottom in (each.box for each in sample.defects):
                assert 0 <= left < right <= sample.width and 0 <= top < bottom <= sample.height


@pytest.mark.parametrize(("form", "name"), [FILES[0], FILES[1], FILES[2], FILES[5]])
def test_a_truncated_file_never_makes_its_image_sound(tmp_path, form, name):
    image(tmp_path / "in/train/a.png", size=SIZE)
    write_labelme(tmp_path / "in/train/a.json", "a.png", every_shape(), SIZE)
    xrayprep.convert(tmp_path / "in", tmp_path / "set", to=form)
    path = tmp_path / "set" / name
    data = path.read_bytes()
    for length in (1, 5, 30, len(data) // 2, len(data) - 3):
        path.write_bytes(data[:length])
        (sample,) = read(tmp_path / "set", unlabelled_as_sound=True).samples
        assert sample.annotations != (), length


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"imagePath": "a.png", "shapes": ' + "[" * 100_000),
        ("c.json", '{"images": [], "annotations": ' + "[" * 100_000),
        ("a.xml", "<annotation>" + "<object>" * 5000 + "</object>" * 5000 + "</annotation>"),
    ],
    ids=["labelme", "coco", "voc"],
)
def test_deep_nesting_is_refused(tmp_path, name, text):
    image(tmp_path / "a.png")
    (tmp_path / name).write_text(text)
    with pytest.raises(xrayprep.InputError):
        xrayprep.load(tmp_path)
