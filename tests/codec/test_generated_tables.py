"""Seeded frames, Arrow tables and sparse arrays. Nothing that is generated here may be refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytz
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import sparse

from .releases import has
from .support import through_serialize, transfer
from .tables import assert_same_table
from .test_properties import seeded

ways = st.sampled_from(
    [transfer, through_serialize, lambda value: transfer(value, allow_pickle=True)]
)
texts = st.text(max_size=3) | st.text("ab", min_size=13, max_size=20)
small = st.integers(0, 100)
zones = st.sampled_from(
    [None, "UTC", "Asia/Kolkata", pytz.timezone("Europe/Madrid"), tz.gettz("EET")]
)
labels = st.none() | texts | small | st.tuples(texts, small)


def exactly(count, items):
    return st.lists(items, min_size=count, max_size=count)


def pandas_columns(rows):
    def of(items, dtype):
        return exactly(rows, st.none() | items).map(lambda values: pd.array(values, dtype))

    numbers = st.sampled_from(["?", "i1", "u8", "f4", "f8", "c16", "m8[s]"])
    moments = hnp.arrays("i8", rows, elements=st.integers(0, 2**32))
    times = st.builds(
        lambda seconds, unit, zone: (
            pd.to_datetime(seconds, unit="s", utc=True).as_unit(unit).tz_convert(zone)
        ),
        moments,
        st.sampled_from(["s", "ms", "ns"]),
        zones,
    )
    return st.one_of(
        hnp.arrays(numbers, rows),
        times,
        *(of(small, dtype) for dtype in ("Int8", "Float64", "int64[pyarrow]", "Sparse[float]")),
        *(of(texts, dtype) for dtype in ("str", "string[python]", "string[pyarrow]", "category")),
        of(labels | st.decimals(allow_nan=False) | st.dates(), object).filter(
            lambda it: it.ndim == 1
        ),
        of(small.map(lambda month: pd.Period("2020-01") + month), "period[M]"),
        of(small.map(lambda left: pd.Interval(left, left + 0.5)), "interval[float64, right]"),
    )


def indexes(rows):
    flat = st.builds(lambda values, name: pd.Index(values, name=name), pandas_columns(rows), labels)
    steps = st.sampled_from(["D", "3h", "W-TUE", pd.DateOffset(months=1), pd.offsets.CDay(2)])
    levels = exactly(rows, small) | exactly(rows, st.none() | texts)
    return st.one_of(
        flat,
        small.map(lambda start: pd.RangeIndex(start, start - 2 * rows, -2)),
        st.builds(lambda it, zone: pd.date_range("2021", None, rows, it, zone), steps, zones),
        st.lists(levels, min_size=1, max_size=3).map(pd.MultiIndex.from_arrays),
    )


@st.composite
def frames(draw):
    rows = draw(st.integers(0, 5))
    columns = draw(st.lists(pandas_columns(rows), max_size=4))
    frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(rows))
    frame.index, frame.columns = draw(indexes(rows)), draw(indexes(len(columns)))
    frame.attrs = draw(st.dictionaries(texts, labels, max_size=1))
    return frame.iloc[draw(st.slices(rows)), draw(st.slices(len(columns)))]


@seeded
@given(frame=frames(), carry=ways)
def test_frames(frame, carry):
    assert_same_table(carry(frame), frame)
    if frame.shape[1]:
        assert_same_table(carry(frame.iloc[:, 0]), frame.iloc[:, 0])


TEXT_TYPES = [pa.string(), pa.large_string()]
if has(pa, "16"):
    TEXT_TYPES.append(pa.string_view())
if has(pa, "19"):
    TEXT_TYPES.append(pa.json_())
LEAVES = [
    *[(pa.null(), st.none()), (pa.bool_(), st.booleans()), (pa.float32(), st.floats(width=32))],
    *[(kind, small) for kind in (pa.int8(), pa.uint64(), pa.date64(), pa.decimal128(5, 1))],
    *[(kind, texts) for kind in TEXT_TYPES],
    *[(pa.timestamp("ms", "UTC"), small), (pa.binary(3), st.binary(min_size=3, max_size=3))],
]


@st.composite
def arrow_arrays(draw, rows, depth=2):
    """Each one, at any depth, is a slice of a longer one."""
    before = draw(st.sampled_from([0, 1, 9]))
    count = before + rows + draw(st.integers(0, 1))
    if depth and draw(st.booleans()):
        return draw(nested_arrays(count, depth - 1)).slice(before, rows)
    kind, items = draw(st.sampled_from(LEAVES))
    return pa.array(draw(exactly(count, st.none() | items)), kind).slice(before, rows)


@st.composite
def nested_arrays(draw, rows, depth):
    size = rows + 2
    child = draw(arrow_arrays(size, depth))
    mask = pa.array(draw(exactly(rows, st.booleans())), pa.bool_())
    places = draw(exactly(rows, st.integers(0, rows)))
    rising, codes = pa.array([*sorted(places), size], pa.int32()), mask.cast(pa.int8())
    makers = [
        lambda: pa.ListArray.from_arrays(rising, child, mask=mask),
        lambda: pa.LargeListArray.from_arrays(rising, child),
        lambda: pa.FixedSizeListArray.from_arrays(child[:rows], 1, mask=mask),
        lambda: pa.StructArray.from_arrays([child[:rows], child[2:]], ["a", "a"], mask=mask),
        lambda: pa.MapArray.from_arrays(rising, pa.array(range(size)), child),
        lambda: pa.UnionArray.from_dense(codes, rising[:rows], [child, child]),
        lambda: pa.UnionArray.from_sparse(codes, [child[:rows], child[2:]]),
    ]
    if has(pa, "16"):
        sizes = [place % 3 for place in places]
        makers.append(lambda: pa.ListViewArray.from_arrays(places, sizes, child, mask=mask))
    if not pa.types.is_run_end_encoded(child.type):
        ends = pa.array(range(2, 2 * size + 1, 2), pa.int16())
        # pyarrow 15's `from_arrays` refuses a date64 with a time of day.
        runs = pa.run_end_encoded(ends.type, child.type)
        makers.append(lambda: pa.Array.from_buffers(runs, rows, [None], children=[ends, child]))
    if not pa.types.is_dictionary(child.type):
        makers.append(
            lambda: pa.DictionaryArray.from_arrays(pa.array(places, pa.int16(), mask=mask), child)
        )
    return draw(st.sampled_from(makers))()


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(0, 4)), []
    for array in draw(st.lists(arrow_arrays(rows), min_size=1, max_size=2)):
        cut = draw(st.integers(0, rows))
        columns.append(pa.chunked_array([array[:cut], array[cut:]]))
    names = draw(exactly(len(columns), texts))
    return pa.table(columns, names, metadata=draw(st.dictionaries(texts, texts, max_size=1)))


@settings(seeded, max_examples=300)
@given(table=tables(), carry=ways)
def test_arrow_tables(table, carry):
    for sent in (table, table.column(0).chunks[-1], table.schema):
        assert_same_table(carry(sent), sent)


@settings(seeded, max_examples=100)
@given(
    dense=hnp.arrays(
        st.sampled_from(["?", "i1", "f4", "c16"]), hnp.array_shapes(min_dims=2, max_dims=2)
    ),
    form=st.sampled_from(["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]),
    kind=st.sampled_from(["array", "matrix"]),
)
def test_sparse_arrays(dense, form, kind):
    with np.errstate(all="ignore"):
        sent = getattr(sparse, f"{form}_{kind}")(dense)
        assert_same_table(transfer(sent), sent)
