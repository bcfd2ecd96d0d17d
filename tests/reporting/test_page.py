import base64
import re
import shutil
import sys
from collections import Counter
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

import xrayprep
from helpers import labelled, parts, save, shape, texture, write_labelme
from xrayprep.commands import prepare as preparing
from xrayprep.commands import validate as validating
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.findings import RULES, finding
from xrayprep.images.header import Header
from xrayprep.parallel.runner import Runner
from xrayprep.reporting import sampling
from xrayprep.reporting.page import render_page
from xrayprep.reporting.statistics import count


class Page(HTMLParser):
    """A page's tags and links, and the text and pictures of each section."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.section = Counter(), [], "head"
        self.text, self.pictures = {}, {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags[tag] += 1
        self.links += [attributes[key] for key in ("href", "src") if key in attributes]
        assert not any(key.startswith("on") for key in attributes)
        if tag == "section":
            self.section = attributes["id"]
        if tag == "image":
            data = np.frombuffer(base64.b64decode(attributes["href"].split(",")[1]), np.uint8)
            picture = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
            self.pictures.setdefault(self.section, []).append(picture)

    def handle_data(self, data):
        self.text[self.section] = " ".join(f"{self.text.get(self.section, '')} {data}".split())


def page_of(source, **options):
    return Page(xrayprep.report(source, source.parent / "page.html", **options).path)


def with_spot(path, ratio, seed=0, dtype=np.uint16):
    """A square of a known ratio, on a slope thousands of times higher than the noise."""
    pixels = 30_000 + np.random.default_rng(seed).normal(0, 4, (64, 96))
    pixels[:, 60:] += 500 * np.arange(36)
    pixels[26:38, 26:38] += 4 * ratio
    save(path, pixels.astype(dtype))
    write_labelme(path.with_suffix(".json"), path.name, [shape(points=((26, 26), (38, 38)))])


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_a_faint_defect_in_a_deep_tiff_shows_in_8_bits(tmp_path, dtype):
    with_spot(tmp_path / "in/a.tif", 4, dtype=dtype)
    shutil.copy(tmp_path / "in/a.tif", tmp_path / "in/b.tif")
    page = page_of(tmp_path / "in")
    [crop] = page.pictures["gallery"]
    assert crop.dtype == np.uint8
    assert crop[11:21, 11:21].mean() - crop[:8].mean() > 60
    assert all(np.ptp(thumbnail) > 200 for thumbnail in page.pictures["findings"])
    assert float(re.search(r"CNR (\S+)", page.text["gallery"])[1]) == pytest.approx(4, rel=0.15)


def test_names_are_text_and_the_page_stands_alone(tmp_path):
    labels = ["<script>alert(1)</script>", '" onload="x', "气孔", "items", "{{ 1 }}"]
    name = "a&b'" if sys.platform == "win32" else "<script>\"'"
    labelled(tmp_path / f"in/{name}.tif", shapes=[shape(label) for label in labels])
    page = page_of(tmp_path / "in")
    assert not page.tags["script"]
    assert all(link.startswith(("#", "data:image/jpeg")) for link in page.links)
    for section in ("balance", "contrast", "gallery"):
        assert all(label in page.text[section] for label in labels)
    assert f"{name}.json, shape 1" in page.text["findings"]


def test_every_kind_of_shape_is_measured_and_drawn(tmp_path):
    mask = base64.b64encode(cv2.imencode(".png", np.full((5, 7), 255, np.uint8))[1]).decode()
    shapes = [
        shape("bow tie", "polygon", ((5, 5), (20, 20), (20, 5), (5, 20))),
        shape("circle", "circle", ((94, 30), (88, 30))),
        shape("line", "linestrip", ((30, 10), (50, 12), (60, 20))),
        shape("point", "point", ((20, 45),)),
        shape("mask", "mask", ((50, 45), (56, 49)), mask=mask),
    ]
    labelled(tmp_path / "in/a.tif", shapes=shapes)
    assert len(re.findall(r"CNR \d", page_of(tmp_path / "in").text["gallery"])) == len(shapes)
    assert xrayprep.draw(tmp_path / "in", tmp_path / "drawn").written == 1


def test_a_leak_shows_both_pictures(cli, tmp_path):
    labelled(tmp_path / "in/train/a.tif")
    labelled(tmp_path / "in/val/b.tif")
    outcome = cli("stats", tmp_path / "in", "--html", tmp_path / "page.html", "--json")
    assert (outcome.code, outcome.json["images"]) == (0, 2)
    page = Page(tmp_path / "page.html")
    assert "Validation failed: 1 error" in page.text["head"]
    assert "val/b.tif in val and train/a.tif in train" in page.text["findings"]
    assert len(page.pictures["findings"]) == 2


def test_same_bytes_anywhere_and_at_any_worker_count(tmp_path):
    pages = []
    for workers, folder in ((1, tmp_path / "one"), (3, tmp_path / "two words/数据")):
        parts(folder, 6)
        labelled(folder / "copy.tif")
        write_labelme(folder / "lost.json", tmp_path / "elsewhere/lost.tif", [shape()])
        written = xrayprep.report(folder, folder / "page.html", run=xrayprep.RunOptions(workers))
        pages.append(written.path.read_text("utf-8"))
    assert pages[0] == pages[1]
    assert tmp_path.name not in pages[0]


def test_bad_files_are_on_the_page_and_in_the_exit_status(cli, tmp_path):
    bad = labelled(parts(tmp_path / "in", 2) / "cut.png")
    bad.write_bytes(bad.read_bytes()[:200])
    outcome = cli("stats", tmp_path / "in", "--html", tmp_path / "page.html")
    assert outcome.code == 2
    assert "cut.png" in outcome.err
    assert "cut.png" in Page(tmp_path / "page.html").text["findings"]


def test_a_source_without_defects_or_usable_images_has_a_page(tmp_path):
    save(tmp_path / "bare/a.tif", texture())
    assert "unlabelled" in page_of(tmp_path / "bare").text["findings"]
    (tmp_path / "bare/a.tif").write_bytes(b"no image")
    assert "image-unreadable" in page_of(tmp_path / "bare").text["findings"]


def test_only_our_own_unedited_page_is_replaced(cli, tmp_path, monkeypatch):
    source, page = parts(tmp_path / "in", 2), tmp_path / "page.html"
    assert [cli("stats", source, "--html", page).code for _ in range(2)] == [0, 0]
    page.write_bytes(edited := page.read_bytes() + b"<p>my note")
    (source / "classes.txt").write_text("crack\npore\n")
    with monkeypatch.context() as patch:
        patch.setattr(validating, "validate", lambda *_, **__: pytest.fail("refused too late"))
        assert cli("stats", source, "--html", page).code == 2
        for name in ("part00.tif", "part00.json", "classes.txt"):
            assert (
                "one of the inputs" in cli("stats", source, "--html", source / name, "--force").err
            )
    assert page.read_bytes() == edited
    assert cli("stats", source, "--html", page, "--force").code == 0


def test_size_and_pixel_work_are_bounded(tmp_path, monkeypatch):
    # Noise is the worst case for JPEG, and quotes for escaping.
    noise = np.random.default_rng(0).integers(0, 2, (160, 160), np.uint8) * 255
    decoded = []
    monkeypatch.setattr(sampling, "sample_pixels", lambda s, _: decoded.append(s.path) or noise)
    monkeypatch.setattr(sampling, "contrast_to_noise", lambda *_: 1.0)
    quotes, header = '"' * 300, Header("png", 160, 160, 8)
    classes = tuple(f"{quotes}{number}" for number in range(2000))
    square = [make_shape("rectangle", (30, 30, 130, 130))]
    samples = tuple(
        Sample(
            name=f"{number}.png",
            path=tmp_path / f"{quotes}{number}.png",
            header=header,
            annotations=(annotate(classes[number if number < 2000 else number % 40], square),),
        )
        for number in range(3000)
    )
    dataset = Dataset(samples=samples, classes=classes, format="coco", root=tmp_path)
    findings = [finding(code, s.path, quotes * 3) for code in RULES for s in samples[:100]]
    page = render_page(dataset, count(dataset), findings, Runner(1))
    assert len(page) < 10_000_000
    assert len(set(decoded)) == len(decoded) <= sampling.MAX_IMAGES + 72
    assert b"(seed 0) of 300 of 3,000 defects" in page


def test_prepare_compares_each_defect_with_itself(cli, tmp_path):
    # Pooling renames these, and a derived input's lineage leads to its original instead.
    for seed, (split, ratio) in enumerate({"train": 3, "val": 9, "test": 27}.items()):
        with_spot(tmp_path / f"raw/{split}/a.tif", ratio, seed)
    xrayprep.convert(tmp_path / "raw", tmp_path / "in", to="coco")
    outcome = cli("prepare", tmp_path / "in", "-o", tmp_path / "out", "--no-enhance", "--json")
    assert outcome.json["report"].endswith("report.html")
    page = Page(tmp_path / "out/report.html")
    assert f"Images 3 → {outcome.json['images']}" in page.text["head"]
    before, after = np.array(re.findall(r"CNR (\S+) → (\S+)", page.text["gallery"]), float).T
    assert before == pytest.approx([3, 9, 27], rel=0.15)
    assert (after == before).all()


def test_prepare_writes_the_same_page_again_and_keeps_an_edited_one(tmp_path, monkeypatch):
    source = parts(tmp_path / "in", 4)
    save(source / "unchecked.tif", texture(99))
    runs = [xrayprep.prepare(source, tmp_path / name).report.read_bytes() for name in "aab"]
    assert len(set(runs)) == 1
    assert "In the input unlabelled" in Page(tmp_path / "a/report.html").text["findings"]
    (tmp_path / "a/report.html").write_text("mine")
    monkeypatch.setattr(preparing, "load", lambda *_, **__: pytest.fail("refused too late"))
    with pytest.raises(xrayprep.OutputError):
        xrayprep.prepare(source, tmp_path / "a")


def castings(folder, numbers):
    for number in numbers:
        for view in (1, 2):
            labelled(folder / f"C{number:04}/C{number:04}_{view:04}.tif", 2 * number + view)
    return folder


def listed_parts(page):
    pieces = re.split(r"(train|val|test): ", Page(page).text["parts"])[1:]
    names = (set(re.findall(r"C\d{4}", text)) for text in pieces[1::2])
    return dict(zip(pieces[::2], names, strict=True))


def test_each_splits_parts_are_listed_through_later_batches(tmp_path):
    for name, numbers in {"first": range(8), "second": [8]}.items():
        result = xrayprep.prepare(castings(tmp_path / name, numbers), tmp_path / "out")
        on_disk = {
            split: {path.name for path in (tmp_path / "out/images" / split).iterdir()}
            for split in ("train", "val", "test")
        }
        assert listed_parts(result.report) == on_disk
    page = Page(result.report)
    assert "earlier batches" in page.text["head"] and "→" not in page.text["balance"]
    assert "From every defect: 2 in" in page.text["contrast"]
    assert str(tmp_path) not in result.report.read_text()


def test_the_parts_of_a_source_that_another_tool_divided_are_listed(tmp_path):
    castings(tmp_path / "in/train", [1, 2])
    castings(tmp_path / "in/val", [3])
    page = xrayprep.report(tmp_path / "in", tmp_path / "a.html").path
    assert listed_parts(page) == {"train": {"C0001", "C0002"}, "val": {"C0003"}}


def test_a_prepared_finding_shows_the_users_own_file_and_its_picture(tmp_path):
    source = parts(tmp_path / "in", 6)
    labelled(source / "speck.tif", 50, [shape(points=((10, 10), (10.5, 10.5)))])
    html = xrayprep.prepare(source, tmp_path / "out").report.read_text()
    assert re.search(r'<figure>\s*<svg class="picture"[^§]*?<b>speck\.json, shape 0</b>', html)
