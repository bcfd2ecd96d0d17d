"""The record has every answer before it is given, and nothing in it is ever rewritten."""

import csv
import gc
import hashlib
import json
import os
import sys
import tracemalloc
from datetime import UTC, datetime

import pytest

import xrayprep
from detector.spots import CRACK, PORE, spotted, spotter
from helpers import contents
from xrayprep.errors import InputError, OutputError
from xrayprep_detector import Detector, Limits, detect
from xrayprep_detector.inspection.record import RECORD_NAME, read_record
from xrayprep_detector.inspection.station import Upload, open_station


def rows(out):
    with open(out / "detections.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def shift(tmp_path, *names):
    paths = [spotted(tmp_path / "in" / name, PORE, CRACK) for name in names]
    return list(detect(iter(paths), spotter(), tmp_path / "out", to="csv", limits=Limits()))


def test_a_camera_may_reuse_one_name(tmp_path):
    out, plain, kept = tmp_path / "out", spotter(), {}
    model, limits = Detector(plain.card, plain.engine, sha256="ab12"), Limits(max_count=1)
    for number, found in enumerate([[PORE], [], [PORE, CRACK]], 1):
        path, start = spotted(tmp_path / "in/frame.png", *found), datetime.now(UTC)
        answers = detect(path.parent, model, out, to=["pictures", "csv"], limits=limits)
        answer = next(answers)
        *_, line = map(json.loads, (out / RECORD_NAME).read_text().splitlines())
        assert line["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert (line["number"], line["verdict"]) == (number, answer.verdict.result)
        assert (line["model"], line["threshold"], line["part"]) == ("ab12", 0.5, "frame.png")
        assert (line["xrayprep"], line["limits"]) == (xrayprep.__version__, limits.as_json())
        assert start <= datetime.fromisoformat(line["time"]) <= datetime.now(UTC)
        assert list(read_record(out))[-1].detections == tuple(answer.detections)
        kept |= {name: (out / name).read_bytes() for name in (line["picture"], line["frame"])}
        assert not list(answers)
    # Without limits, too, a folder that has a record goes on with it.
    list(detect(spotted(path, CRACK), model, out, to=["pictures", "csv"]))
    assert len(kept) == 6 and kept.items() <= contents(out).items()
    assert [row["label"] for row in rows(out)] == ["pore", "", "pore", "crack", "crack"]


def test_a_kill_at_any_byte_loses_no_answer_and_no_row(tmp_path):
    shift(tmp_path, "a.png", "b.png")
    record, table = tmp_path / "out" / RECORD_NAME, tmp_path / "out/detections.csv"
    whole, sheet = record.read_bytes(), table.read_bytes()
    first, rows_of_a = whole.index(b"\n") + 1, b"".join(sheet.splitlines(True)[:3])
    torn = [(whole[:at], rows_of_a, 1) for at in (first + 1, first + 40, len(whole) - 2)]
    torn += [(whole[:first] + bytes(50), rows_of_a, 1), (whole[:-1], rows_of_a, 2)]
    torn += [(whole, sheet[:at], 2) for at in range(0, len(sheet), 61)]
    for lines, cells, count in torn:
        record.write_bytes(lines)
        table.write_bytes(cells)
        assert len(list(read_record(record))) == count
        shift(tmp_path, "c.png")
        after = record.read_bytes()
        assert after.startswith(whole[: first if count == 1 else None])
        numbers = [json.loads(line)["number"] for line in after.splitlines()]
        assert numbers == list(range(1, count + 2))
        assert [int(row["number"]) for row in rows(table.parent)] == sorted(numbers * 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("notes", "damaged"),
        ('{"kind": "image"}\r{"kind": "pa', "damaged"),
        ('{"kind": "image"}\n', "damaged"),
        ('{"version": 2}\n', "newer"),
    ],
)
def test_a_file_that_is_no_record_of_ours_is_left_alone(tmp_path, text, cause):
    (tmp_path / "out").mkdir()
    (record := tmp_path / "out" / RECORD_NAME).write_bytes(text.encode())
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        shift(tmp_path, "a.png")
    assert record.read_bytes() == text.encode()


def test_no_answer_is_given_that_the_disk_did_not_take(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    image = [spotted(tmp_path / "a.png")]
    with open_station(spotter(), tmp_path / "out", to="csv") as station:
        station.inspect_part(image)
        with monkeypatch.context() as patch, pytest.raises(OutputError, match="No space"):
            patch.setattr(os, "fsync", full)
            station.inspect_part(image)
        assert station.inspect_part(image).number == 4
        assert [row["number"] for row in rows(tmp_path / "out")] == list("1234")
        if os.name != "nt":  # There, an open file cannot be moved.
            (tmp_path / "out" / RECORD_NAME).rename(tmp_path / "moved")
            with pytest.raises(OutputError):
                station.inspect_part(image)
            (tmp_path / "moved").rename(tmp_path / "out" / RECORD_NAME)


def test_the_table_keeps_rows_from_before_the_record_and_gets_its_mark_when_needed(tmp_path):
    list(detect(spotted(tmp_path / "in/old.png"), spotter(), tmp_path / "out", to="csv"))
    assert not (tmp_path / "out" / RECORD_NAME).exists()
    for name, start in (("a.png", b"pat"), ("气.png", b"\xef\xbb\xbf"), ("b.png", b"\xef\xbb\xbf")):
        shift(tmp_path, name)
        assert (tmp_path / "out/detections.csv").read_bytes().startswith(start)
    names = [os.path.basename(row["path"]) for row in rows(tmp_path / "out")]
    assert names == ["old.png", "a.png", "a.png", "气.png", "气.png", "b.png", "b.png"]


def test_memory_does_not_grow_over_a_shift(tmp_path):
    def send(numbers):
        for number in numbers:
            station.inspect_part([Upload(f"{number}.png", data)])
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names of attributes.
        ours = tracemalloc.Filter(True, "*xrayprep*")
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    data = spotted(tmp_path / "a.png", PORE).read_bytes()
    with open_station(spotter(), tmp_path / "out", to=["pictures", "csv"]) as station:
        tracemalloc.start()
        try:
            before, after = send(range(20)), send(range(20, 80))
        finally:
            tracemalloc.stop()
    assert after - before < 60 * 50
