import dataclasses
import json

import pytest
from msgspec.structs import replace

import xrayprep
from detector import spots
from detector.spots import CRACK, PORE, spotted, spotter
from xrayprep.dataset import digest_of
from xrayprep_detector import evaluate
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.seen import all_marks

spot = spots.spot


@pytest.fixture
def dataset(tmp_path):
    """The defect of `a` is found, and that of `b` is missed."""
    spotted(tmp_path / "data/a.png", PORE, labels=[PORE])
    spotted(tmp_path / "data/b.png", labels=[CRACK])
    return xrayprep.load(tmp_path / "data")


def trained_on(*samples, **keys):
    known = set().union(*(all_marks(each, digest_of(each.path.read_bytes())) for each in samples))
    detector = spotter()
    card = replace(detector.card, training=TrainingInfo(images=tuple(known), **keys))
    return dataclasses.replace(detector, card=card)


def with_provenance(dataset, *words):
    pairs = zip(dataset.samples, words, strict=True)
    return replace(dataset, samples=tuple(replace(each, provenance=own) for each, own in pairs))


def test_an_image_that_the_model_trained_on_does_not_raise_its_score(dataset):
    detector = trained_on(dataset.samples[0])
    result = evaluate(dataset, detector)
    assert (result.images, result.recall, result.seen_in_training, result.left_out) == (1, 0, 1, 1)
    assert [each.path for each in result.findings] == [str(dataset.samples[0].path)]
    asked = evaluate(dataset, detector, split="all")
    assert (asked.images, asked.recall, asked.seen_in_training, asked.left_out) == (2, 0.5, 1, 0)


def test_a_copy_of_a_training_image_is_known_by_its_original(dataset, tmp_path):
    xrayprep.enhance(dataset, tmp_path / "enhanced")
    assert evaluate(tmp_path / "enhanced", trained_on(dataset.samples[0])).left_out == 1


def test_another_programs_export_of_a_training_image_is_known_by_its_labels(dataset, tmp_path):
    spotted(tmp_path / "export/a.tif", labels=[PORE])
    spotted(tmp_path / "export/c.tif", labels=[PORE])
    result = evaluate(tmp_path / "export", trained_on(dataset[0]))
    assert [each.path for each in result.findings] == [str(tmp_path / "export/a.tif")]


@pytest.mark.parametrize(("part", "seen"), [("wheel_07", 1), ("left", 0)])
def test_another_view_of_a_training_part_is_known_by_its_serial_number(dataset, part, seen):
    first, second = (replace(each, group=part) for each in dataset)
    result = evaluate(replace(dataset, samples=(second,)), trained_on(first))
    assert result.seen_in_training == seen


def test_a_test_of_training_images_alone_is_called_train(dataset):
    test = replace(dataset, samples=tuple(replace(each, split="test") for each in dataset.samples))
    result = evaluate(test, trained_on(*dataset.samples))
    assert (result.split, result.images, result.seen_in_training) == ("train", 2, 2)


def test_a_model_that_was_allowed_leaks_is_scored_on_all(dataset):
    result = evaluate(dataset, trained_on(dataset.samples[0], allow_leaks=True))
    assert (result.images, result.seen_in_training, result.allow_leaks) == (2, 1, True)


@pytest.mark.parametrize(
    ("first", "second", "recall"),
    [
        (("simulated",), (), 0),
        (("planted",), (), 0),
        (("augmented",), (), 0),
        (("model-labelled",), (), 0),
        (("model-labelled", "simulated"), ("simulated",), 0),
        (("augmented", "simulated"), ("simulated",), 0),
        (("simulated",), ("simulated",), 0.5),
    ],
)
def test_made_up_images_and_labels_are_not_scored_beside_real_ones(dataset, first, second, recall):
    assert evaluate(with_provenance(dataset, first, second), spotter()).recall == recall


def test_a_model_cannot_score_on_its_own_prelabels_until_they_are_checked(spot, dataset, tmp_path):
    spot("detect", "data", "-o", "pre", "--to", "labelme")
    result = spot("evaluate", "pre")
    assert (result.code, result.out) == (2, "") and "model-labelled" in result.err
    path = tmp_path / "pre/a.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"flags": {"model-labelled": False}}))
    assert spot("evaluate", "pre", "--json").json["images"] == 1
