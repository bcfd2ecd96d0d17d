import hashlib
import itertools
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from detector import spots
from detector.spots import CRACK, PORE, lines, spotter
from detector.stations import post, serving, tiff
from xrayprep.errors import UsageError
from xrayprep_detector import Limits, Scale, ServeOptions, serve
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.record import read_parts
from xrayprep_detector.serving import uploads

spot = spots.spot

FLAT = cv2.imencode(".png", np.zeros((500, 500), np.uint16))[1].tobytes()
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def form(*images, end=b"--cut--\r\n"):
    head = b'--cut\r\nContent-Disposition: form-data; name="images"; filename="a.tif"\r\n\r\n'
    return b"".join(head + each + b"\r\n" for each in images) + end


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def queued(client):
    return client.get("/health").json()["queued"]


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    folder = tmp_path_factory.mktemp("station")
    with serving(folder, options={"max_request": 1}) as client:
        assert post(client, tiff()).json()["verdict"] == "pass"
        yield client, folder / "record.jsonl"


@pytest.fixture
def refusing(station):
    """A client all of whose requests must leave the record and the queue as they were."""
    client, record = station
    before = record.read_bytes()
    yield client
    assert record.read_bytes() == before and queued(client) == 0


def test_the_answers_are_those_of_detect(spot, tmp_path):
    files = {"a.tif": tiff(), "b.tif": tiff(PORE), "c.tif": tiff(PORE, CRACK), "d.tif": b"II*\0"}
    for name, data in files.items():
        Path(name).write_bytes(data)
    expected = lines(spot("detect", ".", "--max-size", "2mm", "--pixel-size", "0.1"))
    assert [each["verdict"] for each in expected] == ["pass", "pass", "reject", "undecided"]
    with serving(tmp_path / "out", limits=Limits(max_size="2mm"), scale=Scale(0.1)) as client:
        for line, file in zip(expected, files.items(), strict=True):
            answer = post(client, file).json()
            [image] = answer["images"]
            assert {key: image[key] for key in image.keys() - {"part", "number"}} == line
            assert answer["verdict"] == line["verdict"]


def test_a_part_gets_one_verdict_which_is_on_disk_when_it_is_given(tmp_path):
    small = ("pore", (5, 5, 3, 3), 0.9)
    cases = {
        "whole": ([tiff(), tiff(small)], "pass"),
        "cracked": ([tiff(), tiff(CRACK)], "reject"),
        "short": ([tiff()], "undecided"),
        "twice": ([tiff(), tiff()], "undecided"),
        "torn": ([tiff(), tiff(small)[:900]], "undecided"),
    }
    with serving(tmp_path, limits=Limits(max_size="5px"), parts=Parts(views=2)) as client:
        for name, (views, verdict) in cases.items():
            answer = post(client, *views, part=name).json()
            *_, last = read_parts(tmp_path)
            assert (answer["part"], answer["verdict"]) == (name, verdict)
            assert (last.name, last.verdict, last.number) == (name, verdict, answer["number"])
            assert [i.sha256 for i in last.images] == [hashlib.sha256(v).hexdigest() for v in views]
    assert not list(tmp_path.glob("*.png"))


def test_a_form_is_read_alike_however_it_is_cut_into_chunks():
    rng = np.random.default_rng(0)
    files = [b"", b"\r\n--cu", b"\r\n--cutx\r\n" * 9, rng.bytes(999) + b"\r\n"]
    for _ in range(50):
        read, body = uploads.Form(), form(*files)
        parser, cuts = read.parser(b"cut"), [0, *np.sort(rng.integers(len(body), size=99)), None]
        for start, end in itertools.pairwise(cuts):
            parser.write(body[start:end])
        assert read.whole and read.images == [("a.tif", each) for each in files]


def test_names_are_kept_as_they_were_sent(station):
    answer = post(station[0], ("轮毂; 1.tif", tiff()), part=" Rad-Ü7\r\n").json()
    assert (answer["part"], answer["views"]) == ("Rad-Ü7", ["轮毂; 1.tif"])


def test_a_name_is_never_a_path(tmp_path):
    secret = tmp_path / "sound.tif"
    secret.write_bytes(tiff())
    with serving(tmp_path / "out", to=["pictures", "labelme", "csv"]) as client:
        assert post(client, (str(secret), b"")).json()["verdict"] == "undecided"
        assert client.post("/inspect", files={"images": (None, str(secret))}).status_code == 400
        for name in (str(secret), "../sound.tif", "..\\up.tif", "..", "NUL", "轮毂 1.tif"):
            assert post(client, (name, tiff(PORE)), part="../part").json()["verdict"] == "reject"
        assert client.get("/record.jsonl").status_code == 404
    assert sorted(os.listdir(tmp_path)) == ["out", "sound.tif"] and secret.read_bytes() == tiff()


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"json": {"images": ["a.tif"]}}, 415, "multipart/form-data"),
        ({"files": {"part": (None, "W-1")}}, 400, "no image"),
        ({"files": [("images", ("a", tiff())), ("image", ("b", tiff(PORE)))]}, 400, "'image'"),
        ({"files": [("images", ("a", b"1"))] * 65}, 400, "64"),
        ({"files": {"images": ("a" * 256, tiff())}}, 400, "255"),
        ({"content": form(tiff(), tiff(PORE), end=b"")[:-99], "headers": FORM}, 400, "boundary"),
        ({"files": [("images", ("a.png", FLAT))] * 3}, 413, "uncompressed"),
        ({"files": {"images": ("a", tiff())}, "data": {"part": ["W-1", "W-2"]}}, 400, "'part'"),
        ({"content": b"no form", "headers": FORM}, 400, "cannot read"),
        ({"content": form(bytes(2**20)), "headers": FORM}, 413, "over 1 MB"),
        ({"content": [form(bytes(2**20))], "headers": FORM}, 413, "over 1 MB"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(refusing, request_, status, words):
    response = refusing.post("/inspect", **request_)
    assert response.status_code == status and list(response.json()) == ["error"]
    assert words in response.json()["error"]


def test_an_upload_that_stalls_or_is_dropped_gives_its_place_back(refusing, monkeypatch):
    head = f"POST /inspect HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['Content-Type']}\r\n"
    start = f"{head}Content-Length: 9000\r\n\r\n--cut\r\n".encode()
    address = "127.0.0.1", refusing.base_url.port
    with socket.create_connection(address) as connection:
        connection.sendall(start)
        wait_for(lambda: queued(refusing) == 1)
    wait_for(lambda: queued(refusing) == 0)
    monkeypatch.setattr(uploads, "MAX_SECONDS", 0.05)
    with socket.create_connection(address) as connection:
        connection.sendall(start)
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_refuses_and_a_stop_answers_what_was_taken(tmp_path):
    model, free = spotter(), threading.Event()
    run = model.engine.run
    with ThreadPoolExecutor() as pool:
        with serving(tmp_path, model, {"max_queue": 2}) as client:
            model.engine.run = lambda images: free.wait(30) and run(images)
            url = client.base_url

            def send():
                with type(client)(base_url=url, trust_env=False, verify=False, timeout=60) as own:
                    return post(own, tiff(PORE))

            taken = [pool.submit(send) for _ in range(2)]
            wait_for(lambda: queued(client) == 2)
            refused = post(client, tiff())
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert "busy" in refused.json()["error"]
            threading.Timer(0.3, free.set).start()
        assert [each.result().json()["verdict"] for each in taken] == ["reject"] * 2
    assert len(list(read_parts(tmp_path))) == 2


def test_no_verdict_is_given_that_cannot_be_recorded(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with serving(tmp_path) as client:
        post(client, tiff(), part="first")
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            response = post(client, tiff(), part="lost")
        assert response.status_code == 500 and list(response.json()) == ["error"]
        health = client.get("/health")
        assert health.status_code == 503 and "No space left" in health.json()["error"]
        post(client, tiff(), part="next")
        assert client.get("/health").json()["status"] == "ready"
    assert [each.name for each in read_parts(tmp_path)] == ["first", "next"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
        {"Host": "example.test", "Origin": "http://example.test", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.example.test"},
    ],
)
def test_what_a_browser_sends_for_another_site_is_refused(refusing, headers):
    responses = [refusing.get(path, headers=headers) for path in ("/", "/health", "/report")]
    assert {each.status_code for each in [*responses, post(refusing, tiff(), headers=headers)]} == {
        403
    }


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"])
def test_this_machine_may_be_named_in_any_way(refusing, host):
    assert refusing.get("/health", headers={"Host": host, "Origin": f"http://{host}"}).is_success


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "::", "", "192.0.2.1", "station.test", "localhost.test"]
)
@pytest.mark.parametrize("token", [[], ["--token", ""]])
def test_any_other_address_needs_a_token(cli, monkeypatch, tmp_path, host, token):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XRAYPREP_TOKEN", raising=False)
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it used the network"))
    result = cli("serve", "--weights", "wheel.onnx", "--host", host, *token)
    assert result.code == 2 and "needs a token" in result.err and not os.listdir()
    assert "secret" not in repr(ServeOptions(host, token="secret"))


def test_a_token_guards_every_route(tmp_path):
    wrong = ["", "Bearer", "Bearer secre", "Bearer secrets", "secret", "Basic !", "Basic c2VjcmV0"]
    with serving(tmp_path, options={"token": "secret"}) as client:
        for headers in [{}, *({"Authorization": each} for each in wrong)]:
            responses = [client.get(path, headers=headers) for path in ("/", "/health", "/report")]
            responses.append(post(client, tiff(), headers=headers))
            assert {each.status_code for each in responses} == {401}
        right = {"Authorization": "Bearer secret", "Host": "station.test"}
        assert post(client, tiff(), headers=right).is_success
        assert post(client, tiff(), auth=("anyone", "secret")).is_success
        assert post(client, tiff(), headers=right | {"Origin": "null"}).status_code == 403
    assert len(list(read_parts(tmp_path))) == 2


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ServeOptions(port=taken.getsockname()[1])
        with (
            pytest.raises(UsageError, match=str(options.port)),
            serve(spotter(), tmp_path, options),
        ):
            pass


def test_reports_are_served_from_the_record(tmp_path):
    with serving(tmp_path) as client:
        assert "No part was recorded" in client.get("/report").text
        numbers = [post(client, tiff(*own), part="W-1").json()["number"] for own in ([], [PORE])]

        def pages(**query):
            return client.get("/report", params=query).text.count('<article class="part"')

        assert (pages(part="W-1"), pages(part="W-*"), pages(number=numbers[0])) == (2, 2, 1)
        summary = client.get("/report", params={"since": "", "part": ""}).text
        assert "50.00%" in summary and f'href="report?number={numbers[1]}"' in summary
        for query, status in [
            ("part=W-2", 404),
            ("number=x", 404),
            ("since=x", 400),
            ("from=1", 400),
        ]:
            assert client.get(f"/report?{query}").status_code == status
