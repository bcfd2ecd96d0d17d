import hashlib
from pathlib import Path

import pytest

import xrayprep
from helpers import labelled
from xrayprep import Sample, UsageError
from xrayprep.dataset import annotate, make_shape
from xrayprep.images.header import Header
from xrayprep.splitting import find_parts

CLASSES = ("pore", "crack", "rolled-in_scale")
WORDS = ("anna", "bert", "carl", "dora", "emil", "fred")
SIDES = ("top", "side", "front", "left")


def sample(name, label="pore", width=96, group=None):
    defect = annotate(label, [make_shape("rectangle", [1, 1, 5, 5])])
    header = Header("png", width, 64, 8)
    return Sample(name=name, path=Path(name), header=header, annotations=(defect,), group=group)


def named(pattern, parts=6, views=4, first=0):
    """Each part's views in turn. `label` varies within a part, and `own` is the part's."""
    samples = []
    for p in range(first, first + parts):
        for v in range(views):
            fields = {"p": p, "v": v, "n": p * views + v, "word": WORDS[p % 6], "side": SIDES[v]}
            fields |= {"label": CLASSES[v % 3], "own": CLASSES[p % 3], "letter": "abcd"[v]}
            fields |= {"P": "ABCDEFG"[p], "hash": hashlib.md5(bytes([p, v])).hexdigest()}
            label = fields["own" if "{own}" in pattern else "label"]
            samples.append(sample(pattern.format(**fields), label))
    return samples


VIEWS_OF_PARTS = [
    "C00{p}/C00{p}_000{v}.png",
    "C00{p}_000{v}.png",
    "SN{p}/view{v}.tif",
    "SN{p}/{n}.tif",
    "SN{p}/{letter}/0.tif",
    "SN{p}/{side}/{n}.tif",
    "SN{p}/cam1_00{v}.tif",
    "SN{p}/{v}_1.tif",
    "{word}/{v}.tif",
    "{word}/img_{n}.tif",
    "{word}_{v}.tif",
    "{word}_view{v}.tif",
    "{side}/SN{p}.tif",
    "{side}_00{p}.tif",
    "wheel_000{p}_{side}.tif",
    "w{p}_view{v}.tif",
    "w1{p}{letter}.tif",
    "part{P}_{v}.tif",
    "SN{p}-{v}-hub.tif",
    "L1_SN{p}_{v}.tif",
    "film{p}_{v}_256.tif",
    "2024010{v}_SN{p}_1.tif",
    "2024-01-05_12{p}000/view{v}.tif",
    "{label}/SN{p}_{v}.tif",
    "{label}_SN{p}_{v}.tif",
    "{own}/SN{p}/{v}.tif",
    "batch{v}/SN{p}_{v}.tif",
    "images/{word}_jpg.rf.{hash}.jpg",
    "C00{p}_000{v}_png.rf.{hash}.jpg",
    "C{p}v{v}.tif",
    "C{p}({v}).tif",
    "C{p}#{v}.tif",
    "{word}-{letter}.tif",
    "{word}{v}.tif",
    "SN{p}/kv12{v}_1.tif",
    "{v}_SN{p}.tif",
    "img{n}_part{p}.tif",
    "20240105_12{n:02}00_SN{p}.tif",
    "SN{p}_2024010{v}.tif",
    "batch{v}/SN{p}.tif",
    "machine{v}/SN{p}/0.tif",
    "station{v}/C{p}.tif",
    "line{v}/C{p}/0.tif",
    "2024/0{v}/C{p}/0.tif",
    "2024031{p}_{v}.tif",
    "2024031{p}{letter}.tif",
    "2024031{p}/{v}.tif",
    "2024-031{p}_{v}.tif",
    "hub_2024031{p}_{letter}.tif",
    "{label}/2024031{p}_{v}.tif",
    "202403{p}1_{n}.tif",
    "2024000{p}_{n}.tif",
]


@pytest.mark.parametrize("pattern", VIEWS_OF_PARTS)
def test_parts_are_told_from_folders_and_names(pattern):
    parts = find_parts(named(pattern))
    assert [len(set(parts[at : at + 4])) for at in range(0, 24, 4)] == [1] * 6
    assert len(set(parts) - {None}) == 6


@pytest.mark.parametrize("pattern", VIEWS_OF_PARTS)
def test_a_batch_of_one_part_is_read_like_the_earlier_ones(pattern):
    samples = named(pattern)
    parts = find_parts(samples)
    earlier = [
        sample(s.name, s.defects[0].label, group=p) for s, p in zip(samples, parts, strict=True)
    ]
    assert find_parts(samples[:4], earlier=earlier[4:])[:4] == parts[:4]


@pytest.mark.parametrize(
    "pattern",
    [
        "wheel_{n:04}.tif",
        "Image{n}.jpg",
        "{n}.tif",
        "{hash}.tif",
        "{hash:.8}.tif",
        "frame_{n:06}.png",
        "{own}_{n}.jpg",
        "{own}/{n}.tif",
        "{own}s/{own}_{n}.tif",
        "batch{p}/wheel_{n}.tif",
        "IMG_2024010{p}_{n}.tif",
        "Defects/Image{n}.jpg",
        "wheel_{p}_aug{v}.tif",
        "SN{n}.tif",
        "batch_{P}/{n}.tif",
        "line{p}/{n}.tif",
        "2024/0{p}/img_{n}.tif",
        "2024-0{p}/img_{n}.tif",
        "0{p}.01.2024/img_{n}.tif",
        "january/{n}.tif",
    ],
)
def test_running_numbers_classes_dates_and_batches_are_no_parts(pattern):
    assert not any(find_parts(named(pattern)))


def test_a_view_joins_the_image_that_it_is_named_after():
    names = ["wheel_1.tif", "wheel_1_view2.tif", "wheel_2.tif", "wheel_3.tif"]
    assert find_parts(list(map(sample, names))) == ["wheel_1", "wheel_1", None, None]
    earlier = [sample("wheel_2.tif", group="wheel_2.tif@0123abcd")]
    assert find_parts([sample("wheel_2_b.tif")], earlier=earlier) == ["wheel_2", "wheel_2"]


@pytest.mark.parametrize("name", ["C3_v7.tif", "2025/c003/7.tif", "C_3.tif", "x/C3-7.tif"])
def test_a_later_view_joins_its_part_however_it_is_filed(name):
    earlier = [sample(f"C{p}/view0.tif", group=f"C{p}") for p in range(6)]
    assert find_parts([sample(name)], earlier=earlier, home="inbox")[0] == "C3"


def test_a_serial_number_ties_a_view_to_an_image_that_stood_alone():
    earlier = [sample(f"SN{p}.tif", group=f"SN{p}.tif@0123abcd") for p in range(3)]
    assert find_parts([sample("7_sn1.tif")], earlier=earlier) == ["sn1", None, "sn1", None]


def test_a_batchs_own_folder_is_a_part_only_if_it_is_named_like_one():
    earlier = [sample(f"C{p}/{p}.tif", group=f"C{p}") for p in range(6)]
    new = [sample(f"{n}.tif") for n in range(4)]
    assert find_parts(new, earlier=earlier, home="C9")[:4] == ["C9"] * 4
    assert not any(find_parts(new, earlier=earlier, home="inbox")[:4])


def test_spellings_of_one_name_are_one_part():
    names = [f"{c}{p:0{n}}_{n}.tif" for p in range(3) for c, n in (("C", 1), ("c", 3))]
    assert find_parts(list(map(sample, names))) == ["C0", "C0", "C1", "C1", "C2", "C2"]


def test_films_of_one_series_differ_in_size_and_stand_alone():
    assert not any(find_parts([sample(f"W1/W1_{n}.png", width=900 + n) for n in range(7)]))


@pytest.mark.parametrize(
    "samples",
    [
        named("C1/C1_{n}.png"),
        named("C{p}/kv12{v}_1.tif"),
        [sample(f"{'xyz'[n % 3] * 2}/{n}.tif", CLASSES[n % 3]) for n in range(12)],
    ],
)
def test_names_that_can_be_read_in_two_ways_ask_for_group_by(samples):
    with pytest.raises(UsageError, match="--group-by"):
        find_parts(samples)
    assert not any(find_parts(samples, "none"))


def test_validate_fails_on_a_part_in_two_splits_unless_told_otherwise(tmp_path, cli):
    for n in range(12):
        labelled(tmp_path / f"in/{('train', 'val')[n > 5]}/C{n // 4}_{n % 4}.tif", n)
    outcome = cli("validate", tmp_path / "in", "--json")
    [leak] = outcome.json["findings"]
    assert (outcome.code, leak["code"]) == (1, "leak")
    assert "the part 'C1'" in leak["message"]
    assert cli("validate", tmp_path / "in", "--group-by", "none").code == 0


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "labelme"])
def test_group_by_none_holds_for_whatever_is_made_of_the_dataset(tmp_path, to):
    for n in range(10):
        labelled(tmp_path / f"in/C{n % 2}_{n}.tif", n)
    xrayprep.split(tmp_path / "in", tmp_path / "out", group_by="none")
    xrayprep.convert(tmp_path / "out", tmp_path / "other", to=to)
    (tmp_path / "other/xrayprep-manifest.jsonl").unlink()
    assert xrayprep.validate(tmp_path / "other").passed
