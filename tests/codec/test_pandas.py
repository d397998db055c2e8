"""The less usual parts of pandas: offsets, frequencies, sparse columns and levels."""

import numpy as np
import pandas as pd
import pytest
from dateutil.relativedelta import MO
from pandas.tseries.holiday import USFederalHolidayCalendar

from .support import through_serialize, transfer
from .tables import assert_same_table

KINDS = {getattr(pd.offsets, name) for name in pd.offsets.__all__}
OFFSETS = [
    *(kind(3) for kind in sorted(KINDS - {pd.offsets.BaseOffset, pd.offsets.Tick}, key=str)),
    pd.DateOffset(2, True, months=1, weekday=MO(2)),
    pd.offsets.CDay(calendar=USFederalHolidayCalendar()),
    pd.offsets.CDay(calendar=np.busdaycalendar("Mon Sat", ["2020-01-04"])),
    pd.offsets.CustomBusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"], weekmask="Sun"),
    pd.offsets.BDay(offset=pd.Timedelta("2h")),
    pd.offsets.FY5253Quarter(weekday=3, startingMonth=5, variation="last"),
]


@pytest.mark.parametrize("offset", OFFSETS, ids=lambda offset: type(offset).__name__)
def test_an_offset_arrives_and_steps_alike(offset):
    got, start = transfer(offset), pd.Timestamp("2019-12-31 10:00")
    assert type(got) is type(offset) and got == offset
    assert [start + got * n for n in range(1, 4)] == [start + offset * n for n in range(1, 4)]
    index = pd.date_range(start, periods=3, freq=offset)
    assert_same_table(transfer(index), index)


def days_with_a_skipped_midnight():
    hours = pd.date_range("2018-11-02", periods=100, freq="h", tz="America/Sao_Paulo")
    return pd.Series(1, hours).resample("D").sum()


VALUES = {
    "a skipped midnight": days_with_a_skipped_midnight(),
    "spans": pd.timedelta_range("1D", periods=3, freq="90min")[::-1],
    "sparse": pd.DataFrame({"a": pd.arrays.SparseArray([0, 1, 0]), "b": 1.5}),
    "sparse blocks": pd.arrays.SparseArray([np.nan, 1, 2, np.nan], kind="block"),
    "sparse objects": pd.arrays.SparseArray(["a", "", ""], fill_value="", dtype=object),
    "sparse times": pd.arrays.SparseArray(np.array(["2020", "NaT"], "M8[s]")),
    "the array of numbers": pd.Series([1, 2]).array,
    "the array of objects": pd.Series(["a", 1]).array,
    "its dtype": pd.Series([1.5]).array.dtype,
    "stacked": pd.DataFrame(np.ones((300, 2))).stack(),
    "stacked and cut": pd.DataFrame(np.ones((300, 2))).stack().iloc[:3],
    "a range of categories": pd.Categorical([5], pd.RangeIndex(300)),
    "NaN in a level": pd.Series([1, 2]).groupby([[1, np.nan], [1, 2]], dropna=False).sum(),
    "a sort order": pd.MultiIndex.from_product([[1, 2], ["a"]], sortorder=0),
    "records": pd.DataFrame({"a": np.zeros(2, [("x", "i4"), ("y", "f4")]), "b": 1}),
}


@pytest.mark.parametrize("carry", [transfer, through_serialize])
@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_the_same(carry, name):
    assert_same_table(carry(VALUES[name]), VALUES[name])


@pytest.mark.parametrize("dtype", ["int64", "Int64", "category", "M8[s]", "str", object])
def test_frames_that_share_memory_until_a_write_dont_see_each_others(dtype):
    frame = pd.DataFrame({"a": np.arange(5000)}).astype(dtype)
    frame["b"] = frame["a"]
    got, other, column = transfer([frame, frame.copy(deep=False), frame["a"]])
    got.iloc[0, 0] = frame.iloc[1, 0]
    assert got.iloc[0, 1] == other.iloc[0, 0] == column[0] == frame.iloc[0, 0]
