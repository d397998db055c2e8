"""pytz's zones, by name. One with summer time is an object for each offset that it has had."""

import datetime as dt
from collections.abc import Callable
from typing import Any

import pytz

from msgxfer.codec.adapters import Fields, exactly


def split(value: Any) -> Fields | None:
    if isinstance(value, pytz.tzinfo.DstTzInfo):
        return "zone", value.zone, (value._utcoffset, value._dst, value._tzname)
    if value is pytz.utc or isinstance(value, pytz.tzinfo.StaticTzInfo):
        return "zone", value.zone, None
    if type(value) is pytz._FixedOffset:
        return "FixedOffset", value.utcoffset(None)
    return None


def _zone(name: str, period: tuple[dt.timedelta, dt.timedelta, str] | None) -> object:
    zone = pytz.timezone(exactly(str, name))  # It reads only the zones that it lists.
    if period is None:
        return zone
    offset, summer, _ = period
    # Releases of the database differ in their abbreviations.
    alike = [each for key, each in zone._tzinfos.items() if key[:2] == (offset, summer)]
    if not alike:
        raise LookupError(f"{zone.zone} has no such offset here")
    return zone._tzinfos.get(period, alike[0])


JOIN: dict[str, Callable[..., object]] = {
    "zone": _zone,
    "FixedOffset": lambda offset: pytz.FixedOffset(
        exactly(dt.timedelta, offset) // dt.timedelta(minutes=1)
    ),
}
