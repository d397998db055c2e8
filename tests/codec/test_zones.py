"""The zones of pytz and dateutil arrive as themselves."""

import datetime as dt
import io
import time
import zoneinfo
from pathlib import Path

import pandas as pd
import pytest
import pytz
from dateutil import tz

import msgxfer

from .support import transfer
from .tables import assert_same_table

ZONES = [
    *[pytz.timezone("Europe/Madrid"), pytz.timezone("Etc/GMT+5"), pytz.utc, pytz.FixedOffset(-90)],
    *[tz.gettz("America/New_York"), tz.gettz("America/Argentina/Salta"), tz.UTC, tz.tzlocal()],
    *[tz.tzoffset("odd", 3601), tz.tzoffset(None, -60), zoneinfo.ZoneInfo("Europe/Madrid")],
]
RULES = [tz.tzstr("EST5EDT"), tz.tzstr("GMT+3", True), tz.tzstr("GMT+3"), tz.tzrange("A", 0, "B")]


@pytest.mark.parametrize("zone", ZONES + RULES, ids=repr)
@pytest.mark.parametrize("utc", ["2021-03-13 12:00", "2021-11-07 06:30", "2041-07-01 22:30"])
def test_a_datetime_keeps_its_zone(zone, utc):
    sent = dt.datetime.fromisoformat(f"{utc}Z").astimezone(zone)
    got = transfer(sent)
    assert repr(got) == repr(sent) and got.tzinfo == sent.tzinfo
    for days in (0, 2, 200):
        later = dt.timedelta(days)
        assert (got + later).isoformat() == (sent + later).isoformat()


@pytest.mark.parametrize("zone", ZONES, ids=repr)
def test_a_column_keeps_its_local_time_and_dtype(zone):
    index = pd.DatetimeIndex(["2041-07-01 23:30", "2020-01-01", None]).tz_localize(zone)
    for sent in (index, index.to_frame(), index[0], index.dtype):
        assert_same_table(transfer(sent), sent)
    assert str(transfer(index)[0]).startswith("2041-07-01 23:30")


@pytest.fixture
def move_to():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda key: (patch.setenv("TZ", key), time.tzset())
    time.tzset()


@pytest.mark.parametrize("home", ["America/New_York", "Asia/Tokyo"])
def test_the_local_zone_stays_the_senders(move_to, home):
    move_to(home)
    sent = dt.datetime(2021, 3, 13, 12, tzinfo=tz.tzlocal())
    wanted = [(sent + dt.timedelta(days)).isoformat() for days in (0, 2)]
    stored = msgxfer.serialize(sent)
    assert type(msgxfer.deserialize(*stored).tzinfo) is tz.tzlocal
    move_to("Europe/Oslo")
    got = msgxfer.deserialize(*stored)
    assert [(got + dt.timedelta(days)).isoformat() for days in (0, 2)] == wanted


def test_a_zone_is_not_taken_for_the_one_that_its_file_is_named_after():
    data = Path(tz.gettz("Asia/Tokyo")._filename).read_bytes()
    with pytest.raises(msgxfer.SerializationError, match="IANA"):
        msgxfer.serialize(tz.tzfile(io.BytesIO(data), "/usr/share/zoneinfo/Europe/Oslo"))
