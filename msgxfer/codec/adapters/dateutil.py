"""dateutil's zones and relative deltas. A zone of the IANA database travels by its key."""

import datetime as dt
import os
import time
from collections.abc import Callable
from typing import Any

from dateutil import tz
from dateutil.relativedelta import relativedelta, weekday

from msgxfer.codec.adapters import Fields, exactly
from msgxfer.codec.times import known_zone
from msgxfer.errors import SerializationError
from msgxfer.refusal import Unsupported

_DELTA_FIELDS = (
    *("years", "months", "days", "leapdays", "hours", "minutes", "seconds", "microseconds"),
    *("year", "month", "day", "weekday", "hour", "minute", "second", "microsecond"),
)
_MOST_KEY_PARTS = 4
_LONGEST_RULE = 200


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind is tz.tzutc:
        return ("tzutc",)
    if kind is tz.tzoffset:
        return "tzoffset", value.tzname(None), value.utcoffset(None)
    if isinstance(value, tz.tzfile):
        return "tzfile", _key_of(value)
    if kind is tz.tzlocal:
        return "tzlocal", _local_zone()
    if kind is tz.tzstr:
        return "tzstr", value._s, value != tz.tzstr(value._s)
    if kind is tz.tzrange:
        names = value._std_abbr, value._std_offset, value._dst_abbr, value._dst_offset
        return "tzrange", *names, value._start_delta, value._end_delta
    if kind is relativedelta:
        return "relativedelta", *(getattr(value, name) for name in _DELTA_FIELDS)
    if kind is weekday:
        return "weekday", value.weekday, value.n
    return None


def _key_of(zone: Any) -> str:
    """Before dateutil 3, a zone knows only its file."""
    keys = [getattr(zone, "key", None)]
    for path in (str(zone._filename), os.path.realpath(str(zone._filename))):
        parts = path.rpartition("zoneinfo/")[2].split("/")
        keys += ["/".join(parts[-count:]) for count in range(_MOST_KEY_PARTS, 0, -1)]
    for key in filter(None, keys):
        try:
            # "localtime" would be the receiver's own zone.
            if key != "localtime" and _named(key) == zone:
                return str(key)
        except SerializationError:
            continue
    raise Unsupported("it is a zone whose file is not one of the IANA database's")


def _named(key: str) -> Any:
    return tz.gettz(known_zone(exactly(str, key)))


def _local_zone() -> Any:
    """What `tzlocal` stands for on this machine."""
    if time.daylight:
        zone = tz.gettz()
        if type(zone) is tz.tzlocal:
            raise Unsupported("it is the local zone, which has no name here")
        return zone
    return tz.tzoffset(time.tzname[0], -time.timezone)


def _local(senders: Any) -> object:
    if not isinstance(senders, dt.tzinfo):
        raise TypeError("its zone is not one")
    try:
        return tz.tzlocal() if _local_zone() == senders else senders
    except Unsupported:
        return senders


def _rule(text: str, is_posix: bool) -> object:
    if len(exactly(str, text)) > _LONGEST_RULE:
        raise ValueError("its rule is too long")
    return tz.tzstr(text, exactly(bool, is_posix))


JOIN: dict[str, Callable[..., object]] = {
    "tzutc": tz.tzutc,
    "tzoffset": lambda name, offset: tz.tzoffset(name, exactly(dt.timedelta, offset)),
    "tzfile": _named,
    "tzlocal": _local,
    "tzstr": _rule,
    "tzrange": tz.tzrange,
    "relativedelta": lambda *values: relativedelta(**dict(zip(_DELTA_FIELDS, values, strict=True))),
    "weekday": lambda day, n: weekday(exactly(int, day), n),
}
