"""Threads that send, receive and close at once, and peers that die."""

import contextlib
import gc
import os
import time

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, pattern
from tests.support.fixtures import only
from tests.sync.support import assert_uses_no_cpu, echo, stay_busy, waiting


def echo_any(ep):
    with contextlib.suppress(msgxfer.EndpointClosed):
        while True:
            tag, message = ep.recv_any()
            ep.send(message, tag)


def test_each_thread_has_its_own_exchange(links, threads):
    ep, _ = links.peer(echo_any)

    def exchange(tag):
        for number in range(150):
            size = [1, 3000, 200_000][(number + tag) % 3 if number % 10 == 0 else 0]
            ep.send(np.full(size, number), tag)
            assert np.array_equal(ep.recv(tag), np.full(size, number))

    assert len(list(threads.map(exchange, range(8)))) == 8


def test_threads_share_one_stream_and_each_sees_it_in_order(links, threads):
    ep, _ = links.peer(echo)

    def send(sender):
        for number in range(500):
            ep.send((sender, number))

    receivers = [threads.submit(lambda: [ep.recv() for _ in range(500)]) for _ in range(4)]
    list(threads.map(send, range(4)))
    shares = [each.result() for each in receivers]
    everything = [(sender, number) for sender in range(4) for number in range(500)]
    assert sorted(message for share in shares for message in share) == everything
    for share in shares:
        assert sorted(share, key=lambda message: message[0]) == sorted(share)


def test_the_thread_that_has_waited_longest_is_served_first(ends, threads):
    near, far = ends
    receives = [waiting(threads.submit(near.recv)) for _ in range(3)]
    for number in range(3):
        far.send(number)
    assert [each.result() for each in receives] == [0, 1, 2]


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_any_thread_can_end_it_and_that_wakes_the_others(ends, threads, ending):
    near, _ = ends
    calls = [near.recv, near.recv_any, lambda: near.probe(1), lambda: near.recv_into(bytearray(1))]
    waiters = [waiting(threads.submit(call), 0.01) for call in calls]
    closed = waiting(threads.submit(near.wait_closed))
    getattr(near, ending)()
    expected = msgxfer.EndpointClosed if ending == "close" else msgxfer.ConnectionLost
    assert {type(each.exception(20)) for each in waiters} == {expected}
    closed.result(20)


@only("shm", "tcp")
@pytest.mark.parametrize("spin", [50e-6, 0.5])
def test_ending_it_while_other_threads_spin_and_copy(links, threads, spin):
    listener = links.listen(echo, spin=spin)

    def exchange(ep, size):
        with pytest.raises((msgxfer.EndpointClosed, msgxfer.ConnectionLost)):
            for _ in range(10**7):
                ep.send(np.full(size, 7))
                assert (ep.recv() == 7).all()

    for attempt in range(30):
        ep = links.connect(listener.address, spin=spin)
        busy = [threads.submit(exchange, ep, size) for size in (1, 50_000)[: 1 + attempt % 2]]
        busy.append(threads.submit(pytest.raises, msgxfer.Error, ep.recv, "never"))
        time.sleep(attempt * 0.0002)
        enders = [threads.submit(ep.abort if attempt % 3 else ep.close) for _ in range(2)]
        for each in enders + busy:
            each.result(30)


def test_a_killed_peer_wakes_every_thread(links, threads):
    ep, process = links.peer(stay_busy)
    assert ep.recv() == "ready"
    calls = [ep.recv, ep.recv_any, ep.probe, lambda: ep.send(pattern(CLOG))]
    waiters = [waiting(threads.submit(call)) for call in calls]
    process.kill()
    assert {type(each.exception(20)) for each in waiters} == {msgxfer.ConnectionLost}


def test_a_killed_peer_wakes_a_lone_receive(links, threads):
    ep, process = links.peer(stay_busy)
    assert ep.recv() == "ready"
    receiving = waiting(threads.submit(ep.recv))
    process.kill()
    assert type(receiving.exception(20)) is msgxfer.ConnectionLost


@pytest.mark.parametrize("count", [1, 3])
def test_waiting_threads_use_no_cpu(ends, threads, count):
    near, far = ends
    for number in range(20):
        far.send(number)
        near.recv()
    receives = [threads.submit(near.recv) for _ in range(count)]
    assert_uses_no_cpu()
    for _ in receives:
        far.send("over")
    assert {each.result() for each in receives} == {"over"}


def compute_until(ep, flag):
    ep.send("computing")
    while not flag.exists():
        time.sleep(0.01)
    ep.send(np.array_equal(ep.recv(), pattern(CLOG)))


def test_a_large_send_waits_while_its_peer_computes(links, threads, tmp_path):
    ep, _ = links.peer(compute_until, tmp_path / "done")
    ep.recv()
    sending = waiting(threads.submit(ep.send, pattern(CLOG)), 0.2)
    (tmp_path / "done").touch()
    assert ep.recv()
    sending.result()


@only("shm")
def test_a_decoder_can_use_its_own_endpoint(ends):
    near, far = ends

    class Meddler:
        pass

    msgxfer.register(Meddler, encode=lambda _: 0, decode=near.send)
    far.send(Meddler())
    far.send("next")
    assert near.recv() is None
    assert (near.recv(), far.recv()) == ("next", 0)


@only("shm", "tcp")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_even_if_a_thread_was_in_a_call(ends, threads):
    near, far = ends
    receiving = waiting(threads.submit(near.recv))
    if not (pid := os.fork()):
        try:
            near.close()
            near.send("from the child")
        except RuntimeError as error:
            os._exit(0 if "parent process" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    far.send("still there")
    assert receiving.result() == "still there"


@only("shm", "tcp")
def test_an_endpoint_that_is_dropped_warns_and_aborts(links):
    listener = links.listen()
    dropped = msgxfer.sync.connect(listener.address)
    far = links.accept(listener)
    with pytest.warns(ResourceWarning, match="unclosed <Endpoint"):
        del dropped
        gc.collect()
    with pytest.raises(msgxfer.ConnectionLost):
        far.recv()
