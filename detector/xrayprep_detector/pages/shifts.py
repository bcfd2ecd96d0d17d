"""A shift: the time between two moments, as people write them."""

from __future__ import annotations

import re
from datetime import datetime, time, timedelta
from typing import NamedTuple

from xrayprep.errors import UsageError

_CLOCK = re.compile(r"(\d\d?):(\d\d)")
_DAY = timedelta(days=1)


class Shift(NamedTuple):
    """From `since` up to, but not including, `until`. None leaves that end open."""

    since: datetime | None = None
    until: datetime | None = None

    def holds(self, moment: datetime) -> bool:
        """Return whether a moment lies within it."""
        return (self.since or moment) <= moment and (self.until is None or moment < self.until)


def parse_shift(
    since: datetime | str | None, until: datetime | str | None, now: datetime | None = None
) -> Shift:
    """Return the shift between two ISO 8601 times, which are local unless they have an offset.

    A time of day alone is, for `since`, the last time that the clock showed it. For `until` it is
    the first time after `since`, so that 22:00 to 06:00 is last night.

    Raises:
        UsageError: A time is malformed, or the shift ends before it begins.
    """
    now = now or datetime.now()
    start, end = _parsed(since, "--since"), _parsed(until, "--until")
    if isinstance(start, time):
        start = _last(start, _local(end) if isinstance(end, datetime) else now)
    if isinstance(end, time):
        end = _last(end, now if start is None else _local(start) + _DAY)
    shift = Shift(start and start.astimezone(), end and end.astimezone())
    if shift.since and shift.until and shift.until <= shift.since:
        raise UsageError(f"--until {until} is not after --since {since}")
    return shift


def _parsed(given: datetime | str | None, flag: str) -> datetime | time | None:
    if not isinstance(given, str):
        return given
    try:
        if clock := _CLOCK.fullmatch(text := given.strip()):
            return time(int(clock[1]), int(clock[2]))
        return datetime.fromisoformat(text).astimezone() if text else None
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{flag} takes a time such as 06:00, 2026-03-01 or 2026-03-01T06:00, not {given!r}"
        ) from None


def _local(moment: datetime) -> datetime:
    """Return what the clock on the wall shows, on which a day may have 23 or 25 hours."""
    return moment.astimezone().replace(tzinfo=None)


def _last(clock: time, before: datetime) -> datetime:
    same_day = datetime.combine(before.date(), clock)
    return same_day if same_day <= before else same_day - _DAY
