"""The routes of a station, and the queue before it."""

from __future__ import annotations

import asyncio
import logging
from concurrent.futures import Executor
from importlib import resources
from itertools import islice
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from msgspec.structs import asdict
from starlette.exceptions import HTTPException as Refusal

from xrayprep.errors import UsageError, XrayprepError
from xrayprep.formats import ReadOptions
from xrayprep.reporting import template
from xrayprep_detector.inspection.outcome import PartOutcome
from xrayprep_detector.inspection.record import RECORD_NAME
from xrayprep_detector.inspection.station import Station
from xrayprep_detector.pages.report import no_parts, parts_page, select_parts, shift_page, summarise
from xrayprep_detector.pages.shifts import parse_shift
from xrayprep_detector.serving.access import Guard
from xrayprep_detector.serving.responses import json_response, refusal
from xrayprep_detector.serving.settings import ServeOptions
from xrayprep_detector.serving.uploads import Form, check_unpacked, read_form

MAX_PAGES = 200
"""The most parts whose pages are sent at once."""

log = logging.getLogger("xrayprep")


def make_app(
    station: Station, folder: Path, options: ServeOptions, read: ReadOptions, workers: Executor
) -> FastAPI:
    """Return the application for a station that records in `folder`."""
    routes = _Routes(station, folder, options, read, workers)
    # The pages of an OpenAPI schema would load their scripts from another site.
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: refusal})
    app.add_route("/inspect", routes.inspect, ["POST"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/report", routes.report, ["GET"])
    app.add_route("/", routes.page, ["GET", "POST"])
    app.add_route("/station.js", routes.script, ["GET"])
    app.add_middleware(Guard, token=options.token)
    return app


class _Routes:
    """The routes run on the event loop's one thread, and hand their slow work to others."""

    def __init__(
        self,
        station: Station,
        folder: Path,
        options: ServeOptions,
        read: ReadOptions,
        workers: Executor,
    ) -> None:
        self._station, self._folder, self._options = station, folder, options
        self._read, self._workers = read, workers
        self._queued = 0
        self._fault: str | None = None
        self._reporting = asyncio.Lock()

    async def inspect(self, request: Request) -> Response:
        return json_response((await self._answer(request)).as_json())

    async def page(self, request: Request) -> Response:
        if request.method != "POST":
            page, parts = template("station.html", "xrayprep_detector"), self._station.parts
            return HTMLResponse(page.render(views=parts and parts.views))
        part = (await self._answer(request)).recorded
        assert part is not None
        return HTMLResponse(await asyncio.to_thread(parts_page, [part], self._folder))

    async def script(self, _: Request) -> Response:
        file = resources.files("xrayprep_detector") / "templates" / "station.js"
        return Response(file.read_bytes(), media_type="text/javascript")

    async def health(self, _: Request) -> Response:
        station = self._station
        state = {
            "status": "failing" if self._fault else "ready",
            "queued": self._queued,
            "drift": station.drift,
            "classes": station.detector.card.classes,
            **asdict(station.settings),
        }
        if self._fault:
            return json_response(state | {"error": self._fault}, 503)
        return json_response(state)

    async def report(self, request: Request) -> Response:
        query = {key: value for key, value in request.query_params.items() if value}
        # One at a time, since reading the record slows the line.
        async with self._reporting:
            try:
                return HTMLResponse(await asyncio.to_thread(self._report, query))
            except UsageError as error:
                raise HTTPException(400, str(error)) from None
            except HTTPException:
                raise
            except Exception as error:
                raise _failure("there is no report", error) from error

    async def _answer(self, request: Request) -> PartOutcome:
        """Return a part's recorded answer. It holds a place in the queue from its first byte."""
        if self._queued >= (most := self._options.max_queue):
            message = f"the station is busy with {most} requests; send this one again"
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._queued += 1
        try:
            form = await read_form(request, self._options.max_request)
            answer = await asyncio.get_running_loop().run_in_executor(
                self._workers, self._inspect, form
            )
        except HTTPException:
            raise
        except Exception as error:
            self._fault = (failure := _failure("there is no verdict", error)).detail
            raise failure from error
        finally:
            self._queued -= 1
        self._fault = None
        return answer

    def _inspect(self, form: Form) -> PartOutcome:
        check_unpacked(form.images, self._read, self._options.max_request)
        return self._station.inspect_part(form.images, form.part)

    def _report(self, query: dict[str, str]) -> str:
        for key in query.keys() - {"part", "number", "since", "until"}:
            raise UsageError(f"a report takes part, number, since and until, not {key!r}")
        record, name = self._folder / RECORD_NAME, query.get("part")
        shift = parse_shift(query.get("since"), query.get("until"))
        parts = select_parts(record, shift, name) if record.exists() else iter(())
        if "number" in query:
            parts = islice((each for each in parts if str(each.number) == query["number"]), 1)
        elif name is None:
            return shift_page(summarise(parts), shift, self._folder, served=True)
        if not (chosen := list(islice(parts, MAX_PAGES + 1))):
            raise HTTPException(404, no_parts(shift, name or query["number"]))
        if len(chosen) > MAX_PAGES:
            raise UsageError(f"over {MAX_PAGES} parts match; give a time, or use xrayprep report")
        return parts_page(chosen, self._folder)


def _failure(consequence: str, error: Exception) -> HTTPException:
    """Log a fault that is the station's and not the client's, and return it as a refusal."""
    cause = str(error) if isinstance(error, XrayprepError) else f"{type(error).__name__}: {error}"
    log.error("%s: %s", consequence, cause)
    return HTTPException(500, f"{consequence}: {cause}")
