"""Blocking streams against a server in another process: timeouts, Ctrl-C and slow functions."""

import contextlib
import itertools
import signal
import time

import numpy as np
import pytest

import msgxfer
from tests.support.data import MiB
from tests.support.fixtures import only
from tests.sync.test_signals_and_messages import Stop, installed

each_path = only("shm", "tcp")


def serve(ep):
    naps = []

    def count(end):
        yield from range(5)
        if end == "error":
            raise KeyError("rope_theta")

    def nap(seconds):
        naps.append(time.sleep(seconds))

    def late(_):
        try:
            ep.recv("go")
            yield from itertools.count()
        finally:
            ep.send("closed")

    functions = {
        "count": count,
        "endless": itertools.count,
        "large": lambda nbytes: (np.full(nbytes, value, np.uint8) for value in range(3)),
        "late": late,
        "nap": nap,
        "naps": lambda _: len(naps),
    }
    with contextlib.suppress(ConnectionError):
        ep.serve(lambda request: functions[request[0]](request[1]), tracebacks=True)


@each_path
def test_polling_gets_every_item(links):
    ep, _ = links.peer(serve)
    items, got = ep.stream(("large", 9 * MiB), timeout=0), []
    while True:
        with contextlib.suppress(TimeoutError):
            for item in items:
                got.append((item.min(), item.max()))
            break
    assert got == [(0, 0), (1, 1), (2, 2)]


@only("shm")
def test_a_poll_goes_on_with_an_item_while_the_server_keeps_up(links):
    ep, _ = links.peer(serve)
    items, polls = ep.stream(("large", 60 * MiB), timeout=0), 0
    while not ep.stats.messages_received:
        polls += ep.stats.bytes_buffered > 0
        time.sleep(0.02)
        with contextlib.suppress(TimeoutError):
            next(items)
    assert polls < 20  # At one ring's worth each, there would be 60.


@each_path
def test_a_loop_that_times_out_ends_the_call_even_if_its_error_is_kept(links):
    ep, _ = links.peer(serve)
    ep.request(("naps", None))
    with pytest.raises(TimeoutError, match="none was lost") as kept:
        for _ in ep.stream(("late", None), timeout=0.3):
            pass
    ep.send(None, "go")
    assert ep.recv(timeout=5) == "closed"
    assert kept.value.__traceback__


@each_path
def test_the_error_has_its_traceback_each_time(links):
    ep, _ = links.peer(serve)
    items = ep.stream(("count", "error"))
    for _ in range(2):
        with pytest.raises(msgxfer.RemoteError) as caught:
            list(items)
        assert 'raise KeyError("rope_theta")' in str(caught.value.__cause__)


@each_path
@pytest.mark.timeout(0)  # The test needs the timer.
@pytest.mark.parametrize("end", ["end", "error"])
def test_ctrl_c_loses_no_item_and_not_the_end(links, end):
    ep, _ = links.peer(serve)
    is_armed = False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise Stop

    def read(items, got):
        nonlocal is_armed
        try:
            is_armed = True
            for item in items:
                got += (item,)
        finally:
            is_armed = False

    with installed(interrupt, signal.SIGALRM), contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        for _ in range(1000):
            items, got, ending = ep.stream(("count", end)), [], None
            deadline = time.monotonic() + 10
            while ending is None and time.monotonic() < deadline:
                try:
                    read(items, got)
                    ending = "end"
                except msgxfer.RemoteError:
                    ending = "error"
                except Stop:
                    pass
            assert (got, ending) == (list(range(5)), end)


@each_path
def test_requests_that_timed_out_are_not_run_while_a_stream_is_open(links):
    ep, _ = links.peer(serve)
    with ep.stream(("endless", 0)) as items:
        next(items)
        for _ in range(20):
            with pytest.raises(TimeoutError):
                ep.request(("nap", 0.5), timeout=0.005)
        assert ep.request(("naps", None)) <= 2
