"""Answers and refusals as they are sent."""

from __future__ import annotations

from collections.abc import Mapping

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from xrayprep.text import ascii_json, printable


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return JSON, spelt as `detect` prints it."""
    return Response(ascii_json(content), status, headers, "application/json")


async def refusal(request: Request, error: HTTPException) -> Response:
    """Return why a request gets no answer: as JSON, or as text to a person at a browser."""
    if "text/html" in request.headers.get("accept", ""):
        return Response(printable(error.detail), error.status_code, error.headers, "text/plain")
    return json_response({"error": error.detail}, error.status_code, error.headers)
