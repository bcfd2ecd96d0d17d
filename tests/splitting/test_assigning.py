import random
from collections import Counter

import pytest

from xrayprep import UsageError
from xrayprep.splitting.assigning import assign, parse_ratios

SHARES = (0.7, 0.2, 0.1)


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


def test_new_groups_fill_what_the_splits_lack():
    groups = {str(n): (1, {"pore": 1}) for n in range(30)}
    held = [(70, {"pore": 70}), (0, {}), (0, {})]
    assert Counter(assign(groups, SHARES, 0, held).values()) == {1: 20, 2: 10}


def test_a_split_without_a_share_gets_nothing_and_does_not_count():
    groups = {str(n): (1, {"pore": 1}) for n in range(10)}
    held = [(8, {"pore": 8}), (2, {"pore": 2}), (50, {"pore": 50})]
    assert Counter(assign(groups, (0.8, 0.2, 0), 0, held).values()) == {0: 8, 1: 2}


@pytest.mark.parametrize("ratios", ["7", "a:b", "0:0:0", "-1:2", "1:2:3:4", "nan:1", "inf:1"])
def test_bad_ratios_are_refused(ratios):
    with pytest.raises(UsageError, match="--ratios"):
        parse_ratios(ratios)
