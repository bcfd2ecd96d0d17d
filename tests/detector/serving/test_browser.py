"""The operator's page and the printed pages, in a real browser."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from detector.spots import CRACK, PORE, spot_pixels, spotter
from detector.stations import post, serving, tiff
from helpers import save
from images.test_dicom import write_dicom
from xrayprep_detector.inspection.record import read_parts

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = [
    pytest.mark.skipif(not BROWSER, reason="there is no Chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]
expect.set_options(timeout=30_000)

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
DECODED_WIDTHS = """all => Promise.all(all.map((each) => {
    const picture = Object.assign(new Image(), { src: each.href.baseVal });
    return picture.decode().then(() => picture.width);
}))"""
FROM_ANOTHER_SITE = """async ([url, bytes]) => {
    const body = new FormData();
    body.append("images", new File([new Uint8Array(bytes)], "a.tif"));
    const read = (path, options) => fetch(url + path, options).then((r) => r.text(), () => "");
    return [
        await read("/inspect", { method: "POST", body }),
        await read("/inspect", { method: "POST", body, mode: "no-cors" }),
        await read("/report"),
    ];
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    with browser.new_context(http_credentials={"username": "", "password": "secret"}) as context:
        yield context.new_page()


def test_an_operator_sees_the_verdict_and_the_outlines(page, tmp_path):
    def deep(*spots):
        return spot_pixels(*spots).astype(np.uint16) * 257

    views = [
        save(tmp_path / "a.tif", deep(PORE)),
        write_dicom(tmp_path / "b.dcm", deep(CRACK), bits=16),
    ]
    # Deep frames are windowed, after which their greys no longer spell a class and a score.
    model = spotter()
    run = model.engine.run
    model.engine.run = lambda images: run(np.where(images < 0.75, 90 / 255, 1))
    verdict, requests, errors = page.locator(".verdict > b"), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    with serving(tmp_path / "out", model, {"token": "secret", "max_request": 1}) as client:
        page.goto(url := str(client.base_url))
        page.fill("#part", "<i>W-1</i>")
        page.set_input_files("#images", views)
        expect(verdict).to_have_text("reject")
        expect(page.locator(".part h1")).to_have_text("Part <i>W-1</i>")
        outlines = page.locator(".frame .defect path")
        boxes = outlines.evaluate_all(
            "all => all.map(p => p.getBBox()).map(b => [b.x, b.y, b.width, b.height])"
        )
        assert np.allclose(boxes, [PORE[1], CRACK[1]], atol=0.1)
        widths = page.locator(".frame image").evaluate_all(DECODED_WIDTHS)
        assert widths == [96, 96]

        page.evaluate(DROP, ["sound.tif", list(tiff())])
        expect(verdict).to_have_text("pass")
        expect(page.locator(".part h1")).to_have_text("Part sound.tif")
        assert outlines.count() == 0 and not errors

        page.set_input_files(
            "#images", {"name": "big", "mimeType": "image/tiff", "buffer": bytes(2**20)}
        )
        expect(page.locator(".verdict")).to_contain_text("over 1 MB")
    page.evaluate(DROP, ["late.tif", list(tiff())])
    expect(page.locator(".verdict")).to_contain_text("The station did not answer")
    assert all(each.startswith((url, "data:")) for each in requests)
    assert [each.verdict for each in read_parts(tmp_path / "out")] == ["reject", "pass"]


def test_each_part_is_printed_on_its_own_sheet(page, tmp_path):
    with serving(tmp_path) as client:
        for number in range(3):
            post(client, tiff(PORE, CRACK), part=f"W-{number}")
        page.goto(str(client.base_url))
        page.click("summary")
        page.click("text=Show")
        page.click("text=W-1")
        expect(page.locator("h1")).to_have_text("Part W-1")
        page.goto(f"{client.base_url}/report?part=W-*")
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) == 3


def test_a_page_from_another_origin_can_neither_post_nor_read(page, tmp_path):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(
                f"HTTP/1.0 200 OK\r\n\r\n<html><iframe src={url}/report></iframe>".encode()
            )

    with serving(tmp_path) as client, ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        url = str(client.base_url)
        post(client, tiff(), part="own")
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
        assert page.evaluate(FROM_ANOTHER_SITE, [url, list(tiff())]) == ["", "", ""]
        assert "Shift summary" not in page.frames[1].content()
        page.goto(url)  # The same script does work on the station's own page.
        assert all(page.evaluate(FROM_ANOTHER_SITE, [url, list(tiff())]))
    assert [each.name for each in read_parts(tmp_path)] == ["own", "a.tif", "a.tif"]
