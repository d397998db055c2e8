"""A timeout is a cancellation: a receive has lost nothing, and a send has delivered nothing."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import threading
import time

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.sync.support import echo, stay_busy, waiting


@pytest.mark.parametrize("timeout", [0, 0.02, -1, np.float32(0.001)])
def test_each_call_times_out_and_leaves_the_connection_usable(ends, timeout):
    near, far = ends
    calls = {
        "recv with tag 7": lambda: near.recv(7, timeout=timeout),
        "recv_into with tag 7": lambda: near.recv_into(np.empty(3), 7, timeout=timeout),
        "recv_any": lambda: near.recv_any(timeout=timeout),
        "probe with tag 7": lambda: near.probe(7, timeout=timeout),
        "wait_closed": lambda: near.wait_closed(timeout=timeout),
    }
    for name, call in calls.items():
        began = time.monotonic()
        with pytest.raises(TimeoutError, match=f"^{name} timed out"):
            call()
        assert time.monotonic() - began >= timeout
    far.send("late", 7)
    assert near.recv(7) == "late"


@only("shm")
def test_a_bad_timeout_is_named_and_costs_nothing(ends):
    near, far = ends
    far.send("kept")
    for timeout, error in [("5", TypeError), (True, TypeError), (float("nan"), ValueError)]:
        with pytest.raises(error, match="timeout must be a number"):
            near.recv(timeout=timeout)
    assert near.recv(timeout=float("inf")) == "kept"


@only("shm", "unix")
def test_zero_takes_what_is_there_even_behind_other_messages(ends):
    near, far = ends
    for number in range(2000 if near.transport == "shm" else 100):
        far.send(number, "other")
    far.send(pattern(60 * KiB))
    assert near.probe(timeout=0).nbytes == 60 * KiB
    assert_same(near.recv(timeout=0), pattern(60 * KiB))
    assert near.recv_any(timeout=0) == ("other", 0)


@only("shm")
def test_zero_copies_a_whole_message_however_long_that_takes(ends, threads):
    near, far = ends
    sending = threads.submit(far.send, pattern(200 * MiB))
    assert sync.wait([near]) == [near]
    assert_same(near.recv_into(np.empty(200 * MiB, np.uint8), timeout=0), pattern(200 * MiB))
    sending.result()


def count(ep, size, total):
    for number in range(total):
        ep.send(np.full(size, number))
        time.sleep(number % 3 * 0.001)


@pytest.mark.parametrize("size", [1, 300_000])
def test_short_timeouts_lose_no_message(links, size):
    ep, _ = links.peer(count, size, 100)
    got, out = [], np.empty(size, np.int64)
    for attempt in itertools.count():
        timeout = attempt % 3 * 0.0002
        try:
            array = ep.recv_into(out, timeout=timeout) if attempt % 2 else ep.recv(timeout=timeout)
        except TimeoutError:
            continue
        except msgxfer.EndpointClosed:
            break
        assert (array == array[0]).all()
        got.append(array[0])
    assert got == list(range(100))


@pytest.mark.parametrize("size", [5, 250, 3000, 100_000, CLOG // 8])
def test_exactly_the_sends_that_returned_arrive(ends, threads, size):
    near, far = ends
    returned, timeouts = [], 0
    for number in range(10**6):
        try:
            near.send(np.full(size, number), timeout=timeouts % 2 * 0.005)
            returned.append(number)
        except TimeoutError as error:
            assert "nothing was delivered" in str(error)
            if (timeouts := timeouts + 1) == 4:
                break
    # These have left, so they need nothing more from their sender.
    assert [far.recv(timeout=20)[-1] for _ in returned] == returned
    rest = threads.submit(list, far)
    near.send("last")
    near.close()
    assert rest.result() == ["last"]


def flood(ep):
    for _ in range(10**7):
        ep.send(0, "other")


@only("shm", "tcp")
def test_other_traffic_doesnt_put_a_timeout_off(links):
    ep, _ = links.peer(flood, max_buffered=2**40)
    ep.recv("other")
    with pytest.raises(TimeoutError):
        ep.recv(timeout=0.01)
    assert ep.stats.messages_received < 10**7


def test_a_close_that_times_out_aborts(links, threads):
    ep, _ = links.peer(stay_busy)
    sending = waiting(threads.submit(ep.send, pattern(CLOG)))
    with pytest.raises(TimeoutError, match="close timed out"):
        ep.close(timeout=0.02)
    with pytest.raises(msgxfer.ConnectionLost):
        sending.result()


@only("shm", "unix")
def test_a_close_that_need_not_wait_takes_a_timeout_of_zero(ends):
    near, far = ends
    near.send("last")
    near.close(timeout=0)
    assert far.closed and list(far) == ["last"]


def test_connect_times_out():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(TimeoutError, match=address):
            sync.connect(address, timeout=0.05)
        with pytest.raises(msgxfer.ConnectError, match="connect_timeout"):
            sync.connect(address, connect_timeout=0.05)


def test_it_works_in_a_thread_whose_loop_is_running(links):
    async def cell():
        with links.connect(links.listen(echo).address) as ep:
            ep.send(pattern(3 * MiB))
            return ep.recv(timeout=20)

    assert_same(asyncio.run(cell()), pattern(3 * MiB))


def publish_versions(ep, size):
    for version in range(1, 6):
        ep.send({"a": np.full(size, version), "b": np.full(size, version)})


@pytest.mark.parametrize("size", [3000, MiB])
def test_polling_recv_into_shows_only_whole_versions(links, size):
    ep, _ = links.peer(publish_versions, size)
    weights, seen = {"a": np.zeros(size, np.int64), "b": np.zeros(size, np.int64)}, [0]
    while seen[-1] < 5:
        with contextlib.suppress(TimeoutError):
            ep.recv_into(weights, timeout=0)
            seen.append(seen[-1] + 1)
        assert {end for each in weights.values() for end in (each.min(), each.max())} == {seen[-1]}


def stop_in_mid_message(ep):
    ep.recv()
    array = np.ones(CLOG, np.uint8)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    ep.send(array)


@only("shm", "tcp")
def test_a_long_timeout_behind_a_stalled_sender_is_no_timeout_error(links):
    ep, child = links.peer(stop_in_mid_message)
    out = np.zeros(CLOG, np.uint8)
    ep.send("go")
    time.sleep(0.6)
    with pytest.raises(msgxfer.BufferTorn) as torn:
        ep.recv_into(out, timeout=1.1)
    assert not isinstance(torn.value, TimeoutError) and out.any() and not out.all()
    os.kill(child.pid, signal.SIGCONT)
    assert ep.recv_into(out).all()
