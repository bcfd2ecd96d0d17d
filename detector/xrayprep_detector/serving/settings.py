"""Where a station listens, and how much it takes."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from dataclasses import dataclass, field

from xrayprep.errors import UsageError


@dataclass(frozen=True)
class ServeOptions:
    """Where a station listens, and how much it takes.

    Attributes:
        host: The address. Any but loopback needs a token.
        port: The port; 0 takes a free one.
        token: What every client must send, as a bearer token or as a password.
        max_request: The most megabytes in one request.
        max_queue: The most requests that may be arriving, waiting or under inspection.

    Raises:
        UsageError: A value is out of range, or the station would be open to anybody.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    max_request: int = 256
    max_queue: int = 16

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port must be from 0 to 65535, not {self.port}")
        if min(self.max_request, self.max_queue) < 1:
            raise UsageError("--max-request and --max-queue must be at least 1")
        if not all("!" <= each <= "~" for each in self.token or ""):
            raise UsageError("a token is ASCII letters, digits and punctuation, without spaces")
        if not (self.token or is_loopback(self.host)):
            raise UsageError(
                f"other machines could reach --host {self.host!r}, so it needs a token: "
                "set XRAYPREP_TOKEN to a long random text"
            )


def is_loopback(host: str) -> bool:
    """Return whether an address can only be this machine. Names are not looked up."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
