"""Moves messages the way the protocol does, and compares what arrives with what left."""

import datetime as dt
from collections import OrderedDict

import msgpack
import numpy as np

from msgxfer.arrays.dtypes import has_padding
from tests.support import frames


def chunks(parts):
    for part in parts:
        part = memoryview(part) if isinstance(part, bytes) else part
        if isinstance(part, memoryview):
            assert (part.format, part.ndim) == ("B", 1) and len(part)
            yield part
        else:
            while len(piece := part.read()):
                yield piece
            part.close()


def payload_of(parts):
    return b"".join(bytes(chunk) for chunk in chunks(parts))


def fill(sink, parts, step=None):
    for chunk in chunks(parts):
        while len(chunk):
            window = sink.get_buffer()
            assert (window.format, window.ndim, window.readonly) == ("B", 1, False) and len(window)
            count = min(len(window), len(chunk), step or len(chunk))
            window[:count] = chunk[:count]
            sink.advance(count)
            chunk = chunk[count:]


def transfer(message, *, out=None, allow_pickle=False, step=None):
    header, parts, nbytes = frames.encode(message, allow_pickle)
    plan = frames.read_plan(header)
    assert plan.nbytes == nbytes
    sink = plan.new_sink(frames.make_target(out, None))
    fill(sink, parts, step)
    assert sink.settled()
    return frames.build(sink, allow_pickle)


def through_serialize(message, *, allow_pickle=False):
    header, buffers = frames.serialize(message, allow_pickle=allow_pickle)
    return frames.deserialize(header, [bytes(b) for b in buffers], allow_pickle=allow_pickle)


def assert_travels(message):
    assert_same(transfer(message), message)
    assert_same(through_serialize(message), message)


def queued(header, payload=b""):
    """A whole message that nobody has asked for, from a header that a test may have forged."""
    sink = frames.read_plan(header).new_sink(None)
    fill(sink, [memoryview(payload)] if payload else [])
    return sink


def single_header(dtype, shape, nbytes, library="numpy", order="C", device="cpu"):
    return msgpack.packb([1, 0, [library, dtype, order, device], shape, nbytes])


def bare_header(structure):
    return msgpack.packb([1, 2, structure])


def tagged(code, *fields):
    return [msgpack.ExtType(int(code), b""), *fields]


def assert_same_dtype(got, sent):
    assert got == sent
    assert (got.type, got.metadata, got.names) == (sent.type, sent.metadata, sent.names)
    assert got.isalignedstruct == sent.isalignedstruct
    if sent.subdtype is not None:
        assert_same_dtype(got.base, sent.base)
    for name in sent.names or ():
        assert got.fields[name][1:] == sent.fields[name][1:]
        assert_same_dtype(got[name], sent[name])


def assert_same_items(got, sent):
    if sent.dtype.names is not None and (sent.dtype.hasobject or has_padding(sent.dtype)):
        for name in sent.dtype.names:
            assert_same_items(got[name], sent[name])
    elif sent.dtype.hasobject:
        assert_same(got.tolist(), sent.tolist())
    else:
        assert got.tobytes() == sent.tobytes()


def assert_same_array(got, sent):
    assert got.shape == sent.shape
    assert_same_dtype(got.dtype, sent.dtype)
    assert got.flags.f_contiguous if sent.flags.fnc else got.flags.c_contiguous
    assert got.flags.writeable and got.flags.aligned
    if got.nbytes >= 4096:
        assert got.ctypes.data % 64 == 0
    assert_same_items(np.asarray(got), np.asarray(sent))


def assert_same(got, sent):
    """Stricter than `==`: types, order, dtype details and bit patterns count."""
    assert type(got) is type(sent)
    if isinstance(sent, np.ma.MaskedArray):
        assert_same(got.data, sent.data)
        assert_same(np.ma.getmask(got), np.ma.getmask(sent))
        assert_same(got.fill_value, sent.fill_value)
        assert got.hardmask == sent.hardmask
    elif isinstance(sent, np.ndarray):
        assert_same_array(got, sent)
    elif isinstance(sent, (np.longdouble, np.clongdouble)):
        assert repr(got) == repr(sent)
    elif isinstance(sent, np.generic):
        assert_same_array(np.array(got), np.array(sent))
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
        if isinstance(sent, OrderedDict):
            assert_same(vars(got), vars(sent))
    elif isinstance(sent, (list, tuple)):
        for got_item, sent_item in zip(got, sent, strict=True):
            assert_same(got_item, sent_item)
    elif isinstance(sent, (set, frozenset)):
        assert_same(sorted(got, key=repr), sorted(sent, key=repr))
    elif isinstance(sent, (float, complex, dt.date, dt.time, dt.tzinfo)):
        assert repr(got) == repr(sent)
    else:
        assert got == sent
