import random
from collections import Counter

import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape
from xrayprep import RunOptions, UsageError
from xrayprep.splitting.assigning import assign, parse_ratios

SHARES = (0.7, 0.2, 0.1)


def splits_by(folder, key):
    found = {}
    for sample in xrayprep.load(folder).samples:
        found.setdefault(key(sample), set()).add(sample.split)
    return found


def test_every_stratum_gets_seven_two_one(tmp_path, cli):
    for number in range(60):
        shapes = [[], [shape("pore")], [shape("crack")]][number % 3]
        labelled(tmp_path / f"in/{number}.tif", number, shapes)
    outcome = cli("split", tmp_path / "in", "-o", tmp_path / "out", "--json")
    for split, each in (("train", 14), ("val", 4), ("test", 2)):
        counts = outcome.json["splits"][split]
        assert (counts["sound"], counts["classes"]) == (each, {"crack": each, "pore": each})
        assert len(list((tmp_path / "out" / split).glob("*.tif"))) == 3 * each


@pytest.mark.parametrize("seed", range(3))
def test_a_class_in_ten_of_5000_images_reaches_every_split(seed):
    groups = {str(n): (1, {"rare": 1, "pore": 1} if n < 10 else {"pore": 1}) for n in range(5000)}
    chosen = assign(groups, SHARES, seed)
    assert Counter(chosen[str(n)] for n in range(10)) == {0: 7, 1: 2, 2: 1}
    assert Counter(chosen.values()) == {0: 3500, 1: 1000, 2: 500}


@pytest.mark.parametrize("seed", range(20))
def test_uneven_groups_come_close_to_the_ratios_in_any_order(seed):
    rng = random.Random(seed)
    groups = {}
    for number in range(40):
        size = rng.randint(1, 12)
        groups[f"g{number}"] = (
            size,
            {name: rng.randint(1, size) for name in rng.sample("abcde", 2)},
        )
    chosen = assign(groups, SHARES, seed)
    assert chosen == assign(dict(reversed(groups.items())), SHARES, seed)
    total = sum(size for size, _ in groups.values())
    for split, share in enumerate(SHARES):
        held = [groups[name] for name in groups if chosen[name] == split]
        assert sum(size for size, _ in held) / total == pytest.approx(share, abs=0.03)
        assert {name for _, strata in held for name in strata} == set("abcde")


@pytest.mark.parametrize("count", range(3, 40))
def test_single_images_are_within_one_of_their_share(count):
    sizes = Counter(assign({str(n): (1, {"pore": 1}) for n in range(count)}, SHARES, 0).values())
    assert all(
        sizes[split] and abs(sizes[split] - share * count) < 1.2
        for split, share in enumerate(SHARES)
    )


@pytest.mark.parametrize("group_by", ["folder", r"wheel(\d+)", r"^(wheel\d+)_"])
def test_group_by_never_parts_a_part_and_is_remembered(tmp_path, group_by):
    for number in range(30):
        labelled(tmp_path / f"in/p{number % 10}/wheel{number % 10}_{number}.tif", number)
    xrayprep.split(tmp_path / "in", tmp_path / "out", group_by=group_by)
    xrayprep.split(tmp_path / "out", tmp_path / "again", seed=5)
    for folder in ("out", "again"):
        found = splits_by(tmp_path / folder, lambda sample: sample.name.split("/")[0])
        assert Counter(tuple(each) for each in found.values()) == {
            ("train",): 7,
            ("val",): 2,
            ("test",): 1,
        }


@pytest.mark.parametrize("manifest", [True, False])
def test_copies_stay_with_their_source_with_or_without_a_manifest(tmp_path, manifest):
    for number in range(10):
        labelled(tmp_path / f"in/part{number:02}.tif", number, size=(160, 128))
    xrayprep.augment(tmp_path / "in", tmp_path / "more")
    xrayprep.enhance(tmp_path / "more", tmp_path / "enhanced")
    if not manifest:
        (tmp_path / "enhanced/xrayprep-manifest.jsonl").unlink()
    assert xrayprep.split(tmp_path / "enhanced", tmp_path / "out").split.groups == 10
    assert all(
        len(each) == 1
        for each in splits_by(tmp_path / "out", lambda sample: sample.name[:6]).values()
    )


def test_one_picture_in_two_encodings_is_one_group(tmp_path):
    source = parts(tmp_path / "in")
    twin = labelled(source / "twin.png")
    save(twin, opened(source / "part03.tif"))
    report = xrayprep.split(source, tmp_path / "out").split
    assert (report.groups, report.joined) == (10, {"picture": 1})


@pytest.mark.parametrize(
    "name",
    [
        "w{part}_view{view}.tif",
        "C00{part}_000{view}.tif",
        "part{part}/{view}.tif",
        "SN{part}-{view}-hub.tif",
    ],
)
def test_names_that_look_like_views_get_a_group_by_that_works(tmp_path, cli, name):
    for number in range(18):
        labelled(tmp_path / "in" / name.format(part=number // 3, view=number % 3), number)
    outcome = cli("split", tmp_path / "in", "-o", tmp_path / "out", "--json")
    assert "--group-by" in outcome.err
    pattern = outcome.json["grouping"]["suggested_group_by"]
    assert xrayprep.split(tmp_path / "in", tmp_path / "out", group_by=pattern).split.groups == 6


@pytest.mark.parametrize("name", ["wheel_{n:04}.tif", "{label}_{n}.tif", "{label}/{n}.tif"])
def test_plain_numbering_and_class_names_suggest_nothing(tmp_path, name):
    for n in range(12):
        label = ("pore", "crack", "slag")[n % 3]
        labelled(tmp_path / "in" / name.format(n=n, label=label), n, [shape(label)])
    assert xrayprep.split(tmp_path / "in", tmp_path / "out").split.suggested_group_by is None


def test_a_request_that_cannot_be_met_is_said(tmp_path, cli):
    for number in range(8):
        labelled(
            tmp_path / f"in/{'ab'[number > 5]}/{number}.tif",
            number,
            [shape("pore" if number else "rare")],
        )
    outcome = cli("split", tmp_path / "in", "-o", tmp_path / "out", "--group-by", "folder")
    assert outcome.code == 0
    assert "cannot be met: test has 0 of 8" in outcome.err
    assert "class 'rare' is in only 1 group" in outcome.err


def test_a_new_split_leaves_no_image_in_its_old_one(tmp_path):
    source = parts(tmp_path / "in", 20)
    xrayprep.split(source, tmp_path / "out", seed=1)
    first = contents(tmp_path / "out")
    (source / "part00.tif").unlink()
    (source / "part00.json").unlink()
    xrayprep.split(source, tmp_path / "out", seed=2, ratios="1:1", run=RunOptions(workers=5))
    xrayprep.split(source, tmp_path / "new", seed=2, ratios="1:1", run=RunOptions(workers=1))
    assert contents(tmp_path / "out") == contents(tmp_path / "new") != first
    assert not (tmp_path / "out/test").exists()


def test_equal_names_from_two_old_splits_both_survive(tmp_path):
    labelled(tmp_path / "in/train/0.tif", 1)
    labelled(tmp_path / "in/val/0.tif", 2)
    result = xrayprep.split(tmp_path / "in", tmp_path / "out", ratios="1:0")
    assert [each.name for each in result.dataset.samples] == ["0_train.tif", "0_val.tif"]


@pytest.mark.parametrize("ratios", ["7", "a:b", "0:0:0", "-1:2", "1:2:3:4", "nan:1", "inf:1"])
def test_bad_ratios_are_refused(ratios):
    with pytest.raises(UsageError, match="--ratios"):
        parse_ratios(ratios)
