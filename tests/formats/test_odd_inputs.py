"""Links, paths, entities and nesting that could hang a run, or lead it out of its folders."""

import base64
import json
import os

import pytest

import xrayprep
from formats.files import FORMATS
from helpers import contents, labelled, save, shape, texture, write_labelme
from xrayprep import limits

BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"


def codes(source):
    return {item.code for item in xrayprep.validate(source).findings}


def test_a_loop_of_folder_links_lists_each_image_once(tmp_path):
    labelled(tmp_path / "in/a/one.png")
    labelled(tmp_path / "in/b/two.png", 1)
    (tmp_path / "in/a/self").symlink_to(".")
    (tmp_path / "in/a/up").symlink_to("..")
    (tmp_path / "in/b/root").symlink_to(tmp_path / "in")
    names = [sample.name for sample in xrayprep.load(tmp_path / "in").samples]
    assert names == ["a/one.png", "b/two.png"]


def test_folders_that_all_link_to_each_other_are_not_walked_by_every_route(tmp_path):
    for number in range(12):
        labelled(tmp_path / f"in/{number:02}/part.png", number)
        for other in range(12):
            (tmp_path / f"in/{number:02}/to{other}").symlink_to(f"../{other:02}")
    dataset = xrayprep.load(tmp_path / "in")
    names = {sample.name for sample in dataset.samples}
    assert {f"{number:02}/part.png" for number in range(12)} < names
    assert len(names) < 5 * 12**2
    assert {item.code for item in dataset.findings} == {"file-ignored"}


def test_a_split_that_is_a_link_to_another_is_a_leak(tmp_path):
    labelled(tmp_path / "in/train/part.png")
    (tmp_path / "in/val").symlink_to("train")
    assert "leak" in codes(tmp_path / "in")


def test_files_that_link_in_a_loop_are_named(tmp_path, cli):
    labelled(tmp_path / "in/good.png")
    for name, target in (("a.png", "b.png"), ("b.png", "a.png"), ("c.json", "c.json")):
        (tmp_path / "in" / name).symlink_to(target)
    outcome = cli("validate", tmp_path / "in", "--json")
    errors = {item["path"] for item in outcome.json["findings"] if item["severity"] == "error"}
    assert set(map(os.path.basename, errors)) == {"a.png", "b.png", "c.json"}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_link_to_a_pipe_is_not_waited_for(tmp_path):
    labelled(tmp_path / "in/good.png")
    os.mkfifo(tmp_path / "pipe")
    for name in ("a.png", "b.json", "IM0001"):
        (tmp_path / "in" / name).symlink_to(tmp_path / "pipe")
    os.mkfifo(tmp_path / "in/good.txt")
    for source in (tmp_path / "in", tmp_path / "in/good.png"):
        assert [sample.name for sample in xrayprep.load(source).samples] == ["good.png"]


def stating(form, folder, stated, label):
    """Write a label file that states an image's path and a class."""
    folder.mkdir(parents=True, exist_ok=True)
    if form in ("labelme", "embedded"):
        data = save(folder / ".a.png", texture(1)).read_bytes()
        keys = {"imageData": base64.b64encode(data).decode()} if form == "embedded" else {}
        write_labelme(folder / "a.json", stated + "x" * bool(keys), [shape(label)], **keys)
    elif form == "coco":
        content = {
            "images": [{"id": 1, "file_name": stated, "xrayprep": {"group": stated}}],
            "categories": [{"id": 1, "name": label}],
            "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 8, 8]}],
        }
        (folder / "a.json").write_text(json.dumps(content))
    else:
        save(folder / "a.png", texture(1))
        text = f"<filename>{stated}</filename><object><name>{label}</name>{BOX}</object>"
        files = {
            "voc": {"a.xml": f"<annotation>{text}</annotation>", "train.txt": f"a\n{stated}"},
            "yolo": {
                "a.txt": "0 0.5 0.5 0.2 0.2",
                "train.txt": f"a.png\n{stated}",
                "data.yaml": json.dumps({"path": "../..", "train": "train.txt", "names": [label]}),
            },
        }
        for name, content in files[form].items():
            (folder / name).write_text(content)


@pytest.mark.parametrize("form", [*FORMATS, "embedded"])
@pytest.mark.parametrize(
    "stated", ["../../far/a.png", "..\\..\\far\\a.png", "{root}/far/a.png", "x/../../../far/a.png"]
)
def test_stated_paths_lead_no_output_out_of_its_folder(tmp_path, cli, form, stated):
    root = tmp_path / "deep/down"
    save(root / "far/a.png", texture(1))
    source, outputs = root / "sets/in", root / "sets/results"
    stating(form, source, stated.format(root=root), "../../../pore")
    before = contents(tmp_path)
    commands = [["convert", "--to", to] for to in FORMATS] + [["enhance"], ["augment"], ["draw"]]
    for number, (command, *flags) in enumerate(commands):
        outcome = cli(command, source, "-o", outputs / f"{number}/out", "--skip-bad", *flags)
        assert outcome.code == 0, outcome.err
        assert os.listdir(outputs / str(number)) == ["out"]
    cli("convert-labelme-to-coco", source, "-o", outputs / "one/out.json", "--skip-bad")
    assert set(os.listdir(outputs / "one")) <= {"out.json", "out_images"}
    assert len(os.listdir(outputs)) == len(commands) + 1
    assert {k: v for k, v in contents(tmp_path).items() if "/results/" not in k} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", ["nested", "file", "parameter", "subset"])
def test_xml_entities_are_never_expanded(tmp_path, cli, kind, encoding):
    secret = tmp_path / "secret.txt"
    secret.write_text('<!ENTITY name "hidden">' if kind in ("parameter", "subset") else "hidden")
    nested = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(3))
    declaration = {
        "nested": f'[<!ENTITY e0 "hidden">{nested}<!ENTITY name "&e3;">]',
        "file": f'[<!ENTITY name SYSTEM "{secret.as_uri()}">]',
        "parameter": f'[<!ENTITY % more SYSTEM "{secret.as_uri()}"> %more;]',
        "subset": f'SYSTEM "{secret.as_uri()}"',
    }[kind]
    save(tmp_path / "in/a.png", texture())
    body = f"<annotation><object><name>&name;</name>{BOX}</object></annotation>"
    (tmp_path / "in/a.xml").write_text(f"<!DOCTYPE annotation {declaration}>{body}", encoding)
    outcome = cli("validate", tmp_path / "in", "--json")
    assert (outcome.code, outcome.json["findings"][0]["code"]) == (1, "label-malformed")
    assert "hidden" not in outcome.out + outcome.err


@pytest.mark.parametrize("form", ["labelme", "coco"])
@pytest.mark.parametrize("depth", [100, 101, 900, 100_000])
def test_nested_keys_are_carried_or_refused_by_name(tmp_path, cli, form, depth):
    """Between the depths that can be read and written lies no traceback."""
    save(tmp_path / "in/a.png", texture())
    stating(form, tmp_path / "in", "a.png", "pore")
    path = tmp_path / "in/a.json"
    key = '"imagePath"' if form == "labelme" else '"file_name"'
    path.write_text(path.read_text().replace(key, f'"note": {"[" * depth}1{"]" * depth}, {key}'))
    outcome = cli("augment", tmp_path / "in", "-o", tmp_path / "out")
    if depth <= limits.MAX_NESTING:
        assert outcome.code == 0
        assert (
            xrayprep.load(tmp_path / "out").samples[0].extra == xrayprep.load(path).samples[0].extra
        )
    else:
        assert outcome.code == 2
        assert "a.json: its JSON is nested too deeply" in outcome.err


@pytest.mark.parametrize("padding", [0, 65_300, 65_536, 200_000])
@pytest.mark.parametrize("order", [1, -1])
def test_a_large_embedded_image_hides_no_other_key(tmp_path, padding, order):
    save(tmp_path / "a.png", texture())
    path = write_labelme(tmp_path / "a.json", "a.png", [shape()], imageData="AAAA" * 150_000)
    extra = {"note": "n" * padding + ".", "other": {"imageData": "BBBB" * 150_000}}
    for keys in (extra, {"note": extra["note"]}):
        content = {k: v for k, v in json.loads(path.read_text()).items() if k not in extra}
        path.write_text(json.dumps(dict([*keys.items(), *content.items()][::order])))
        (sample,) = xrayprep.load(tmp_path).samples
        assert (sample.extra, len(sample.defects)) == (keys, 1)
