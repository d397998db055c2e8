"""Ctrl-C ends a wait and leaves the connection usable, and a signal handler can make calls."""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
import traceback
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.sync.support import echo, waiting


@contextlib.contextmanager
def signalled(number=signal.SIGINT, after=0.05):
    timer = threading.Timer(after, os.kill, (os.getpid(), number))
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def handling(handler, after=0.05):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        with signalled(signal.SIGUSR1, after):
            yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


@contextlib.contextmanager
def handling_cpu_timer(handler, interval=0):
    """The timer counts CPU time, so it goes off within the work."""
    previous = signal.signal(signal.SIGPROF, handler)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.001, interval)
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.fixture(params=[False, True], ids=["alone", "in company"])
def maybe_company(request, threads):
    """In one of the two runs, another thread waits on the endpoint too."""
    return lambda ep: waiting(threads.submit(ep.recv, "other")) if request.param else None


@contextlib.contextmanager
def held_still(ep):
    """A call that waits would otherwise move it, and so finish a send to it."""
    has_lock, may_go = threading.Event(), threading.Event()
    holder = threading.Thread(target=ep._calls.do, args=[lambda: (has_lock.set(), may_go.wait())])
    holder.start()
    has_lock.wait()
    try:
        yield
    finally:
        may_go.set()
        holder.join()


def test_ctrl_c_ends_every_kind_of_wait(ends, threads, maybe_company):
    near, far = ends
    other = maybe_company(near)
    out = np.zeros(3)
    calls = [near.recv, near.probe, near.wait_closed, lambda: near.recv_into(out)]
    with held_still(far):
        for call in [*calls, lambda: sync.wait([near]), lambda: near.send(pattern(CLOG))]:
            with pytest.raises(KeyboardInterrupt), signalled():
                call()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    receiving = threads.submit(far.recv)
    near.send("next")
    assert receiving.result() == "next"
    far.send(np.ones(3))
    far.send("too", "other")
    assert_same(near.recv(), np.ones(3))
    assert not out.any() and (other is None or other.result() == "too")


def tally(ep):
    whole = 0
    for message in ep:
        if type(message) is str:
            ep.send(whole)
        else:
            whole += np.array_equal(message, pattern(16 * MiB))
            assert whole


def test_ctrl_c_in_the_thick_of_a_large_send_is_a_cancellation(links):
    ep, _ = links.peer(tally)
    array, returned = pattern(16 * MiB), 0
    for attempt in range(8):
        with pytest.raises(KeyboardInterrupt), signalled(after=0.02 + attempt * 0.003):
            for _ in range(10**4):
                ep.send(array)
                returned += 1
    ep.send("how many?")
    assert returned <= ep.recv() <= returned + 8


@only("shm")
def test_ctrl_c_ends_accept_and_closes_a_listener_that_serves_forever(links):
    with pytest.raises(KeyboardInterrupt), signalled():
        links.listen().accept()
    listener = links.listen(echo)
    ep = links.connect(listener.address)
    with pytest.raises(KeyboardInterrupt), signalled():
        listener.serve_forever()
    with pytest.raises(msgxfer.ConnectionLost):
        ep.recv()


def test_a_handler_can_send_and_close_while_its_thread_waits(links, maybe_company):
    ep, _ = links.peer(echo)
    maybe_company(ep)
    with handling(lambda: ep.send("from the handler")):
        assert ep.recv() == "from the handler"
    with pytest.raises(msgxfer.EndpointClosed), handling(ep.close):
        ep.recv()


def test_ctrl_c_ends_a_pipes_waits(threads):
    near, far = sync.Pipe()
    with near, far:
        near.send(pattern(2 * CLOG))
        for call in (near.recv, lambda: near.poll(None), lambda: near.send(pattern(CLOG))):
            with pytest.raises(KeyboardInterrupt), signalled():
                call()
        assert len(far.recv()) == 2 * CLOG and not far.poll()
        receiving = threads.submit(far.recv)
        near.send("next")
        assert receiving.result() == "next"
        assert not far.poll()


class Alarm(Exception):
    pass


def sound_the_alarm():
    raise Alarm


def stream(ep, size):
    for number in range(10**7):
        ep.send(np.full(size, number))


@pytest.mark.parametrize("size", [10, 12_000, 700_000])
def test_a_handler_that_raises_or_sends_leaves_a_busy_connection_usable(links, size):
    ep, _ = links.peer(stream, size)
    last = -1
    for attempt in range(20):
        handler = sound_the_alarm if attempt % 2 else lambda: (ep.send("hi"), sound_the_alarm())
        with pytest.raises(Alarm), handling(handler, after=0.003):
            for _ in range(10**6):
                array = ep.recv()
                assert last < array[0] == array[-1]
                last = array[0]


def stream_many_sizes(ep):
    for number in range(10**7):
        ep.send(np.full(10 ** (number % 6), number))


@pytest.mark.parametrize("timeout", [None, 0])
def test_a_handler_never_runs_inside_a_transport(links, maybe_company, timeout):
    ep, _ = links.peer(stream_many_sizes)
    maybe_company(ep)
    stacks = []

    def note_stack(*_):
        stacks.append([frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)])

    with handling_cpu_timer(note_stack, interval=0.001):
        for _ in range(10**6):
            with contextlib.suppress(TimeoutError):
                ep.recv(timeout=timeout)
            if len(stacks) > 300:
                break
    assert len(stacks) > 300
    files = {file for stack in stacks for file in stack}
    assert not {file for file in files if "/transports/" in file or file.endswith("/ssl.py")}


def drain(ep):
    while True:
        ep.recv_any()


def test_a_handler_can_always_make_a_call_among_busy_sends(links, maybe_company):
    ep, _ = links.peer(drain)
    maybe_company(ep)
    handled = []
    for _ in range(100):
        repeat_until_alarm(
            lambda: ep.send(1), lambda *_: (handled.append(ep.send(2)), sound_the_alarm())
        )
    assert len(handled) == 100


@dataclasses.dataclass
class Signalling:
    pass


msgxfer.register(
    Signalling, encode=lambda _: signal.raise_signal(signal.SIGUSR1), decode=lambda _: Signalling()
)


def test_a_handler_within_an_encoder_can_wait_while_another_thread_polls(links, threads):
    ep, _ = links.peer(drain)
    other = waiting(threads.submit(ep.recv, "other"))
    with (
        pytest.raises(msgxfer.SerializationError, match="TimeoutError"),
        handling(lambda: ep.recv(timeout=0.05), after=60),
    ):
        ep.send(Signalling())
    ep.close()
    with pytest.raises(msgxfer.EndpointClosed):
        other.result()


def test_a_handler_that_raises_never_leaves_an_abort_half_done(ends):
    near, far = ends

    def signal_on_closing_the_socket(frame, event, _):
        if event == "call" and frame.f_code is socket.socket.close.__code__:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(Alarm), handling(sound_the_alarm, after=60):
        sys.setprofile(signal_on_closing_the_socket)
        try:
            near.abort()
        finally:
            sys.setprofile(None)
    with pytest.raises(msgxfer.ConnectionLost):
        far.recv(timeout=10)


def alarm_without_arguments(number, frame):
    del number, frame
    raise Alarm


def repeat_until_alarm(call, handler=alarm_without_arguments):
    with pytest.raises(Alarm), handling_cpu_timer(handler):
        for _ in range(10**6):
            call()


# Making each of these anew calls for Python code, here or in a library.
MESSAGES = {
    "dates": lambda: np.zeros(10, "M8[s]"),
    "records": lambda: np.zeros(3000, "i1,f8"),
    "standard values": lambda: [{1, 2}, Decimal(3), Path("a"), date(2000, 1, 1)],
    "large tensor": lambda: pytest.importorskip("torch").zeros(40_000),
}


def repeat(ep, kind):
    message = MESSAGES[kind]()
    for _ in range(10**7):
        ep.send(message)


@only("shm")
@pytest.mark.parametrize("kind", MESSAGES)
def test_what_a_handler_raises_is_not_blamed_on_the_message(links, kind):
    expected = repr(MESSAGES[kind]())
    ep, _ = links.peer(repeat, kind)
    wrapped = functools.partial(lambda *_: sound_the_alarm(), "an argument")
    for handler in [alarm_without_arguments, wrapped] * 100:
        repeat_until_alarm(ep.recv, handler)
        assert repr(ep.recv()) == expected


def test_what_a_handler_raises_gets_out_of_encoding():
    encode = functools.partial(msgxfer.serialize, MESSAGES["standard values"]())
    encode()
    for _ in range(100):
        repeat_until_alarm(encode)


@dataclasses.dataclass
class Circular:
    pass


def raise_from_itself(_):
    error = ValueError("its own cause")
    raise error from error


msgxfer.register(Circular, encode=lambda _: 0, decode=raise_from_itself)


@only("shm")
def test_a_decoders_error_that_is_its_own_cause_is_reported(ends):
    near, far = ends
    far.send(Circular())
    with pytest.raises(msgxfer.SerializationError, match="its own cause"):
        near.recv()


def stream_in_fortran_order(ep, size):
    for number in range(10**7):
        ep.send(np.full((size, size), number, order="F"))


@only("shm", "tcp")
@pytest.mark.parametrize("size", [10, 60])
def test_a_handler_that_raises_leaves_a_transposing_recv_into_usable(links, size):
    ep, _ = links.peer(stream_in_fortran_order, size)
    out, last = np.zeros((size, size), np.int64), -1
    for _ in range(100):
        repeat_until_alarm(lambda: ep.recv_into(out))
        ep.recv_into(out)
        assert last < out.min() == out.max()
        last = out.max()


OUTS = {
    "array": lambda size: np.zeros(size, np.int64),
    "strided": lambda size: np.zeros((size, 2), np.int64)[:, 0],
    "tensor": lambda size: pytest.importorskip("torch").from_numpy(np.zeros(size, np.int64)),
}


@only("shm", "tcp")
@pytest.mark.parametrize("size", [10, 3000])
@pytest.mark.parametrize("kind", OUTS)
def test_a_handler_that_raises_leaves_recv_into_usable(links, kind, size):
    ep, _ = links.peer(stream, size)
    out, last = OUTS[kind](size), -1
    for _ in range(100):
        repeat_until_alarm(lambda: ep.recv_into(out))
        ep.recv_into(out)
        assert last < out[0] == out[-1]
        last = int(out[0])


@only("shm")
def test_a_handler_in_c_stays_in_place(ends, tmp_path):
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGINT, dump, chain=True)
        try:
            with pytest.raises(KeyboardInterrupt), signalled():
                ends[0].probe()
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_a_handler_in_c_stays_in_place" in (tmp_path / "dump").read_text()
