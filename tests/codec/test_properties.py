"""Seeded round trips over dtypes, layouts and nestings."""

import collections
import datetime as dt

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from msgxfer.arrays import strided

from .support import assert_same, assert_same_items, assert_travels, transfer

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)

simple_dtypes = hnp.scalar_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes()


@st.composite
def records(draw, field_dtypes):
    shapes = st.sampled_from([(), (), (2,), (1, 3)])
    fields = draw(st.lists(st.tuples(field_dtypes, shapes), min_size=1, max_size=3))
    dtype = np.dtype([(f"f{n}", *field) for n, field in enumerate(fields)], draw(st.booleans()))
    return dtype[draw(st.lists(st.sampled_from(dtype.names), min_size=1, unique=True))]


dtypes = st.recursive(simple_dtypes, records, max_leaves=4)


@st.composite
def views(draw, shape, dtype):
    """Any layout of one shape: permuted, stepped, reversed and offset, with random bytes."""
    axes = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in shape]
    outer = [shape[axis] * abs(step) for axis, step in zip(axes, steps, strict=True)]
    offset = draw(st.integers(0, 3))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    size = int(np.prod(outer)) * dtype.itemsize + offset + 1
    whole = np.ndarray(outer, dtype, rng.integers(0, 2, size, "u1"), offset)
    return whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(axes))


shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
arrays = st.tuples(shapes, dtypes).flatmap(lambda drawn: views(*drawn))

keys = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters())
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=4,
)
leaves = st.one_of(
    keys,
    arrays,
    st.floats(),
    st.complex_numbers(),
    st.binary().map(bytearray),
    st.datetimes(timezones=st.none() | st.just(dt.UTC)),
    st.timedeltas(),
    st.sets(keys, max_size=3),
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
)
messages = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: np.fromiter(items, object, len(items))),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@seeded
@given(arrays)
def test_arrays(array):
    assert_travels(array)


@seeded
@given(messages, st.integers(1, 100))
def test_nestings(message, step):
    assert_travels(message)
    assert_same(transfer(message, step=step), message)


@seeded
@given(st.data(), shapes, dtypes, st.integers(1, 300))
def test_any_layout_into_any_other_in_pieces(data, shape, dtype, piece_bytes):
    sent, out = data.draw(views(shape, dtype)), data.draw(views(shape, dtype))
    usual, strided.PIECE_BYTES = strided.PIECE_BYTES, piece_bytes
    try:
        assert transfer(sent, out=out, step=37) is out
    finally:
        strided.PIECE_BYTES = usual
    assert_same_items(out, sent)


@seeded
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 20)), min_size=1, max_size=3))
def test_overlap_is_found_exactly(axes):
    shape, strides = zip(*axes, strict=True)
    view = np.lib.stride_tricks.as_strided(np.zeros(200, "u2"), shape, strides)
    starts = sorted(np.dot(index, strides) for index in np.ndindex(shape))
    assert strided.overlaps_itself(view) == bool((np.diff(starts) < 2).any())
