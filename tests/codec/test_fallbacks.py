"""The compiled codec and the plain one give the same bytes, values and errors."""

import dataclasses
import gc
import importlib
import re
import sys
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import msgxfer
from msgxfer.system import packing

from .support import assert_same, transfer
from .test_properties import keys, leaves, messages, seeded

pytestmark = pytest.mark.skipif(packing.__file__.endswith(".py"), reason="nothing is compiled")


@dataclasses.dataclass
class Twin:
    value: object


msgxfer.register(Twin)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The package's Python sources alone, under another name."""
    folder, package = tmp_path_factory.mktemp("plain"), Path(msgxfer.__file__).parent
    for source in package.rglob("*.py"):
        copy = folder / "plain_msgxfer" / source.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"\bfrom msgxfer\b", "from plain_msgxfer", source.read_text()))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        module = importlib.import_module("plain_msgxfer")
    assert module.system.packing.__file__.endswith(".py")
    return module


def outcome(module, function, *arguments):
    try:
        return getattr(module, function)(*arguments), None
    except module.Error as error:
        return None, error


def assert_both_read_alike(plain, header, frames):
    got, error = outcome(msgxfer, "deserialize", header, frames)
    expected, expected_error = outcome(plain, "deserialize", header, frames)
    # The text may quote msgpack's own words.
    assert type(error).__name__ == type(expected_error).__name__, (error, expected_error)
    if error is None:
        assert_same(got, expected)


edges = st.sampled_from([5, 7, 8, 15, 16, 31, 32, 63, 64]).flatmap(
    lambda bits: st.sampled_from([2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1])
)
lengths = st.sampled_from([0, 15, 16, 31, 32, 255, 256, 1023, 1024, 65535, 65536])
sized = st.one_of(
    lengths.map(lambda count: "x" * count),
    lengths.map(lambda count: {"é\ud800" * count: b"x" * count}),
    lengths.map(lambda count: [None] * count),
    lengths.map(lambda count: dict.fromkeys(range(min(count, 256)))),
)
unsendable = st.sampled_from([object(), len, type("Text", (str,), {})("a")])
wrapped = st.tuples(keys, leaves | unsendable).map(lambda pair: [{pair[0]: (1, pair[1])}])


@seeded
@given(message=messages | st.lists(edges) | sized | wrapped)
def test_they_write_and_read_the_same(plain, message):
    written, error = outcome(msgxfer, "serialize", message)
    expected, expected_error = outcome(plain, "serialize", message)
    assert repr(error) == repr(expected_error)
    if error is None:
        frames = list(map(bytes, written[1]))
        assert (written[0], frames) == (expected[0], list(map(bytes, expected[1])))
        assert_both_read_alike(plain, written[0], frames)


@settings(seeded, max_examples=600, phases=[Phase.generate])  # Shrinking takes minutes.
@given(message=messages, data=st.data())
def test_they_agree_on_a_damaged_header(plain, message, data):
    header, frames = msgxfer.serialize(message)
    for _ in range(4):
        start = data.draw(st.integers(min(3, len(header) - 1), len(header)))
        stop = start + data.draw(st.integers(0, 2))
        damaged = header[:start] + data.draw(st.binary(max_size=2)) + header[stop:]
        assert_both_read_alike(plain, damaged, list(map(bytes, frames)))


@pytest.mark.parametrize("rest", [0, 1, 2, 4, 8, 9, 17])
def test_they_agree_on_every_first_byte(plain, rest):
    for first in range(256):
        for filler in (b"\0", b"\1", b"\xff"):
            assert_both_read_alike(plain, b"\x93\1\2" + bytes([first]) + filler * rest, [])


@pytest.mark.parametrize("depth", [128, 129, 1000, 1023, 1024, 1025, 100_000])
def test_they_agree_on_how_deep_a_header_may_nest(plain, depth):
    header = b"\x93\1\2" + b"\x91" * depth + msgpack.packb(1)
    errors = [outcome(module, "deserialize", header, [])[1] for module in (msgxfer, plain)]
    assert type(errors[0]).__name__ == type(errors[1]).__name__


def test_the_compiled_codec_leaks_nothing():
    array, text, dtype = np.arange(5.0), "long" * 500, np.dtype("f8")
    values = [1.5, 2**40, -(2**70), "é", b"b", text, np.float32(1), array, array[::2], Twin(array)]
    message = {"key": values, (1, 2): ({3}, np.ones(9000), bytes(70_000), bytearray(3))}
    header, frames = msgxfer.serialize(message)
    damaged = [header[:at] + b"\xd5" + header[at + 1 :] for at in range(len(header))]

    def work():
        for _ in range(30):
            for sent in (message, array, text.encode()):
                transfer(sent)
            transfer(array, out=array.copy())
            assert outcome(msgxfer, "serialize", [message, len])[1]
            for bad in damaged:
                outcome(msgxfer, "deserialize", bad, frames)
        gc.collect()
        counts = [sys.getrefcount(held) for held in (array, text, dtype, Twin, header, *frames)]
        return counts, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        work()
        (counts, size), (later_counts, later_size) = work(), work()
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    # One float for each message would be more.
    assert later_size - size < 30 * sys.getsizeof(1.5)
