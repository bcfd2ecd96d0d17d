import os
import re
import time
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from detector import spots
from detector.spots import CRACK, PORE, spot_pixels, spotted
from helpers import save
from xrayprep.dataset import BoxXYWH
from xrayprep.errors import UsageError
from xrayprep_detector import Detection, report
from xrayprep_detector.inspection.breaches import Breach
from xrayprep_detector.inspection.record import ImageEntry, Recorder, read_parts
from xrayprep_detector.inspection.zones import PlacedZone
from xrayprep_detector.pages.report import summarise
from xrayprep_detector.pages.shifts import parse_shift
from xrayprep_detector.pages.summary import MAX_LISTED

spot = spots.spot

START = datetime(2026, 3, 1, 6, tzinfo=UTC)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag != "style":
            self._texts.append(text)

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def entry(number, minutes=0, verdict="pass", **keys):
    settings = {"xrayprep": "1", "model": "ab" * 32, "threshold": 0.5, "limits": {}, "version": 1}
    own = {"part": f"W-{number}", "path": "a.tif", "sha256": None, "width": 640, "height": 320}
    when = START + timedelta(minutes=minutes)
    return ImageEntry(number=number, time=when, verdict=verdict, **settings | own | keys)


def recorded(folder, entries):
    recorder = Recorder(folder)
    recorder.append(entries)
    recorder.close()
    return folder


def pore(x, y, label="pore"):
    return Detection(label, 0.9, BoxXYWH((x - 2, y - 2, 4, 4)))


@pytest.fixture
def line(spot):
    """The folder of a `detect` run over three parts of two views; the last lacks one."""
    for name, found in {
        "A/1": [],
        "A/2": [PORE],
        "B/1": [PORE, CRACK],
        "B/2": [],
        "C/1": [],
    }.items():
        spotted(Path(f"in/{name}.tif"), *found)
    flags = "--group-by folder --views 2 --max-size 2mm --pixel-size 0.1 -o out"
    assert spot("detect", "in", *flags.split()).code == 2
    return Path("out")


def test_a_part_has_its_views_measures_reasons_hashes_and_limits(line, cli):
    save("in/B/1.tif", spot_pixels())  # The camera has moved on.
    assert cli("report", line, "--part", "B", "-o", "b.html").code == 0
    page, [part] = Page("b.html"), [each for each in read_parts(line) if each.name == "B"]
    assert part.reasons and all(each in page.text for each in part.reasons)
    assert all(each.sha256 in page.text for each in part.images)
    assert [each["width"] for each in page.all("image")].count("96") == 2 < len(page.all("image"))
    assert "Part B" in page.text and "max-size = 2mm" in page.text
    # A box of 0.6 by 3 mm: its area, its diagonal, and the circle of that area.
    assert "2 crack breaks a limit 0.80 1.51 3.06 1.8" in page.text and "1 pore" in page.text
    outlines = {each["d"] for each in page.all("path")}
    assert "M40.0,10.0 46.0,10.0 46.0,40.0 40.0,40.0Z" in outlines


def test_a_summary_counts_parts_and_not_views(line, cli):
    assert "3 parts, 1 passed, 1 rejected" in cli("report", line, "-o", "shift.html").err
    text = Page("shift.html").text
    assert "Parts 3 Passed 1 Rejected 1 Undecided 1 Reject rate 50.00% of 2 decided" in text
    assert "a view is missing" in text and "View 1 2 defects in 2 images" in text


def test_a_picture_that_was_changed_is_not_shown(line):
    [first, *_] = (each for each in read_parts(line) if each.name == "B")
    one, other = (line / each.frame for each in first.images)
    one.write_bytes(other.read_bytes())
    report(line, "b.html", part="B")
    page = Page("b.html")
    assert len(page.all("image")) == 1 and "missing or was changed" in page.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("out -o x.html --part D", "no part named 'D'"),
        ("out -o x.html --until 2001-01-01", "until 2001-01-01 00:00"),
        ("out -o x.html --since 01/02/2026", "--since takes"),
        ("out -o x.html --since 2026-01-02 --until 2026-01-01", "is not after"),
        ("in -o x.html", "record.jsonl"),
        ("out -o out/record.jsonl --force", "one of the inputs"),
        ("out -o in/A/1.tif", "did not write it"),
    ],
)
def test_refusals(line, cli, arguments, words):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = cli("report", *arguments.split())
    assert result.code == 2 and words in result.err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_users_text_stays_text(tmp_path):
    text = '"></svg><script>[x]</script>\udcff'
    ring = ((0, 0), (9, 0), (9, 9))
    keys = {
        "part": text,
        "path": text,
        "reasons": (text,),
        "drift": (text,),
        "view": text,
        "detections": (pore(5, 5, text),),
        "zones": (PlacedZone(text, (ring,), (0,)),),
        "breaches": (Breach(text, text, "count", text, text, (0,), (ring,)),),
        "limits": {"zones": {text: {"max-size": text}}},
        "frame": "../../secret.jpg",
    }
    recorded(tmp_path, [entry(1, 0, "reject", **keys), entry(2, 1, "undecided", **keys)])
    for part in (None, text):
        assert report(tmp_path, tmp_path / "page.html", part=part).total() == 2
        page = Page(tmp_path / "page.html")
        assert not page.all("script") and page.text.count("<script>[x]</script>") > 6


@pytest.mark.parametrize("minutes", [0.5, 47, 480, 3000, 200_000])
def test_a_random_shift_adds_up(tmp_path, minutes):
    rng, count = np.random.default_rng(0), 500
    times = np.sort(rng.uniform(0, minutes, count))
    verdicts = rng.choice(["pass", "reject", "undecided"], count)
    places = rng.integers((2, 2), (638, 318), (count, 2))
    entries = [
        entry(n + 1, times[n], str(verdicts[n]), detections=(pore(*places[n].tolist()),))
        for n in range(count)
    ]
    summary = summarise(read_parts(recorded(tmp_path, entries)))
    judged = verdicts != "undecided"
    assert summary.reject_rate == pytest.approx((verdicts[judged] == "reject").mean())
    assert len(summary.held) == MAX_LISTED and summary.held[-1].number > count - 9

    expected, *_ = np.histogram2d(*places[judged].T, (40, 20), ((0, 640), (0, 320)))
    [chart] = summary.maps()
    assert chart.cells == {(x, y): expected[x, y] for x, y in np.argwhere(expected).tolist()}
    step, bars = summary.bars()
    edges = (bars[0].start - START) / timedelta(minutes=1) + step * np.arange(len(bars) + 1)
    assert len(bars) < 50 and sum(each.total for each in bars) == count
    rejects, _ = np.histogram(times[verdicts == "reject"], edges)
    assert [each.counts["reject"] for each in bars] == rejects.tolist()


def test_one_shift_ends_where_the_next_begins_and_drift_is_dated(tmp_path):
    drift = {n: (f"the frames are {n}% darker",) for n in (8, 9, 10)}
    recorded(tmp_path, [entry(n + 1, 60 * n, drift=drift.get(n, ())) for n in range(12)])
    page, change = tmp_path / "shift.html", "2026-03-01T15:00+01:00"
    assert (
        report(tmp_path, page, until=change) == {"pass": 8}
        and "None was reported" in Page(page).text
    )
    assert report(tmp_path, page, since=change) == {"pass": 4}
    assert re.search(r"10% darker 3 \S+ 14:00:00 \S+ 16:00:00", Page(page).text)


@pytest.mark.parametrize(
    ("since", "until", "start", "end"),
    [
        ("06:00", None, "03-10T06:00", None),
        ("6:00", "14:00", "03-10T06:00", "03-10T14:00"),
        ("22:00", "06:00", "03-09T22:00", "03-10T06:00"),
        ("14:00", "14:00", "03-09T14:00", "03-10T14:00"),
        (None, "14:00", None, "03-09T14:00"),
        ("2026-03-01 22:00", "06:00", "03-01T22:00", "03-02T06:00"),
        ("22:00", "2026-03-02T06:00", "03-01T22:00", "03-02T06:00"),
        ("2026-03-01", "2026-03-02", "03-01T00:00", "03-02T00:00"),
    ],
)
def test_times_as_people_write_them(since, until, start, end):
    expected = [at and datetime.fromisoformat(f"2026-{at}").astimezone() for at in (start, end)]
    assert list(parse_shift(since, until, now=datetime(2026, 3, 10, 9))) == expected


@pytest.mark.parametrize("text", ["24:00", "6", "1.3.2026", "today", "0001-01-01"])
def test_a_time_is_not_guessed(text):
    with pytest.raises(UsageError, match="--since"):
        parse_shift(text, None)


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="Windows cannot change a process's zone")
def test_the_night_on_which_the_clocks_go_forward_is_shorter(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        shift = parse_shift("2026-03-28T22:00", "06:00")
    time.tzset()
    assert shift.until - shift.since == timedelta(hours=7)


@pytest.mark.parametrize("name", ["record.jsonl", "xrayprep-manifest.jsonl", "frames/*/*.jpg"])
def test_no_file_of_the_record_is_replaced_even_by_force(line, name):
    path = next(Path(line).glob(name))
    before = path.read_bytes()
    with pytest.raises(UsageError, match="one of the inputs"):
        report(line, path, force=True)
    assert path.read_bytes() == before
