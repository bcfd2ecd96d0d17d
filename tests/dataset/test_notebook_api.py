"""A dataset as a notebook uses it."""

import io
import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from PIL import Image

import xrayprep
from helpers import labelled, shape
from xrayprep.drawing import class_colour

TRIANGLE = shape("crack", "polygon", [(20, 20), (40, 20), (20, 30)])


@pytest.fixture
def dataset(tmp_path):
    labelled(tmp_path / "in/train/a.tif", 0, [shape("pore"), TRIANGLE])
    labelled(tmp_path / "in/train/b.tif", 1, [])
    labelled(tmp_path / "in/val/a.tif", 2, [shape("pore")])
    labelled(tmp_path / "in/val/c.tif", 3, [TRIANGLE])
    return xrayprep.load(tmp_path / "in")


def names(dataset):
    return [f"{sample.split}/{sample.name}" for sample in dataset]


def test_it_is_a_sequence_of_samples(dataset):
    assert (len(dataset), tuple(dataset)) == (4, dataset.samples)
    assert dataset[-1] is dataset[np.int64(3)] is dataset.samples[3]
    assert names(dataset[1:3]) == ["train/b.tif", "val/a.tif"]
    assert dataset[0] in dataset and dataset[0] not in dataset[1:]
    with pytest.raises(IndexError):
        dataset[4]


def test_a_name_finds_its_sample_or_says_why_not(dataset):
    assert (dataset["c.tif"], dataset["val/a.tif"]) == (dataset[3], dataset[2])
    assert "b.tif" in dataset and "b.tif" not in dataset[2:]
    assert pickle.loads(pickle.dumps(dataset)) == dataset
    with pytest.raises(KeyError, match="several images"):
        dataset["a.tif"]
    with pytest.raises(KeyError, match=r"did you mean 'c\.tif'"):
        dataset["c.tiff"]


def test_filters_combine_and_keep_whole_samples(dataset):
    assert names(dataset.filter(split="val")) == ["val/a.tif", "val/c.tif"]
    assert names(dataset.filter(lambda sample: not sample.defects)) == ["train/b.tif"]
    cracked = dataset.filter(split="train", label="crack")
    assert (cracked.samples, cracked.classes) == (dataset.samples[:1], dataset.classes)
    assert len(dataset.filter(split="test")) == 0


def test_several_splits_classes_positions_or_names_choose_a_dataset(dataset):
    assert dataset.filter(split=["train", "val"]).samples == dataset.samples
    assert names(dataset.filter(split="val", label=dataset.classes)) == names(dataset[2:])
    assert len(dataset.filter(label=[])) == 0
    rows = pd.DataFrame(dataset.filter(split="val").rows())
    for key in ([3, 2], np.array([2, 3]), rows.split + "/" + rows.image):
        assert dataset[key] == dataset[2:]


@pytest.mark.parametrize("mask", [list, np.array, pd.Series])
def test_a_mask_is_not_taken_for_positions(dataset, mask):
    with pytest.raises(xrayprep.UsageError, match="filter"):
        dataset[mask([True, False, True, True])]


def test_a_name_is_no_predicate(dataset):
    with pytest.raises(xrayprep.UsageError, match="split="):
        dataset.filter("train")


@pytest.mark.parametrize("keys, meant", [({"split": "valid"}, "val"), ({"label": "pores"}, "pore")])
def test_a_misspelt_filter_is_no_empty_dataset(dataset, keys, meant):
    with pytest.raises(xrayprep.UsageError, match=f"did you mean '{meant}'"):
        dataset.filter(**keys)


def test_a_filtered_dataset_is_a_source(dataset, tmp_path):
    xrayprep.convert(dataset.filter(label="crack"), tmp_path / "out", to="coco")
    assert names(xrayprep.load(tmp_path / "out")) == ["train/a.tif", "val/c.tif"]


def test_pandas_takes_its_defects(dataset):
    table = pd.DataFrame(dataset.rows())
    assert table.groupby("label").area.sum().to_dict() == {"crack": 200, "pore": 32}
    columns = ["image", "split", "x", "y", "width", "height"]
    assert table.loc[1, columns].tolist() == ["a.tif", "train", 20, 20, 20, 10]


def test_reprs_are_one_short_line_at_any_size(dataset):
    assert repr(dataset) == "<Dataset: 4 images; 2 train, 2 val; 2 'pore', 2 'crack'>"
    assert repr(dataset[1]) == "<Sample 'b.tif': train, 96×64, sound>"
    assert repr(dataset[0].defects[0]) == "<Annotation 'pore': box (10, 10, 14, 14), 1 shape>"
    assert repr(dataset[0].defects[1].shapes) == "(<Shape polygon: 3 points>,)"
    assert repr(xrayprep.stats(dataset)) == "<Stats: 4 images, 4 defects, 2 classes>"
    defects = [replace(dataset[0].defects[0], label=f"{n}\n" * 99) for n in range(99)]
    large = replace(dataset, samples=(replace(dataset[0], annotations=tuple(defects)),) * 99)
    assert len(repr(large)) < 500 and "\n" not in repr(large)


def test_a_large_sample_shows_a_small_defect_in_its_place(tmp_path):
    labelled(tmp_path / "a.tif", 0, [shape(points=((1500, 300), (1504, 304)))], (2000, 500))
    picture = np.asarray(Image.open(io.BytesIO(xrayprep.load(tmp_path)[0]._repr_png_())), int)
    assert picture.shape == (360, 1440, 3)
    ys, xs = np.nonzero(np.abs(picture - class_colour(0)).max(axis=2) < 80)
    assert np.hypot(xs - 1081, ys - 217).min() < 5


def test_a_crowded_film_is_not_hidden_by_its_captions(tmp_path):
    corners = [(x, y) for x in range(20, 3400, 70) for y in range(40, 320, 70)]
    pores = [shape(points=((x, y), (x + 9, y + 9))) for x, y in corners]
    labelled(tmp_path / "a.tif", 0, pores, (3500, 360))
    picture = np.asarray(Image.open(io.BytesIO(xrayprep.load(tmp_path)[0]._repr_png_())), int)
    assert picture.shape[0] > 200
    assert 0.01 < (np.ptp(picture, axis=2) > 80).mean() < 0.06


def test_a_dataset_shows_a_few_pictures_with_names_as_text(tmp_path):
    for number in range(14):
        labelled(tmp_path / f"<i>{number:02}.tif", number, [shape("<script>")])
    dataset = xrayprep.load(tmp_path)
    dataset[-1].path.unlink()
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(dataset._repr_html_())
    assert (tags.count("figure"), tags.count("img")) == (12, 11)
    assert not {"i", "script"} & set(tags)
    assert "0 images" in dataset[:0]._repr_html_()


def test_writing_one_subset_does_not_delete_another(dataset, tmp_path):
    for label in ("crack", "pore"):
        xrayprep.convert(dataset.filter(label=label), tmp_path / "out", to="coco")
    assert names(xrayprep.load(tmp_path / "out")) == ["train/a.tif", "val/a.tif", "val/c.tif"]
