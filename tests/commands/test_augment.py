import json
import random

import numpy as np
import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape, texture, write_labelme
from xrayprep import Augmentation, RunOptions

MARK = 60_000


def marked(folder, count=12):
    """Images whose defects, many of them at the edge, are the only pixels of a known value."""
    rng = random.Random(0)
    for number in range(count):
        pixels, shapes = texture(number), []
        for _ in range(rng.randint(1, 5)):
            x, y = rng.choice([0, 90, rng.randint(0, 90)]), rng.choice([0, 60, rng.randint(0, 60)])
            pixels[y : y + 4, x : x + 6] = MARK
            shapes.append(shape(points=[(x, y), (x + 6, y + 4)]))
        save(folder / f"{number}.tif", pixels)
        write_labelme(folder / f"{number}.json", f"{number}.tif", shapes)
    return folder


@pytest.mark.parametrize(
    "settings", [{}, {"copies": 12, "quarter_turns": True}, {"copies": 5, "flips": False}]
)
def test_every_visible_defect_pixel_is_labelled_and_no_other(tmp_path, settings):
    xrayprep.augment(
        marked(tmp_path / "in"), tmp_path / "out", augmentation=Augmentation(**settings)
    )
    labels = sorted((tmp_path / "out").glob("*.json"))
    assert len(labels) == 12 * (1 + settings.get("copies", 2))
    pictures = set()
    for path in labels:
        content = json.loads(path.read_text())
        pixels = opened(path.with_name(content["imagePath"]))
        assert pixels.dtype == np.uint16
        assert pixels.shape == (content["imageHeight"], content["imageWidth"])
        covered = np.zeros(pixels.shape, bool)
        for (left, top), (right, bottom) in (each["points"] for each in content["shapes"]):
            covered[int(top) : int(bottom), int(left) : int(right)] = True
        assert np.array_equal(covered, pixels == MARK)
        pictures.add(pixels.tobytes())
    assert len(pictures) == len(labels)


def test_default_copies_keep_every_defect_whole(tmp_path):
    result = xrayprep.augment(marked(tmp_path / "in"), tmp_path / "out")
    counts = {each.name: len(each.defects) for each in xrayprep.load(tmp_path / "in").samples}
    for sample in result.dataset.samples:
        assert sample.name.startswith(sample.source.name.removesuffix(".tif"))
        assert [each.xywh[2:] for each in sample.defects] == [(6, 4)] * counts[sample.source.name]


def test_the_seed_alone_decides_the_bytes(tmp_path, cli):
    source = parts(tmp_path / "in")
    paths = sorted(map(str, source.glob("*.tif")), reverse=True)
    xrayprep.augment(source, tmp_path / "one", run=RunOptions(workers=1))
    cli(
        "augment",
        "-",
        "--images",
        source,
        "-o",
        tmp_path / "eight",
        "--workers",
        8,
        stdin="\n".join(paths),
    )
    xrayprep.augment(source, tmp_path / "other", seed=1)
    assert (
        contents(tmp_path / "one") == contents(tmp_path / "eight") != contents(tmp_path / "other")
    )


def test_only_train_grows_and_sound_images_stay_sound(tmp_path):
    xrayprep.split(parts(tmp_path / "in"), tmp_path / "split")
    xrayprep.augment(tmp_path / "split", tmp_path / "out")
    before, after = (xrayprep.stats(tmp_path / name).splits for name in ("split", "out"))
    assert (after["train"].images, after["train"].sound) == (
        3 * before["train"].images,
        3 * before["train"].sound,
    )
    assert (after["val"], after["test"]) == (before["val"], before["test"])


def test_augmenting_twice_finds_free_names(tmp_path):
    xrayprep.augment(parts(tmp_path / "in", 1), tmp_path / "once")
    result = xrayprep.augment(tmp_path / "once", tmp_path / "twice")
    assert len({sample.name for sample in result.dataset.samples}) == 9
    assert {sample.source.name for sample in result.dataset.samples} == {"part00.tif"}


def test_too_few_distinct_copies_are_reported(tmp_path):
    settings = Augmentation(copies=5, max_shift=0)
    result = xrayprep.augment(parts(tmp_path / "in", 1), tmp_path / "out", augmentation=settings)
    assert len(result.dataset.samples) == 4
    assert [item.code for item in result.findings] == ["few-copies"]


def test_unlabelled_images_are_left_out_unless_called_sound(tmp_path, cli):
    source = parts(tmp_path / "in", 1)
    save(source / "new.tif", texture(9))
    outcome = cli("augment", source, "-o", tmp_path / "out", "--json")
    assert (outcome.code, outcome.json["images"]) == (0, 3)
    assert "new.tif" in outcome.err
    cli("augment", source, "-o", tmp_path / "all", "--unlabelled-as-sound")
    assert xrayprep.stats(tmp_path / "all").sound == 3


def test_an_image_with_broken_labels_is_never_called_sound(tmp_path, cli):
    source = parts(tmp_path / "in", 1)
    labelled(source / "broken.tif", 7).with_suffix(".json").write_text('{"shapes": [')
    labelled(source / "empty.tif", 8, [shape(kind="polygon")])
    assert cli("augment", source, "-o", tmp_path / "out").code == 2
    assert not (tmp_path / "out").exists()
    assert (
        cli("augment", source, "-o", tmp_path / "out", "--skip-bad", "--unlabelled-as-sound").code
        == 0
    )
    assert {each.source.name for each in xrayprep.load(tmp_path / "out").samples} == {"part00.tif"}
