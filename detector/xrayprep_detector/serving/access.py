"""Who may use a station: this machine, or whoever has its token, but never another site's page."""

from __future__ import annotations

import base64
import secrets
from contextlib import suppress

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xrayprep_detector.serving.responses import refusal
from xrayprep_detector.serving.settings import is_loopback

_HEADERS = [
    (b"content-security-policy", b"frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
"""With these, a browser lets no other site embed an answer, and keeps no copy of one."""


class Guard:
    """Middleware that lets a request reach its route only if it may."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer or refuse an HTTP request."""

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app, request = self._app, Request(scope)
        try:
            _check(request, self._token)
        except HTTPException as error:
            app = await refusal(request, error)
        await app(scope, receive, send_guarded)


def _check(request: Request, token: str | None) -> None:
    """Raise `HTTPException` unless a request may be answered. Its body is not read."""
    if _from_another_site(request):
        raise HTTPException(403, "a page from another site may not use this station")
    if token:
        if not secrets.compare_digest(_credential(request), token.encode()):
            # A browser then asks for it, and sends it with every link and upload.
            ask = {"WWW-Authenticate": 'Basic realm="xrayprep"'}
            raise HTTPException(401, "send the station's token as Authorization: Bearer", ask)
    # A site can point its own name at 127.0.0.1, and a browser then takes the two for one origin.
    elif not is_loopback(_without_port(request.headers.get("host", ""))):
        raise HTTPException(403, "without a token, address this station as 127.0.0.1 or localhost")


def _from_another_site(request: Request) -> bool:
    """Return what a browser says of the page that sent this. Other clients say nothing."""
    headers = request.headers
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return True
    by_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not by_link


def _credential(request: Request) -> bytes:
    """Return a bearer token, or the password that a browser sends."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
