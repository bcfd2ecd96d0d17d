import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import xrayprep
from helpers import contents, labelled, parts, save, texture
from xrayprep import InputError, OutputError, RunOptions
from xrayprep.dataset.manifest import Record
from xrayprep.store.folder import open_folder
from xrayprep.store.making import input_name

WRITERS = ["enhance", "augment", "split", "convert", "prepare"]


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("output", ["in", "in/out", ".", "link", "link/out"])
def test_an_output_that_overlaps_the_source_is_refused(tmp_path, cli, command, output):
    before = contents(parts(tmp_path / "in", 3))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    outcome = cli(command, tmp_path / "in", "-o", tmp_path / output, "--force")
    assert outcome.code == 2
    assert "overlap" in outcome.err
    assert contents(tmp_path / "in") == before


def test_not_even_force_replaces_an_input(tmp_path, cli):
    image = labelled(tmp_path / "a.jpg")
    before = contents(tmp_path)
    assert cli("enhance", image, "-o", tmp_path, "--force").code == 2
    assert cli("convert-labelme-to-coco", tmp_path, "-o", tmp_path / "a.json", "--force").code == 2
    assert contents(tmp_path) == before


def test_a_link_in_the_output_leads_nothing_out_of_it(tmp_path):
    labelled(tmp_path / "in/sub/a.tif")
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OutputError, match="leads out"):
        xrayprep.enhance(tmp_path / "in", tmp_path / "out", run=RunOptions(force=True))
    assert not contents(tmp_path / "elsewhere")


@pytest.mark.parametrize("other", ["a.png", "A.tif"])
def test_name_collisions_are_found_before_writing(tmp_path, cli, other):
    save(tmp_path / "in/a.tif", texture(0))
    save(tmp_path / "in" / other, texture(1))
    outcome = cli("enhance", tmp_path / "in", "-o", tmp_path / "out")
    assert outcome.code == 2
    assert "a.tif" in outcome.err and other in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_foreign_file_is_replaced_only_by_force(tmp_path, cli):
    source = parts(tmp_path / "in", 2)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/part01.jpg").write_text("mine")
    assert cli("enhance", source, "-o", tmp_path / "out").code == 2
    assert contents(tmp_path / "out") == {"part01.jpg": b"mine"}
    assert cli("enhance", source, "-o", tmp_path / "out", "--force").code == 0
    assert (tmp_path / "out/part01.jpg").read_bytes() != b"mine"


@pytest.mark.parametrize("command", ["enhance", "augment", "split"])
def test_labels_corrected_in_the_output_survive_a_rerun(tmp_path, cli, command):
    source = parts(tmp_path / "in")
    cli(command, source, "-o", tmp_path / "out")
    label = next((tmp_path / "out").rglob("part00.json"))
    label.write_text(label.read_text().replace("crack", "slag!"))
    before = contents(tmp_path / "out")
    outcome = cli(
        command, source, "-o", tmp_path / "out", *(["--seed", 9] * (command != "enhance"))
    )
    assert outcome.code == 2
    assert "part00.json: it was edited" in outcome.err
    assert contents(tmp_path / "out") == before


def test_a_rerun_does_what_is_missing_or_changed_and_nothing_else(tmp_path):
    source = parts(tmp_path / "in", 4)
    xrayprep.enhance(source, tmp_path / "out")
    (tmp_path / "out/part00.jpg").unlink()
    save(source / "part01.tif", texture(99))
    result = xrayprep.enhance(source, tmp_path / "out")
    assert (result.written, result.up_to_date) == (2, 2)
    assert xrayprep.enhance(source, tmp_path / "out", recipe="strong", format="png").written == 4
    xrayprep.enhance(source, tmp_path / "new", recipe="strong", format="png")
    assert contents(tmp_path / "out") == contents(tmp_path / "new")


@pytest.mark.parametrize("to", ["labelme", "coco"])
def test_piped_batches_add_up(tmp_path, cli, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    paths = sorted(f"in/{path.name}" for path in parts(tmp_path / "in", 6).glob("*.tif"))
    assert cli("augment", "-", "-o", "all", "--to", to, stdin="\0".join(paths)).code == 0
    for batch in (paths[:2], paths[2:5], paths[4:]):
        assert cli("augment", "-", "-o", "out", "--to", to, stdin="\r\n".join(batch)).code == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "all")
    assert xrayprep.stats("out").images == 18


def test_a_later_batch_does_not_replace_another_picture_of_the_same_name(tmp_path):
    labelled(tmp_path / "monday/0001.tif", 1)
    labelled(tmp_path / "tuesday/0001.tif", 2)
    xrayprep.enhance(tmp_path / "monday", tmp_path / "out")
    with pytest.raises(OutputError, match=r"tuesday.*monday"):
        xrayprep.enhance(tmp_path / "tuesday", tmp_path / "out")
    moved = shutil.move(tmp_path / "monday", tmp_path / "archive")
    assert xrayprep.enhance(moved, tmp_path / "out").up_to_date == 1


def test_loose_images_are_not_added_to_a_split_dataset(tmp_path):
    xrayprep.split(parts(tmp_path / "in"), tmp_path / "out")
    with pytest.raises(OutputError, match="holds a split dataset"):
        xrayprep.convert(labelled(tmp_path / "new.tif", 50), tmp_path / "out")


@pytest.mark.parametrize("fail_at", range(2, 22, 3))
def test_a_full_disk_is_named_and_a_rerun_equals_an_unbroken_run(tmp_path, monkeypatch, fail_at):
    source = parts(tmp_path / "in")
    xrayprep.split(source, tmp_path / "whole", seed=1)
    xrayprep.split(source, tmp_path / "out", seed=2, to="coco")
    anew = {"seed": 1, "resplit": True, "to": "labelme"}
    calls = iter(range(1, 999))
    rename = os.replace

    def failing(*paths):
        if next(calls) >= fail_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises(OutputError, match="No space left"):
            xrayprep.split(source, tmp_path / "out", **anew)
    with pytest.raises(InputError, match="did not finish"):
        xrayprep.load(tmp_path / "out")
    xrayprep.split(source, tmp_path / "out", **anew)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_two_runs_at_one_output_take_turns(tmp_path):
    batches = [
        [labelled(tmp_path / f"in/{b}_{n}.tif", 10 * b + n) for n in range(5)] for b in range(3)
    ]
    options = {"to": "coco", "read": xrayprep.ReadOptions(images=tmp_path / "in")}
    threads = [
        threading.Thread(target=xrayprep.convert, args=(b, tmp_path / "out"), kwargs=options)
        for b in batches
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (
        len(json.loads((tmp_path / "out/annotations/instances.json").read_text())["images"]) == 15
    )


def test_a_coco_file_is_replaced_only_while_it_is_ours_and_unedited(tmp_path, cli):
    source = parts(tmp_path / "in", 3)
    arguments = ("convert-labelme-to-coco", source, "-o", source / "coco.json")
    assert cli(*arguments).code == 0
    labelled(source / "more.tif", 9)
    assert cli(*arguments) == (0, f"{source / 'coco.json'}: 4 images, 4 defects in 2 classes\n", "")
    edited = (source / "coco.json").read_text().replace("pore", "hole")
    (source / "coco.json").write_text(edited)
    assert cli(*arguments).code == 2
    assert (source / "coco.json").read_text() == edited
    assert cli(*arguments, "--force").code == 0


def test_a_manifest_cannot_aim_a_deletion_outside_its_folder(tmp_path):
    source = parts(tmp_path / "in", 3)
    xrayprep.split(source, tmp_path / "out")
    with (tmp_path / "out/xrayprep-manifest.jsonl").open("a") as manifest:
        manifest.write('{"path": "../keep.txt", "role": "label"}\n')
    (tmp_path / "keep.txt").write_text("mine")
    with pytest.raises(OutputError, match="outside its folder"):
        xrayprep.split(source, tmp_path / "out")
    xrayprep.split(source, tmp_path / "out", run=RunOptions(force=True))
    assert (tmp_path / "keep.txt").exists()


def test_a_manifest_that_is_torn_inside_a_character_needs_no_force(tmp_path):
    source = parts(tmp_path / "in", 2)
    xrayprep.enhance(source, tmp_path / "out")
    whole, manifest = contents(tmp_path / "out"), tmp_path / "out/xrayprep-manifest.jsonl"
    unfinished = manifest.read_bytes().replace(b'"finished":true', b'"finished":false')
    manifest.write_bytes(unfinished + '{"path":"气'.encode()[:-1])
    assert xrayprep.enhance(source, tmp_path / "out").up_to_date == 2
    assert contents(tmp_path / "out") == whole


def test_results_beside_an_unfinished_dataset_do_not_finish_it(tmp_path):
    xrayprep.enhance(parts(tmp_path / "in", 2), tmp_path / "out")
    with open_folder(tmp_path / "out") as folder:
        folder.begin(folder.head, ())
    with open_folder(tmp_path / "out") as folder:
        folder.begin(folder.head, ())
        folder.write(Record("scores.txt", "result"), b"1")
        folder.finish()
    with pytest.raises(InputError, match="did not finish"):
        xrayprep.load(tmp_path / "out")


def test_a_prepared_folder_is_unfinished_until_it_has_its_report(tmp_path):
    def stop(step, *_):
        if step == "report":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xrayprep.prepare(parts(tmp_path / "in"), tmp_path / "out", run=RunOptions(progress=stop))
    with pytest.raises(InputError, match="did not finish"):
        xrayprep.load(tmp_path / "out")


def test_an_output_that_is_deleted_during_the_run_is_not_begun_anew(tmp_path):
    run = RunOptions(1, lambda *_: shutil.rmtree(tmp_path / "out", ignore_errors=True))
    with pytest.raises(OutputError, match="No such file"):
        xrayprep.enhance(parts(tmp_path / "in", 3), tmp_path / "out", run=run)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path, root",
    [("/a/b/c", "/a/d"), ("/a/b/c", "/a/b"), ("/a/b", "/a/b/c"), ("/a/b", "/a/b"), ("/c", "/")],
)
def test_inputs_are_recorded_by_their_shortest_relative_path(path, root):
    assert input_name(Path(path), Path(root)) == os.path.relpath(path, root).replace(os.sep, "/")
