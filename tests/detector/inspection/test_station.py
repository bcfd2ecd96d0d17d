"""A station is given whole parts, as paths or as bytes."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from detector.spots import CRACK, PORE, spot_pixels, spotted, spotter
from xrayprep.images import encode_image
from xrayprep_detector import Limits, detect
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.record import read_parts, read_record
from xrayprep_detector.inspection.station import Upload, open_station


def upload(name, *spots, view=0):
    pixels = spot_pixels(*spots)
    pixels[1, view] = 254
    return Upload(name, encode_image(pixels, ".png"))


def test_bytes_get_the_answer_that_their_file_gets(tmp_path):
    path = spotted(tmp_path / "a.png", PORE, CRACK)
    [listed] = detect(path, spotter(), limits=Limits())
    with open_station(spotter()) as station:
        for given in (path, Upload(str(path), path.read_bytes())):
            answer = station.inspect_part([given]).as_json()
            assert answer["verdict"] == "reject"
            assert answer["images"] == [listed.as_json() | {"part": str(path)}]


@pytest.mark.parametrize(
    ("images", "result", "reason"),
    [
        ([upload("1a"), upload("1b", view=1)], "pass", None),
        ([upload("1a"), upload("1a", view=1)], "pass", None),
        ([upload("1a"), upload("1b", PORE)], "reject", "1b: pore"),
        ([upload("1a"), Upload("1b", b"")], "undecided", "1b: cannot read"),
        ([upload("1a", PORE), Upload("1b", b"")], "reject", "1a: pore"),
        ([upload("1a")], "undecided", "1 of 2"),
        ([], "undecided", "0 of 2"),
        ([upload("1a"), upload("1b")], "undecided", "1 of 2"),
        ([upload("1a", view=n) for n in range(3)], "undecided", "too many"),
        ([upload("1a"), upload("2b", view=1)], "undecided", "different parts"),
        ([upload("1a"), upload("b", view=1)], "undecided", "does not match"),
    ],
)
def test_a_part_has_one_verdict(tmp_path, images, result, reason):
    with open_station(spotter(), tmp_path, parts=Parts(r"\d", 2)) as station:
        answer = station.inspect_part(images)
        [recorded] = read_parts(tmp_path)
    assert (recorded.verdict, recorded.reasons) == (result, answer.verdict.reasons)
    assert answer.verdict.result == result and (not reason or reason in recorded.reasons[0])
    hashes = [hashlib.sha256(each.data).hexdigest() for each in images]
    assert [each.sha256 for each in recorded.images] == hashes


def test_one_part_s_images_pass_no_other_part():
    with open_station(spotter(), parts=Parts(r"\d")) as station:
        assert station.inspect_part([upload("1a")], "1").verdict.result == "pass"
        assert station.inspect_part([upload("a", view=1)], "2").verdict.result == "pass"
        verdict = station.inspect_part([upload("3a", view=2)], "4").verdict
    assert verdict == ("undecided", ("its images are of the part 3",))


@pytest.mark.parametrize("name", ["../../a.png", "C:\\a.png", "..", "", "a\0\n" * 999, "\udcff"])
def test_an_upload_s_name_is_only_text(tmp_path, name):
    with open_station(spotter(), tmp_path / "a/out", to=["pictures", "csv"]) as station:
        [image] = station.inspect_part([upload(name, PORE)]).images
    assert image.picture.parent == tmp_path / "a/out" and image.detections._repr_png_()
    assert next(read_record(tmp_path / "a/out")).path == (name or "image")


def test_many_threads_share_one_record(tmp_path):
    def send(number):
        views = [upload("a", *[PORE] * (number % 2), view=number), upload("b", view=40 + number)]
        return station.inspect_part(views, str(number))

    with open_station(spotter(), tmp_path, to="record") as station, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(send, range(40)))
    assert [each.number for each in read_record(tmp_path)] == list(range(1, 121))
    recorded = {each.number: (each.name, each.verdict) for each in read_parts(tmp_path)}
    expected = [(str(n), "reject" if n % 2 else "pass") for n in range(40)]
    assert [recorded[each.number] for each in answers] == expected
