"""Masks in their usual kinds and places, in and out."""

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

import xrayprep
from formats.files import boxes, codes, image, mask_of, messages, put, read
from helpers import labelled, opened, save, shape, texture, write_labelme

SIZE = (100, 50)
PORE = [("defect", 10, 20, 8, 5)]


def mask(value=255, other=None, dtype=np.uint8):
    pixels = np.zeros((50, 100, *np.shape(value)), dtype)
    pixels[20:25, 10:18] = value
    if other is not None:
        pixels[30:40, 60:64] = other
    return pixels


def labels(dataset):
    return sorted(each.label for sample in dataset.samples for each in sample.defects)


@pytest.mark.parametrize(
    ("picture", "name"),
    [
        ("images/a.png", "masks/a.png"),
        ("images/a.png", "labels/a.tif"),
        ("images/a.png", "truth/a.png"),
        ("images/a.png", "masks/a_mask.bmp"),
        ("images/a.png", "masks/a.jpg"),
        ("images/a.png", "labels/a.jpg"),
        ("images/a.jpg", "masks/a.jpg.png"),
        ("a.png", "a_mask.png"),
        ("a.png", "a_label.bmp"),
        ("a.jpg", "a.png"),
        ("a.png", "a_flaws.png"),
        ("a.png", "aMask.png"),
        ("a.png", "a-groundtruth.png"),
        ("a_img.png", "a_mask.png"),
        ("p/image.png", "p/mask.png"),
        ("image001.png", "mask001.png"),
        ("raw/a.bmp", "drawn/a.bmp"),
        ("raw/a.png", "drawn/a.png"),
        ("a.png", "gt/mask_a.png"),
        ("img/part_07.png", "masks/mask_7.png"),
        ("W0001/W0001_0003.png", "W0002/W0002_0003.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
    ],
)
def test_a_mask_is_found_and_is_no_radiograph(tmp_path, picture, name):
    image(tmp_path / picture)
    save(tmp_path / name, mask())
    dataset = read(tmp_path)
    assert (list(boxes(dataset).values()), codes(dataset)) == ([PORE], [])
    assert dataset.samples[0].path == tmp_path / picture


@pytest.mark.parametrize(
    ("picture", "name"),
    [
        ("{}/images/0.png", "{}/masks/0.png"),
        ("images/{}/0.png", "masks/{}/0.png"),
        ("{}/film_1.png", "{}/mask_1.png"),
        ("{}_images/0.png", "{}_masks/0.png"),
        ("all/{}/0.png", "ground_truth/{}/0_mask.png"),
    ],
)
def test_equal_names_pair_by_their_folders(tmp_path, picture, name):
    for folder, pixels in (("train", mask()), ("val", mask(0))):
        image(tmp_path / picture.format(folder))
        save(tmp_path / name.format(folder), pixels)
    found = {each.split: len(each.annotations) for each in xrayprep.load(tmp_path).samples}
    assert found == {"train": 1, "val": 0}


def test_equal_numbers_pair_within_each_part(tmp_path):
    for part, pixels in (("A", mask()), ("B", mask(0))):
        image(tmp_path / part / "film_1.png")
        save(tmp_path / part / "mask_1.png", pixels)
    assert boxes(xrayprep.load(tmp_path)) == {"A/film_1.png": PORE, "B/film_1.png": []}


def test_a_number_that_several_masks_share_pairs_none(tmp_path):
    for number in (0, 1):
        image(tmp_path / f"images/w{number}.png")
        save(tmp_path / f"masks/task-{number}-annotation-1-by-1-tag-pore-0.png", mask())
    dataset = read(tmp_path)
    assert (labels(dataset), codes(dataset)) == ([], ["image-missing"] * 2)


@pytest.mark.parametrize("name", ["a_{}_mask.png", "a_mask_{}.png", "a_{}.png"])
def test_a_file_for_each_class(tmp_path, name):
    image(tmp_path / "a.png")
    save(tmp_path / name.format("pore"), mask())
    save(tmp_path / name.format("crack"), mask(0, 255))
    assert labels(xrayprep.load(tmp_path)) == ["crack", "pore"]


def test_masks_are_found_when_nearly_all_are_blank(tmp_path):
    for number in range(12):
        image(tmp_path / f"raw/{number:02}.png", number)
        save(tmp_path / f"drawn/{number:02}.png", mask(255 * (number == 11)))
    assert list(boxes(xrayprep.load(tmp_path)).values()) == [[]] * 11 + [PORE]


def test_an_overlay_among_masks_does_not_hide_them(tmp_path):
    image(tmp_path / "img.png")
    image(tmp_path / "label_viz.png")
    save(tmp_path / "label.png", mask(1))
    put(tmp_path / "label_names.txt", "_background_\npore\n")
    assert labels(xrayprep.load(tmp_path)) == ["pore"]


@pytest.mark.parametrize("value", [1, 38, 128])
def test_a_dim_jpeg_mask_is_not_empty(tmp_path, value):
    image(tmp_path / "images/a.png")
    pixels = np.zeros((50, 100), np.uint8)
    pixels[16:32, 8:24] = value
    save(tmp_path / "masks/a.jpg", pixels)
    assert boxes(xrayprep.load(tmp_path)) == {"a.png": [("defect", 8, 16, 16, 16)]}


def test_a_jpeg_mask_does_not_lose_its_darker_class(tmp_path):
    image(tmp_path / "images/a.png")
    pixels = mask()
    pixels[30:45, 60:80] = 80
    save(tmp_path / "masks/a.jpg", pixels)
    assert codes(read(tmp_path)) == ["label-malformed"]


def test_a_resized_mask_is_one_defect(tmp_path):
    image(tmp_path / "images/a.png")
    save(tmp_path / "masks/a.png", cv2.resize(mask()[::2, ::2], SIZE))
    assert boxes(xrayprep.load(tmp_path)) == {"a.png": [("defect", 10, 20, 8, 6)]}


@pytest.mark.parametrize("pixels", [1 - mask(1), mask(1) + 1, 255 - mask((255, 255, 0))])
def test_a_background_that_is_not_black_is_no_defect(tmp_path, pixels):
    image(tmp_path / "images/a.png")
    save(tmp_path / "masks/a.png", pixels)
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": None}, ["label-malformed"])


def test_a_class_list_may_number_its_lines(tmp_path):
    image(tmp_path / "images/a.png")
    save(tmp_path / "masks/a.png", mask(7))
    put(tmp_path / "classes.txt", "0 background\n1 pore\n7: hot tear\n")
    assert labels(xrayprep.load(tmp_path)) == ["hot tear"]


def test_a_phantom_with_a_label_file_is_an_image(tmp_path):
    labelled(tmp_path / "real/x_1.png")
    save(tmp_path / "made/y_1.png", mask(200))
    write_labelme(tmp_path / "made/y_1.json", "y_1.png", [shape()], SIZE)
    dataset = read(tmp_path)
    assert (len(dataset.samples), codes(dataset)) == (2, [])


def test_masks_outside_the_source_pair_by_number(tmp_path):
    for number in (1, 2):
        image(tmp_path / f"films/W0001_{number:04}.png", number)
    Image.fromarray(mask() > 0).save(save(tmp_path / "x/W0002_0002.png", mask()))
    dataset = read(tmp_path / "films", masks=tmp_path / "x")
    assert boxes(dataset) == {"W0001_0001.png": None, "W0001_0002.png": PORE}
    save(tmp_path / "x/W0002_0000.png", mask())
    assert codes(read(tmp_path / "films", masks=tmp_path / "x")) == ["image-missing"]


def test_radiographs_stay_radiographs_whatever_their_names(tmp_path):
    for seed, name in enumerate(("labels/a.png", "masks/b.png", "c.png", "c_mask.png")):
        image(tmp_path / name, seed)
    save(tmp_path / "flat/phantom.png", mask())
    assert (len(read(tmp_path).samples), read(tmp_path).format) == (5, None)


@pytest.mark.parametrize("ground", [0, 255])
def test_a_small_part_in_the_open_beam_is_no_mask(tmp_path, ground):
    pixels = np.full((50, 100), ground, np.uint8)
    pixels[15:35, 30:60] = texture(0, 30, 20, np.uint8)
    save(tmp_path / "to_label/a.png", pixels)
    assert (len(read(tmp_path).samples), codes(read(tmp_path))) == (1, [])


def test_masks_beside_other_labels_are_named_and_left_out(tmp_path):
    labelled(tmp_path / "images/a.png", size=SIZE)
    save(tmp_path / "masks/a.png", mask())
    dataset = read(tmp_path)
    assert (dataset.format, len(dataset.samples)) == ("labelme", 1)
    assert "--from masks" in messages(dataset)
    assert boxes(read(tmp_path, format="masks")) == {"a.png": PORE}


RED, BLUE = (0, 0, 255), (250, 0, 0)
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\npore:255,0,0::\ncrack:0,0,250::\n"


@pytest.mark.parametrize(
    ("pixels", "file", "text", "expected"),
    [
        (mask(1), None, "", ["defect"]),
        (mask(65535, dtype=np.uint16), None, "", ["defect"]),
        (mask((255, 255, 255)), None, "", ["defect"]),
        (mask((0, 0, 0, 255)), None, "", ["defect"]),
        (mask(1, 2), None, "", ["1", "2"]),
        (mask(128, 255), None, "", ["128", "255"]),
        (mask(3, 255), None, "", ["3"]),
        (mask(RED, BLUE), None, "", ["#0000fa", "#ff0000"]),
        (mask(RED, BLUE), "labelmap.txt", LABELMAP, ["crack", "pore"]),
        (mask(2), "labelmap.txt", LABELMAP, ["crack"]),
        (mask(2), "class_names.txt", "_background_\npore\ncrack\n", ["crack"]),
        (mask(2), "classes.txt", "pore\ncrack\n", ["crack"]),
        (mask(2), "CLASS_NAMES.TXT", "_background_\npore\ncrack\n", ["crack"]),
        (mask(RED, BLUE), "LabelMap.txt", LABELMAP, ["crack", "pore"]),
        (mask(1, 7), "_Classes.CSV", "a,1\nb,7\n", ["a", "b"]),
        (mask(255), "classes.txt", "pore\n", ["pore"]),
        (mask(1, 7), "_classes.csv", "Pixel Value, Class\n0, background\n1, a\n7, b\n", ["a", "b"]),
        (mask(1, 7), "_classes.csv", 'Title\n;\nValue;Class\n"1";"a";x\n7.0;b;\n;\n', ["a", "b"]),
        (mask(1, 7), "_classes.csv", "a,1\nb,7\n", ["a", "b"]),
        (mask(RED, BLUE), "labelmap.txt", LABELMAP.replace("\n", "\r"), ["crack", "pore"]),
    ],
)
def test_classes(tmp_path, pixels, file, text, expected):
    image(tmp_path / "images/a.png")
    save(tmp_path / "masks/a.png", pixels)
    if file:
        put(tmp_path / file, text)
    dataset = read(tmp_path)
    assert (labels(dataset), codes(dataset)) == (expected, [])
    assert "background" not in dataset.classes


def test_a_palette_gives_its_indices(tmp_path):
    image(tmp_path / "images/a.png")
    picture = Image.fromarray(mask(1, 2))
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    picture.save(put(tmp_path / "masks/a.png", ""))
    assert labels(read(tmp_path)) == ["1", "2"]
    assert labels(read(tmp_path, labels=["pore", "crack"])) == ["crack", "pore"]


def test_a_folder_for_each_class(tmp_path):
    image(tmp_path / "images/a.png")
    save(tmp_path / "masks/pore/a.png", mask())
    save(tmp_path / "masks/crack/a.png", mask(0, 255))
    dataset = read(tmp_path)
    assert (labels(dataset), codes(dataset)) == (["crack", "pore"], [])


def test_soft_edges_are_cut_at_half(tmp_path):
    image(tmp_path / "images/a.png")
    soft = cv2.GaussianBlur(cv2.circle(mask(0), (50, 25), 12, 255, -1), (0, 0), 1)
    save(tmp_path / "masks/a.png", soft)
    [defect] = read(tmp_path).samples[0].defects
    assert np.array_equal(mask_of(defect, SIZE), soft > 127)


@pytest.mark.parametrize(
    ("pixels", "names", "code"),
    [
        (mask()[:40], None, "size-mismatch"),
        (255 - mask(), None, "label-malformed"),
        (mask(3), ["pore", "crack"], "class-unknown"),
        (mask(255), ["pore", "crack"], "class-unknown"),
        (None, None, "image-unreadable"),
    ],
)
def test_a_bad_mask_is_named_and_never_sound(tmp_path, pixels, names, code):
    for name in "ab":
        image(tmp_path / f"images/{name}.png")
        path = save(tmp_path / f"masks/{name}.png", mask(0) if name == "a" else mask())
    put(path, "junk") if pixels is None else save(path, pixels)
    dataset = read(tmp_path, unlabelled_as_sound=True, labels=names)
    assert boxes(dataset) == {"a.png": [], "b.png": None}
    assert [(item.code, item.path) for item in dataset.findings] == [(code, str(path))]


@pytest.mark.parametrize("by", ["coco", "labelme", "masks"])
@pytest.mark.parametrize("seed", range(3))
def test_every_pixel_survives_a_round_trip(tmp_path, by, seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(50, 100)), (0, 0), 2)
    pixels = np.digitize(noise, [0.0, 0.12]).astype(np.uint8)  # Class 2 makes holes in class 1.
    image(tmp_path / "in/images/a.png")
    save(tmp_path / "in/masks/a.png", pixels)
    put(tmp_path / "in/classes.txt", "pore\ncrack\n")
    xrayprep.convert(tmp_path / "in", tmp_path / "between", to=by)
    result = xrayprep.convert(tmp_path / "between", tmp_path / "out", to="masks")
    assert np.array_equal(opened(tmp_path / "out/masks/a.png"), pixels)
    assert (tmp_path / "out/class_names.txt").read_text() == "_background_\npore\ncrack\n"
    assert not result.findings
    if by == "coco":
        coco = COCO(tmp_path / "between/annotations/instances.json")
        pieces = [ndimage.label(pixels == value, np.ones((3, 3)))[0] for value in (1, 2)]
        expected = [area for each in pieces for area in np.bincount(each.ravel())[1:]]
        assert sorted(each["area"] for each in coco.anns.values()) == sorted(expected)


def test_what_masks_cannot_hold(tmp_path):
    shapes = [
        shape(points=[(10, 10), (14, 14)]),
        shape(points=[(14, 10), (18, 14)]),
        shape(points=[(40.6, 40.6), (40.9, 40.9)]),
        shape("__ignore__", points=[(60, 10), (70, 20)]),
    ]
    labelled(tmp_path / "in/a.png", shapes=shapes)
    labelled(tmp_path / "in/b.png", 1, shapes=shapes[3:])
    result = xrayprep.convert(tmp_path / "in", tmp_path / "out", to="masks")
    assert "merge" in messages(result)
    back = read(tmp_path / "out")
    assert boxes(back) == {"a.png": [("pore", 10, 10, 8, 4), ("pore", 40, 40, 1, 1)], "b.png": []}
    assert [len(each.reserved) for each in back.samples] == [1, 1]


@pytest.mark.parametrize("command", [xrayprep.enhance, xrayprep.augment])
def test_masks_follow_their_images(tmp_path, command):
    image(tmp_path / "in/a.png")
    save(tmp_path / "in/a_mask.bmp", mask())
    command(tmp_path / "in", tmp_path / "out")
    dataset = xrayprep.load(tmp_path / "out")
    assert dataset.format == "masks"
    assert {mask_of(d, SIZE).sum() for each in dataset.samples for d in each.defects} == {40}
    assert all(each.label_path.suffix == ".png" for each in dataset.samples)
