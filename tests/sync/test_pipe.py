"""`sync.Pipe` within one process. What takes `Pipe` is run on multiprocessing's too."""

import array
import datetime
import multiprocessing
import pickle
import select
from multiprocessing.connection import Connection, wait

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from tests.faults.shortages import memory_left
from tests.multiprocessing.support import eventually, held_by
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.sync.support import assert_uses_no_cpu, waiting


@pytest.fixture(params=[multiprocessing.Pipe, sync.Pipe], ids=["theirs", "ours"])
def Pipe(request):
    return request.param


def test_the_example_in_multiprocessings_manual(Pipe):
    a, b = Pipe()
    a.send([1, "hello", None])
    assert b.recv() == [1, "hello", None]
    b.send_bytes(b"thank you")
    assert a.recv_bytes() == b"thank you"
    sent, out = array.array("i", range(5)), array.array("i", [0] * 10)
    a.send_bytes(sent)
    assert b.recv_bytes_into(out) == 5 * sent.itemsize
    assert out.tolist() == [0, 1, 2, 3, 4, 0, 0, 0, 0, 0]


def test_a_one_way_pipe(Pipe):
    reader, writer = Pipe(duplex=False)
    assert (reader.readable, reader.writable) == (writer.writable, writer.readable) == (True, False)
    for call in (writer.recv, writer.poll, writer.recv_bytes):
        with pytest.raises(OSError, match="write-only"):
            call()
    for call in (reader.send, reader.send_bytes):
        with pytest.raises(OSError, match="read-only"):
            call(b"")
    for number in range(70_000):
        writer.send(number)
        assert reader.recv() == number


def test_a_closed_end_refuses_everything(Pipe):
    a, _ = Pipe()
    with a as entered:
        assert entered is a and not a.closed
    a.close()
    assert a.closed
    for call in (a.recv, a.poll, a.fileno, a.recv_bytes, lambda: a.send(1)):
        with pytest.raises(OSError, match="handle is closed"):
            call()


@pytest.mark.parametrize("was_used", [False, True])
def test_the_other_end_reads_what_is_left_and_then_finds_the_end(Pipe, was_used):
    a, b = Pipe()
    if was_used:
        b.send(0)
        a.recv()
    a.send("last")
    del a
    with pytest.raises(BrokenPipeError):
        b.send(1)
    assert b.recv() == "last"
    for _ in range(2):
        assert b.poll() and wait([b], 0) == [b]
        with pytest.raises(EOFError):
            b.recv()
    assert not b.closed


def test_parts_of_buffers(Pipe):
    a, b = Pipe()
    for arguments, expected in [((2,), b"cdef"), ((1, 3), b"bcd"), ((6,), b""), ((0, 0), b"")]:
        a.send_bytes(bytearray(b"abcdef"), *arguments)
        assert_same(b.recv_bytes(), expected)
    bad = [(-1,), (7,), (0, -1), (4, 3)]
    reasons = ["offset is negative", "< offset$", "size is negative", r"< offset \+ size"]
    for arguments, reason in zip(bad, reasons, strict=True):
        with pytest.raises(ValueError, match=reason):
            a.send_bytes(b"abcdef", *arguments)
    with pytest.raises(TypeError):
        a.send_bytes("text")
    out = bytearray(b"......")
    a.send_bytes(b"abc")
    a.send_bytes(b"too long")
    for offset in (-1, 7):
        with pytest.raises(ValueError, match="offset"):
            b.recv_bytes_into(out, offset)
    assert (b.recv_bytes_into(out, 2), out) == (3, b"..abc.")
    with pytest.raises(multiprocessing.BufferTooShort) as caught:
        b.recv_bytes_into(out)
    assert caught.value.args == (b"too long",)


@pytest.mark.parametrize("duplex", [True, False])
def test_a_message_over_maxlength_ends_reading(Pipe, duplex):
    a, b = Pipe(duplex)
    b.send_bytes(b"abc")
    b.send_bytes(b"abcd")
    with pytest.raises(ValueError, match="negative maxlength"):
        a.recv_bytes(-1)
    assert a.recv_bytes(3) == b"abc"
    with pytest.raises(OSError, match="bad message length"):
        a.recv_bytes(3)
    assert not a.readable if duplex else a.closed


@pytest.mark.parametrize("message", [b"bytes", {"a": np.ones(3)}, {1}, [range(3), np.ones(3)]])
def test_objects_and_bytes_meet_as_pickles(Pipe, message):
    a, b = Pipe()
    a.send(message)
    a.send_bytes(pickle.dumps(message))
    assert_same(pickle.loads(b.recv_bytes()), message)
    assert_same(b.recv(), message)


def test_a_descriptor_that_was_taken_once_is_readable_just_while_a_message_waits(Pipe):
    a, b = Pipe()
    for number in range(3):
        a.send(number)
    b.recv()
    descriptor, pending = b.fileno(), 2
    for is_send in np.random.default_rng(0).random(3000) < 0.45:
        assert bool(select.select([descriptor], [], [], 0)[0]) == (pending > 0)
        if is_send:
            a.send(None)
            pending += 1
        elif pending:
            b.recv()
            pending -= 1


def test_a_large_message_leaves_neither_end_ready(Pipe, threads):
    a, b = Pipe()
    assert not a.poll() and not a.poll(0.01) and not a.poll(-1) and not a.poll(False)
    sending = threads.submit(a.send, pattern(CLOG))
    assert b.poll(20) and b.poll(True)
    assert_same(b.recv(), pattern(CLOG))
    sending.result()
    assert wait([a, b], 0) == []


def test_what_cant_be_pickled_raises_pickles_error_and_sends_nothing(Pipe):
    a, b = Pipe()
    with pytest.raises(TypeError, match="cannot pickle"):
        a.send([1, (each for each in ())])
    with pytest.raises((pickle.PicklingError, AttributeError)):
        a.send(lambda: None)
    assert not b.poll()
    a.send_bytes(b"no pickle")
    a.send("next")
    with pytest.raises(pickle.UnpicklingError):
        b.recv()
    assert b.recv() == "next" and not b.poll()


def test_waiting_uses_no_cpu_and_closing_wakes_it(threads):
    a, b = sync.Pipe()
    receiving, polling = waiting(threads.submit(a.recv)), waiting(threads.submit(a.poll, None))
    assert_uses_no_cpu()
    a.close()
    assert polling.result(20)
    with pytest.raises(OSError, match="handle is closed"):
        receiving.result(20)
    with pytest.raises(EOFError):
        b.recv()


def test_a_long_message_is_refused_without_being_taken_in():
    a, b = sync.Pipe()
    a.send_bytes(bytes(80 * MiB))
    with memory_left(20 * MiB), pytest.raises(OSError, match="bad message length"):
        b.recv_bytes(10)


def test_an_idle_pipe_gives_its_memory_back():
    a, b = sync.Pipe()
    for sender, receiver in [(a, b), (b, a)]:
        sender.send(pattern(2_400_000))
        assert held_by(sender) > 2 * MiB
        receiver.recv()
    eventually(lambda: held_by(a) < 256 * KiB)


def test_a_sender_waits_at_max_buffered_and_each_direction_has_its_own(threads):
    a, b = sync.Pipe(max_buffered=MiB)
    for end in (a, b):
        end.send(pattern(MiB // 2))
        end.send(pattern(CLOG))
    sending = waiting(threads.submit(a.send, "next"))
    b.recv()
    waiting(sending)
    assert_same([b.recv(), b.recv()], [pattern(CLOG), "next"])
    sending.result()


def test_an_end_is_a_connection():
    assert all(type(end) is sync.PipeEnd and isinstance(end, Connection) for end in sync.Pipe())


def test_without_pickle_it_carries_what_an_endpoint_does():
    a, b = sync.Pipe(allow_pickle=False)
    for message in ({1, 2}, {"a": pattern(MiB)[::2], "b": datetime.date(2000, 1, 1)}):
        a.send(message)
        assert_same(b.recv(), message)


def test_options():
    a, b = sync.Pipe(allow_pickle=False, max_message_size=MiB)
    with pytest.raises(msgxfer.SerializationError, match="not registered"):
        a.send(object())
    with pytest.raises(msgxfer.MessageTooLarge):
        a.send(pattern(MiB))
    assert not b.poll()
    a.send_bytes(pickle.dumps(1))
    with pytest.raises(msgxfer.SerializationError, match="recv_bytes"):
        b.recv()
    with pytest.raises(TypeError, match="'token'"):
        sync.Pipe(token="secret")
    with pytest.raises(ValueError, match="spin"):
        sync.Pipe(spin=-1)
