"""Dates, times and time zones, as the fields of their nodes."""

import datetime as dt
import os
import re
import zoneinfo
from collections.abc import Callable
from typing import Any

from msgxfer.codec.nodes import Marker
from msgxfer.errors import quote_peer
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message

_ZONE_KEY = re.compile(r"[A-Za-z0-9_+-]{1,40}(/[A-Za-z0-9_+-]{1,40}){0,3}")


def _day(value: dt.date) -> tuple[object, ...]:
    return value.year, value.month, value.day


def _clock(value: dt.time | dt.datetime) -> tuple[object, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold


def _zone_key(zone: zoneinfo.ZoneInfo) -> tuple[object, ...]:
    if zone.key is None or not _ZONE_KEY.fullmatch(zone.key):
        raise Unsupported("it is a ZoneInfo without an IANA key")
    return (zone.key,)


def known_zone(key: str) -> str:
    """Check a key. For any other, a library may read a file or import a package of that name."""
    if _ZONE_KEY.fullmatch(key) and (
        any(os.path.isfile(os.path.join(folder, key)) for folder in zoneinfo.TZPATH)
        or _is_in_tzdata(key)
    ):
        return key
    raise cannot_rebuild(f"the time zone {quote_peer(key)} is not known here. Install tzdata")


def _is_in_tzdata(key: str) -> bool:
    folder = import_for_message("tzdata", f"the time zone {quote_peer(key)}").__path__[0]
    return os.path.isfile(os.path.join(folder, "zoneinfo", key))


SPLIT: dict[type, tuple[Marker, Callable[[Any], tuple[object, ...]]]] = {
    dt.date: (Marker.DATE, _day),
    dt.time: (Marker.TIME, _clock),
    dt.datetime: (Marker.DATETIME, lambda value: _day(value) + _clock(value)),
    dt.timedelta: (Marker.TIMEDELTA, lambda value: (value.days, value.seconds, value.microseconds)),
    dt.timezone: (Marker.TIMEZONE, lambda value: value.__getinitargs__()),
    zoneinfo.ZoneInfo: (Marker.ZONE, _zone_key),
}

JOIN: dict[Marker, Callable[..., object]] = {
    Marker.DATE: lambda year, month, day: dt.date(year, month, day),
    Marker.TIME: lambda *fields: dt.time(*fields[:-1], fold=fields[-1]),
    Marker.DATETIME: lambda *fields: dt.datetime(*fields[:-1], fold=fields[-1]),
    Marker.TIMEDELTA: dt.timedelta,
    Marker.TIMEZONE: dt.timezone,
    Marker.ZONE: lambda key: zoneinfo.ZoneInfo(known_zone(key)),
}
