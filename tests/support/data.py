"""Payloads in which any misplaced byte shows, and a strict comparison."""

import numpy as np

KiB = 2**10
MiB = 2**20

CLOG = 48 * MiB
"""More than a ring or a pair of socket buffers holds, and less than the default credit."""


def pattern(nbytes, seed=0):
    """Return `nbytes` of uint8 that never repeat, and that differ for each seed."""
    first = (seed << 40) + 1
    words = np.arange(first, first + (nbytes + 7) // 8, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)[:nbytes]


def assert_same(got, sent):
    """Assert equal types, dtypes, shapes and values, all the way down."""
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        if not np.array_equal(got, sent):
            np.testing.assert_array_equal(got, sent)  # slower, but knows NaN and says what differs
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, (list, tuple)):
        assert len(got) == len(sent)
        for got_item, sent_item in zip(got, sent, strict=True):
            assert_same(got_item, sent_item)
    else:
        equal = got == sent  # kept from pytest, which takes minutes to explain large bytes
        assert equal, f"{got!r:.200} != {sent!r:.200}"
