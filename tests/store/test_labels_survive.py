"""Labels are never lost, and a defective image never becomes sound, between runs."""

import os

import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape, texture, write_labelme
from xrayprep import InputError, OutputError, ReadOptions

AS_SOUND = ReadOptions(unlabelled_as_sound=True)


@pytest.mark.parametrize("folder", ["test", "train"])
def test_one_folder_with_a_splits_name_replaces_no_earlier_batch(tmp_path, folder):
    for seed, name in enumerate(["day1/a.tif", f"day2/{folder}/b.tif", "day3/c.tif"]):
        save(tmp_path / name, texture(seed))
        xrayprep.enhance(tmp_path / name[:4], tmp_path / "out")
    assert xrayprep.stats(tmp_path / "out").images == 3


def test_a_split_dataset_does_not_replace_other_batches(tmp_path):
    xrayprep.enhance(save(tmp_path / "a.tif", texture(50)), tmp_path / "out")
    with pytest.raises(OutputError, match="holds other"):
        xrayprep.split(parts(tmp_path / "in"), tmp_path / "out")
    assert (tmp_path / "out/a.jpg").exists()


@pytest.mark.parametrize("to", ["coco", "yolo", "voc"])
def test_images_from_inside_our_dataset_bring_their_labels(tmp_path, to):
    whole = xrayprep.convert(parts(tmp_path / "in", 5), tmp_path / "out", to=to).dataset
    paths = [sample.path for sample in whole.samples]
    for source, defects in ((paths[0].parent, 4), (paths[:2], 2)):
        assert xrayprep.stats(source, read=AS_SOUND).annotations == defects


def test_a_source_without_the_labels_does_not_remove_them(tmp_path):
    image = save(tmp_path / "in/images/a.tif", texture())
    write_labelme(tmp_path / "in/labels/a.json", "../images/a.tif", [shape()])
    xrayprep.enhance(tmp_path / "in", tmp_path / "out")
    with pytest.raises(OutputError, match="remove labels"):
        xrayprep.enhance([image], tmp_path / "out", read=ReadOptions(images=tmp_path / "in"))
    assert (tmp_path / "out/images/a.json").exists()


@pytest.mark.parametrize("to", ["coco", "labelme"])
def test_a_later_batch_does_not_finish_a_failed_one(tmp_path, to):
    labelled(tmp_path / "first/a.tif", 1)
    bad = labelled(tmp_path / "first/b.jpg", 2)
    good = bad.read_bytes()
    bad.write_bytes(good[:800] + good[1800:])
    with pytest.raises(InputError, match=r"b\.jpg"):
        xrayprep.convert(tmp_path / "first", tmp_path / "out", to=to)
    result = xrayprep.convert(labelled(tmp_path / "c.tif", 3), tmp_path / "out", to=to)
    assert [item.code for item in result.findings] == ["unfinished"]
    assert not xrayprep.validate(tmp_path / "out").passed
    bad.write_bytes(good)
    xrayprep.convert(tmp_path / "first", tmp_path / "out", to=to)
    assert xrayprep.stats(tmp_path / "out").annotations == 3


def test_labels_that_enhance_withheld_keep_the_image_from_being_sound(tmp_path):
    labelled(tmp_path / "in/a.tif", 1, [shape(), shape(kind="polygon")])
    labelled(tmp_path / "in/b.tif", 2)
    result = xrayprep.enhance(tmp_path / "in", tmp_path / "out")
    assert any("withheld" in item.message for item in result.findings)
    assert xrayprep.stats(tmp_path / "out", read=AS_SOUND).sound == 0


def test_a_broken_label_file_of_another_name_makes_no_image_sound(tmp_path):
    labelled(tmp_path / "a.tif", 1)
    save(tmp_path / "c.tif", texture(2))
    (tmp_path / "c_labels.json").write_text('{"shapes": [')
    assert xrayprep.stats(tmp_path, read=AS_SOUND, skip_bad=True).sound == 0


def test_enhance_keeps_a_split_made_in_memory(tmp_path):
    divided, _ = xrayprep.split_dataset(xrayprep.load(parts(tmp_path / "in")))
    xrayprep.enhance(divided, tmp_path / "out")
    assert xrayprep.stats(tmp_path / "out").splits == xrayprep.stats(divided).splits


def test_images_outside_every_split_do_not_grow(tmp_path):
    for seed, folder in enumerate(["train", "val", "holdout"]):
        labelled(tmp_path / "in" / folder / f"{seed}.tif", seed)
    result = xrayprep.augment(tmp_path / "in", tmp_path / "out")
    assert len(result.dataset.samples) == 5
    assert [item.code for item in result.findings] == ["few-copies"]


def test_one_image_of_a_split_dataset_can_be_made_again(tmp_path):
    divided = xrayprep.split(parts(tmp_path / "in"), tmp_path / "split")
    xrayprep.enhance(divided.output, tmp_path / "out")
    before = contents(tmp_path / "out")
    image = divided.dataset.samples[0].path
    xrayprep.enhance([image], tmp_path / "out", read=ReadOptions(images=divided.output))
    assert contents(tmp_path / "out") == before


def test_labels_drawn_on_strong_pictures_go_back_on_the_raw_images(tmp_path, cli):
    for number in range(4):
        save(tmp_path / f"raw/{number}.tif", texture(number))
    xrayprep.enhance(tmp_path / "raw", tmp_path / "to-label", recipe="strong")
    for number in range(4):
        write_labelme(tmp_path / f"to-label/{number}.json", f"{number}.jpg", [shape()])
    assert "--originals" in cli("prepare", tmp_path / "to-label", "-o", tmp_path / "out").err
    assert cli("prepare", tmp_path / "to-label", "-o", tmp_path / "out", "--originals").code == 0
    assert cli("convert", tmp_path / "to-label", "-o", tmp_path / "copy", "--originals").code == 0
    assert (opened(tmp_path / "copy/2.tif") == texture(2)).all()
    assert xrayprep.stats(tmp_path / "copy").annotations == 4
    save(tmp_path / "raw/2.tif", texture(9))
    assert cli("stats", tmp_path / "to-label", "--originals").code == 2


def test_odd_file_names(tmp_path, cli):
    labelled(tmp_path / "in/A:1.tif")
    for _ in range(2):
        assert cli("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", "coco").code == 0
    (tmp_path / "in" / os.fsdecode(b"\xc6\xf8.tif")).write_bytes(b"")
    outcome = cli("convert", tmp_path / "in", "-o", tmp_path / "out")
    assert outcome.code == 2
    assert "name-unusable" in outcome.err


def test_a_report_does_not_outlive_its_dataset(tmp_path):
    report = xrayprep.prepare(parts(tmp_path / "in"), tmp_path / "out").report
    xrayprep.split(tmp_path / "in", tmp_path / "out")
    assert not report.exists()


def test_shifted_copies_make_no_leak_of_crops_that_overlap_a_little(tmp_path):
    strip = texture(0, 160 + 54 * 19, 128)
    for number in range(20):
        image = labelled(tmp_path / f"in/{number}.tif", size=(160, 128), shapes=[])
        save(image, strip[:, 54 * number :][:, :160])
    settings = xrayprep.Augmentation(copies=6, max_shift=0.2)
    # By their order, the crops would be views of one part.
    result = xrayprep.prepare(
        tmp_path / "in", tmp_path / "out", augmentation=settings, group_by="none"
    )
    assert (result.split.groups, result.validation.passed) == (20, True)
    # A copy that someone replaced is compared again.
    stolen = opened(next((tmp_path / "out/images/val").iterdir()))
    save(next((tmp_path / "out/images/train").glob("*_aug2.jpg")), stolen[::-1])
    assert [item.code for item in xrayprep.validate(tmp_path / "out").errors] == ["leak"]
