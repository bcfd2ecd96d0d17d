"""What CVAT, Label Studio and Roboflow export, in their own formats and in others'."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image

import xrayprep
from formats.files import (
    boxes,
    coco_text,
    codes,
    image,
    mask_of,
    messages,
    put,
    read,
    voc_object,
    voc_text,
)

SIZE = (100, 50)


def cvat(folder, body, **options):
    image(folder / "images/a.png")
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("pore", "crack"))
    text = (
        f"<annotations><version>1.1</version><meta><job><labels>{labels}</labels></job></meta>"
        f'<image id="0" name="a.png" width="100" height="50">{body}</image></annotations>'
    )
    put(folder / "annotations.xml", text)
    return read(folder, **options)


BOX = '<box label="pore" xtl="10" ytl="20" xbr="40" ybr="24" {}/>'


@pytest.mark.parametrize(
    ("body", "box"),
    [
        (BOX.format(""), (10, 20, 30, 4)),
        (BOX.format('rotation="90.00"'), (23, 7, 4, 30)),
        ('<polygon label="pore" points="10,20;40,20;30,24.5"/>', (10, 20, 30, 4.5)),
        ('<polyline label="pore" points="10,20;40,20"/>', (10, 15, 30, 10)),
        ('<points label="pore" points="10,20;40,20"/>', (5, 15, 40, 10)),
        ('<ellipse label="pore" cx="30" cy="20" rx="10" ry="4" rotation="90"/>', (26, 10, 8, 20)),
        ('<ellipse label="pore" cx="30" cy="20" rx="4" ry="4"/>', (26, 16, 8, 8)),
        (
            BOX.format('group_id="2"') + BOX.format('group_id="2"').replace("24", "30"),
            (10, 20, 30, 10),
        ),
    ],
)
def test_cvat_shapes(tmp_path, body, box):
    dataset = cvat(tmp_path, body)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": [("pore", *box)]}, [])
    assert (dataset.format, dataset.classes) == ("cvat", ("pore", "crack"))


def test_cvat_turns_clockwise_and_runs_along_rows(tmp_path):
    brush = '<mask label="pore" rle="1, 3, 1, 1" left="5" top="7" width="3" height="2"/>'
    turned, painted = cvat(tmp_path, BOX.format('rotation="45"') + brush).samples[0].defects
    assert mask_of(turned, SIZE)[30, 33] and not mask_of(turned, SIZE)[14, 33]
    assert mask_of(painted, SIZE)[7:9, 5:8].tolist() == [[0, 1, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    "body",
    [
        '<tag label="crack"/>',
        '<cuboid label="pore"/>',
        '<box label="pore" xtl="1" ytl="x"/>',
        BOX.format('rotation="nan"'),
        '<mask label="pore" rle="1, 2" left="5" top="7" width="3" height="2"/>',
        '<mask label="pore" rle="1" left="5" top="7" width="1e9" height="1e9"/>',
        "<box",
    ],
)
def test_what_cvat_holds_and_we_cannot_read_is_never_sound(tmp_path, body):
    dataset = cvat(tmp_path, body, unlabelled_as_sound=True)
    assert boxes(dataset) == {"a.png": None}
    assert {item.path for item in dataset.findings} == {str(tmp_path / "annotations.xml")}


def test_cvat_project_subsets_and_tracks(tmp_path):
    frames = ""
    for number, subset in enumerate(("Train", "Validation")):
        image(tmp_path / f"project/images/{subset}/a.png", number)
        frames += f'<image id="0" name="a.png" subset="{subset}">{BOX.format("") * number}</image>'
    put(tmp_path / "project/annotations.xml", f"<annotations>{frames}</annotations>")
    expected = [("pore", 10, 20, 30, 4)]
    assert boxes(read(tmp_path / "project")) == {"train/a.png": [], "val/a.png": expected}
    steps = ""
    for number in range(2):
        image(tmp_path / f"video/images/frame_{number:06}.PNG", number)
        steps += BOX.format(f'frame="{number}" outside="{number}"').replace('label="pore"', "")
    text = f'<annotations><track id="0" label="pore">{steps}</track></annotations>'
    put(tmp_path / "video/annotations.xml", text)
    dataset = read(tmp_path / "video")
    assert (list(boxes(dataset).values()), codes(dataset)) == ([expected, None], [])


@pytest.mark.parametrize(
    ("sources", "by_model", "other_is_sound"),
    [
        (["auto"], True, False),
        (["auto", "manual"], True, True),
        (["semi-auto", "manual"], False, True),
        (["file"], False, True),
    ],
)
def test_cvat_shapes_that_nobody_touched_are_model_labelled(
    tmp_path, sources, by_model, other_is_sound
):
    image(tmp_path / "images/b.png", 1)
    body = "".join(BOX.format(f'source="{each}"') for each in sources)
    a, b = cvat(tmp_path, body + '</image><image id="1" name="b.png">')
    assert (a.provenance == ("model-labelled",), b.labelled) == (by_model, other_is_sound)


def test_cvat_attributes_are_not_lost_in_silence(tmp_path):
    box = BOX.format("").replace("/>", '><attribute name="grade">3</attribute></box>')
    assert cvat(tmp_path / "in", box)[0].defects[0].extra == {"attributes": {"grade": "3"}}
    assert "other cvat keys" in messages(xrayprep.convert(tmp_path / "in", tmp_path / "out"))


def test_cvat_voc_export_gives_its_boxes_and_its_masks(tmp_path):
    image(tmp_path / "JPEGImages/a.png")
    source = f"<source>{CVAT_SOURCE}</source>"
    put(tmp_path / "Annotations/a.xml", voc_text(source, voc_object(box=(10, 20, 40, 24))))
    put(tmp_path / "labelmap.txt", "background:0,0,0::\npore:250,0,0::\ncrack:0,250,0::\n")
    mask = np.zeros((50, 100, 3), np.uint8)
    mask[20:24, 10:40], mask[30:40, 60:70] = (250, 0, 0), (0, 250, 0)
    (tmp_path / "SegmentationClass").mkdir()
    Image.fromarray(mask).save(tmp_path / "SegmentationClass/a.png")
    dataset = read(tmp_path)
    expected = [("pore", 10, 20, 30, 4), ("crack", 60, 30, 10, 10)]
    assert (sorted(boxes(dataset)["a.png"]), codes(dataset)) == (sorted(expected), [])


def region(kind="rectanglelabels", name="r", label="pore", **value):
    sizes = {"original_width": 100, "original_height": 50, "image_rotation": 0}
    labels = {kind: [label]} if kind.endswith("labels") else {}
    return {"id": name, "type": kind, "from_name": "l", **sizes, "value": value | labels}


RECTANGLE = {"x": 10, "y": 40, "width": 20, "height": 8}
UPLOAD = "/data/upload/3/0a1b2c3d-weld_1.png"


def studio(folder, task, address=UPLOAD, **options):
    image(folder / "films/weld (1).png")
    put(folder / "project-3.json", json.dumps([{"id": 1, "data": {"image": address}} | task]))
    return read(folder, **options)


def answered(*results, **keys):
    return {"annotations": [{"result": list(results), "was_cancelled": False} | keys]}


@pytest.mark.parametrize(
    ("results", "box"),
    [
        ([region(**RECTANGLE)], (10, 20, 20, 4)),
        ([region(**RECTANGLE, rotation=90)], (6, 20, 4, 20)),
        ([region("rectangle", **RECTANGLE), region("labels", **RECTANGLE)], (10, 20, 20, 4)),
        ([region("polygonlabels", points=[[10, 40], [30, 40], [20, 60]])], (10, 20, 20, 10)),
        ([region("ellipselabels", x=30, y=40, radiusX=10, radiusY=8)], (20, 16, 20, 8)),
        ([region("keypointlabels", x=30, y=40, width=0.3)], (25, 15, 10, 10)),
        ([region(**RECTANGLE), region("choices", "c", choices=["reject"])], (10, 20, 20, 4)),
    ],
)
def test_label_studio_shapes(tmp_path, results, box):
    dataset = studio(tmp_path, answered(*results))
    assert (list(boxes(dataset).values()), codes(dataset)) == ([[("pore", *box)]], [])


@pytest.mark.parametrize(
    "address",
    [
        UPLOAD,
        "/data/local-files/?d=home/me/films/weld%20%281%29.png",
        "s3://bucket/films/weld (1).png",
        "https://example.com/weld%20(1).png?signature=a.b",
    ],
)
def test_label_studio_addresses(tmp_path, address):
    [sample] = studio(tmp_path, answered(), address).samples
    assert sample.annotations == ()


def packed(values):
    """Label Studio's run-length stream, with single bytes written as literals."""
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in itertools.groupby(values):
        count = len(list(run))
        bits += f"1{3:02b}{count - 1:016b}{value:08b}" if count > 1 else f"000000{value:08b}"
    return list(np.packbits([int(bit) for bit in bits]).tolist())


def test_label_studio_brush(tmp_path):
    pixels = np.zeros((50, 100, 4), np.uint8)
    pixels[10:20, 30:45] = (200, 0, 7, 255)
    pixels[12:15, 33:36, 3] = 0
    dataset = studio(tmp_path, answered(region("brushlabels", rle=packed(pixels.ravel().tolist()))))
    assert np.array_equal(mask_of(dataset.samples[0].defects[0], SIZE), pixels[..., 3] > 0)


@pytest.mark.parametrize(
    "task",
    [
        {"annotations": [], "file_upload": "a"},
        answered(was_cancelled=True),
        answered(region("choices", choices=["crack"])),
        answered(region("brushlabels", rle=[0, 0, 78, 32, 57])),
        answered(region("taxonomy", taxonomy=[["weld", "crack"]])),
        answered(region("bitmask", imageDataURL="data:")),
        answered(region("vectorlabels", vertices=[])),
        answered(region(**RECTANGLE | {"x": "left"})),
        answered(region(**RECTANGLE) | {"original_width": 200}),
    ],
)
def test_a_task_without_a_usable_answer_is_not_sound(tmp_path, task):
    assert list(boxes(studio(tmp_path, task, unlabelled_as_sound=True)).values()) == [None]


def test_predictions_are_model_labelled_and_people_outrank_them(tmp_path):
    predicted = {"predictions": [{"result": [region(**RECTANGLE, label="crack")]}]}
    [sample] = studio(tmp_path, predicted).samples
    assert (sample.provenance, sample.defects[0].label) == (("model-labelled",), "crack")
    people = [
        {"result": [region(**RECTANGLE)], "updated_at": "2026-02-01"},
        {"result": [], "updated_at": "2026-01-01"},
    ]
    dataset = studio(tmp_path, predicted | {"annotations": people})
    assert (dataset.samples[0].provenance, dataset.classes) == ((), ("pore",))
    assert "only the latest" in messages(dataset)


def test_label_studio_json_min(tmp_path):
    image(tmp_path / "weld_1.png")
    own = RECTANGLE | {"rectanglelabels": ["pore"], "original_width": 100, "original_height": 50}
    put(tmp_path / "p.json", json.dumps([{"image": UPLOAD, "label": [own], "annotation_id": 1}]))
    for source in (tmp_path, tmp_path / "p.json"):
        assert boxes(read(source)) == {"weld_1.png": [("pore", 10, 20, 20, 4)]}


@pytest.mark.parametrize("name", ["0a1b2c3d-weld_1", "0a1b2c3d__weld%20(1)"])
def test_label_studio_names_in_yolo_and_coco(tmp_path, name):
    for form in ("yolo", "coco"):
        image(tmp_path / form / "images/weld (1).png")
    put(tmp_path / f"yolo/labels/{name}.txt", "0 0.12 0.24 0.04 0.08")
    put(tmp_path / "yolo/classes.txt", "pore")
    put(tmp_path / "coco/result.json", coco_text(names=[f"../../media/upload/1/{name}.png"]))
    for form in ("yolo", "coco"):
        assert boxes(xrayprep.load(tmp_path / form)) == {"weld (1).png": [("pore", 10, 10, 4, 4)]}


def test_label_studio_escapes_a_name_that_keeps_its_prefix(tmp_path):
    image(tmp_path / "images/0a1b2c3d-焊.png")
    put(tmp_path / "result.json", coco_text(names=["../upload/1/0a1b2c3d-%E7%84%8A.png"]))
    assert list(boxes(xrayprep.load(tmp_path)).values()) == [[("pore", 10, 10, 4, 4)]]


CVAT_SOURCE = "".join(f"<{tag}>Unknown</{tag}>" for tag in ("database", "annotation", "image"))
TURN = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("mark", "more", "box"),
    [
        ("<source><database>Unknown</database></source>", "", (9, 19, 31, 5)),
        ("<source><database>roboflow.ai</database></source>", "", (9, 19, 30, 4)),
        (
            "<folder>VOC</folder><source><database>roboflow.ai</database></source>",
            "",
            (9, 19, 31, 5),
        ),
        ("<owner><name>Label Studio</name></owner>", "", (10, 20, 30, 4)),
        (f"<source>{CVAT_SOURCE}</source>", TURN.format("0.0"), (10, 20, 30, 4)),
        (f"<source>{CVAT_SOURCE}</source>", TURN.format("90.0"), (23, 7, 4, 30)),
    ],
)
def test_each_tool_counts_voc_pixels_in_its_own_way(tmp_path, mark, more, box):
    image(tmp_path / "a.png")
    put(tmp_path / "a.xml", voc_text(mark, voc_object(box=(10, 20, 40, 24), more=more)))
    put(
        tmp_path / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nslag:::\npore:1,2,3::",
    )
    dataset = read(tmp_path)
    assert (boxes(dataset), dataset.classes) == ({"a.png": [("pore", *box)]}, ("slag", "pore"))


def test_a_turned_coco_box_is_turned_once(tmp_path):
    image(tmp_path / "in/images/default/a.png")
    keys = {"bbox": [10, 20, 30, 4], "attributes": {"occluded": False, "rotation": 90.0}}
    put(tmp_path / "in/annotations/instances_default.json", coco_text([keys]))
    assert not xrayprep.convert(tmp_path / "in", tmp_path / "out").findings
    assert boxes(read(tmp_path / "out")) == {"a.png": [("pore", 23, 7, 4, 30)]}


@pytest.mark.parametrize(
    ("keys", "crowd"), [({}, True), ({"attributes": {"occluded": False}}, False)]
)
def test_only_cvat_brush_masks_lose_their_crowd_mark(tmp_path, keys, crowd):
    image(tmp_path / "a.png")
    runs = {"size": [50, 100], "counts": [510, 4, 4486]}
    put(tmp_path / "c.json", coco_text([{"iscrowd": 1, "segmentation": runs} | keys]))
    assert read(tmp_path).samples[0].defects[0].crowd == crowd


def test_cvat_subsets_keep_equal_names_apart(tmp_path):
    for subset in ("north", "south"):
        image(tmp_path / f"images/{subset}/a.png")
        put(tmp_path / f"annotations/instances_{subset}.json", coco_text())
    dataset = read(tmp_path)
    assert (list(boxes(dataset)), codes(dataset)) == (["north/a.png", "south/a.png"], [])


@pytest.mark.parametrize("heading", ["defects", "pore"])
def test_the_heading_of_roboflow_is_no_class(tmp_path, heading):
    image(tmp_path / "a.png")
    content = json.loads(coco_text())
    content["categories"] = [
        {"id": 0, "name": heading, "supercategory": "none"},
        {"id": 1, "name": "pore", "supercategory": heading},
    ]
    put(tmp_path / "_annotations.coco.json", json.dumps(content))
    assert read(tmp_path).classes == ("pore",)


@pytest.mark.parametrize("name", ["_darknet.labels", "_classes.txt", "obj.names"])
def test_class_name_files(tmp_path, name):
    image(tmp_path / "train/a.png")
    put(tmp_path / "train/a.txt", "1 0.12 0.24 0.04 0.08")
    put(tmp_path / "train" / name, "crack\npore")
    assert boxes(read(tmp_path)) == {"train/a.png": [("pore", 10, 10, 4, 4)]}


@pytest.mark.parametrize(
    "outline",
    [
        [[10, 10, 14, 14]],
        [[10, 10, 12, 12, 14, 14]],
        [[10, 10, 14, 10, 14]],
        [[[10, 10], [14, 10], [14, 14]]],
        [[10, 10, 14, 10, 14, 14], [1, 1]],
        {"size": [50, 100], "counts": [1, 2]},
        "",
    ],
)
def test_a_good_box_survives_a_bad_outline(tmp_path, outline):
    image(tmp_path / "a.png")
    put(tmp_path / "c.json", coco_text([{"segmentation": outline, "iscrowd": 0.0}]))
    dataset = xrayprep.load(tmp_path)
    assert boxes(dataset) == {"a.png": [("pore", 10, 10, 4, 4)]}
    assert "its box is kept" in messages(dataset)


@pytest.mark.parametrize("keypoints", ["0.45 0.45 2 0.55 0.55 2", "0.45 0.45 1 0 0 0", "0.5 0.5 2"])
def test_pose_rows_are_refused(tmp_path, keypoints):
    image(tmp_path / "a.png")
    put(tmp_path / "a.txt", f"0 0.5 0.5 0.2 0.2 {keypoints}")
    assert "keypoints" in messages(read(tmp_path))
