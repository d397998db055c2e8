"""The tables and further values that release 0.2.0 stored must open in every later release."""

import pandas as pd
import pytest

import msgxfer

from .golden_adapted import PLAIN, STORED, TABLES
from .releases import cases, needs
from .tables import assert_same_table

# These were stored with pandas 3's defaults for text and times.
NEEDS = dict.fromkeys(
    ["pandas scalars", "frame", "frequency"], needs(pd, "3.0", "`str` and microseconds as defaults")
)


def opened(name, **options):
    header, *buffers = map(bytes.fromhex, STORED[name])
    return msgxfer.deserialize(header, buffers, **options)


@pytest.mark.parametrize("name", cases(PLAIN, NEEDS))
def test_stored_values_open(name):
    assert repr(opened(name)) == repr(PLAIN[name])


@pytest.mark.parametrize("name", cases(TABLES, NEEDS))
def test_stored_tables_open(name):
    assert_same_table(opened(name), TABLES[name])


def test_a_dtypes_stored_metadata_opens():
    _, dtype, array, _ = opened("numpy")
    assert dtype.metadata == array.dtype.metadata == {"vlen": str}


def test_a_zone_that_was_stored_by_its_name_opens():
    index = opened("pytz")
    assert (str(index.tz), index[0].isoformat()) == ("Europe/Madrid", "2020-07-01T23:30:00+02:00")


def test_a_tensor_in_a_stored_pickle_opens():
    assert opened("pickled tensor", allow_pickle=True).weights.tolist() == [0, 1]
