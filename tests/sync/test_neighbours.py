"""A call that waits moves the process's other idle endpoints, and a poll keeps up with a sender."""

import multiprocessing
import time
import warnings

import numpy as np
import pytest

from msgxfer import sync
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.sync.support import assert_uses_no_cpu, echo, waiting

near_and_far = only("shm", "tcp")


def be_a_rank(pipe, transport, rank, sizes):
    with sync.listen(transport.new_address(), **transport.listen_options) as listener:
        pipe.send(listener.address)
        right = sync.connect(pipe.recv(), **transport.connect_options)
        left = listener.accept()
    seen = []
    with left, right:
        for size in sizes:
            edge, halo = np.full(size, rank, np.uint8), np.empty(size, np.uint8)
            right.send(edge, timeout=30)
            left.send(edge, timeout=30)
            for values in (left.recv(timeout=30), right.recv_into(halo, timeout=30)):
                seen.append((len(values), values.min(), values.max()))
    pipe.send(seen)


def test_four_ranks_that_all_send_first_exchange_their_halos(transport, fork_server):
    sizes = [4 * MiB, 64 * MiB, 100 * MiB] if transport.name == "shm" else [4 * MiB, 64 * MiB]
    context = multiprocessing.get_context("forkserver")
    pipes, ranks = [context.Pipe() for _ in range(4)], []
    try:
        for rank, (_, theirs) in enumerate(pipes):
            ranks.append(context.Process(target=be_a_rank, args=(theirs, transport, rank, sizes)))
            ranks[-1].start()
            theirs.close()
        for rank, address in enumerate([ours.recv() for ours, _ in pipes]):
            pipes[rank - 1][0].send(address)
        for rank, (ours, _) in enumerate(pipes):
            sides = (rank - 1) % 4, (rank + 1) % 4
            assert ours.recv() == [(size, side, side) for size in sizes for side in sides]
    finally:
        for process, (ours, _) in zip(ranks, pipes, strict=False):
            process.kill()
            process.join()
            process.close()
            ours.close()


def test_one_thread_can_send_a_large_message_to_itself(ends):
    near, far = ends
    near.send(pattern(20 * MiB), timeout=20)
    assert_same(far.recv(timeout=20), pattern(20 * MiB))


def send_then_tell(bulk, transport, address):
    with sync.connect(address, **transport.connect_options) as control:
        for _ in bulk:
            bulk.send(pattern(20 * MiB))
            control.send("sent")


@pytest.fixture
def bulk_and_control(links):
    """Each message on `bulk` asks for a large one, and `control` tells when that has left."""
    listener = links.listen()
    bulk, _ = links.peer(send_then_tell, links.transport, listener.address)
    return bulk, links.accept(listener)


@near_and_far
@pytest.mark.parametrize("call", ["recv", "wait"])
def test_a_wait_on_one_endpoint_takes_in_anothers_message(bulk_and_control, call):
    bulk, control = bulk_and_control
    bulk.send(None)
    if call == "wait":
        assert sync.wait([control], 20) == [control]
    assert control.recv(timeout=20) == "sent"
    assert_same(bulk.recv(timeout=20), pattern(20 * MiB))


def send_then(ep, call, transport, address):
    if call == "recv":
        with sync.Publisher(address, **transport.listen_options) as publisher:
            ep.send(publisher.address)
            ep.recv()
            ep.send(pattern(20 * MiB))
            publisher.publish("sent")
        return
    ep.send(pattern(20 * MiB))
    if call == "accept":
        sync.connect(address, **transport.connect_options).close()
    else:
        with sync.listen(address, **transport.listen_options) as listener:
            listener.accept().wait_closed()


@near_and_far
@pytest.mark.parametrize("call", ["accept", "connect", "recv"])
def test_a_wait_that_is_on_no_endpoint_takes_in_a_message_too(links, call):
    listener, options = links.listen(), links.transport.connect_options
    if call != "accept":
        listener.close()
    ep, _ = links.peer(send_then, call, links.transport, listener.address)
    if call == "accept":
        links.accept(listener)
    elif call == "connect":
        links.connect(listener.address, retry_for=20).close()
    else:
        with sync.Subscriber(ep.recv(timeout=20), **options) as subscriber:
            ep.send("subscribed")
            assert subscriber.recv(timeout=20) == "sent"
    assert_same(ep.recv(timeout=20), pattern(20 * MiB))


@only("shm")
def test_an_accept_moves_an_endpoint_that_was_made_after_it_began(links, threads):
    listener = links.listen()
    accepting = waiting(threads.submit(links.accept, listener))
    ep, _ = links.peer(send_then, "accept", links.transport, listener.address)
    accepting.result()
    assert_same(ep.recv(timeout=20), pattern(20 * MiB))


@only("shm")
def test_an_accept_that_minds_others_uses_no_cpu(links, threads):
    listener, _ = links.listen(), links.pair()
    accepting = waiting(threads.submit(links.accept, listener))
    assert_uses_no_cpu()
    links.connect(listener.address)
    assert not accepting.result().closed


@near_and_far
def test_it_takes_up_an_endpoint_that_another_thread_has_left(bulk_and_control, threads):
    bulk, control = bulk_and_control
    for _ in range(3):
        told = waiting(threads.submit(control.recv, timeout=20))
        bulk.send(None)
        assert told.result() == "sent"
        assert_same(bulk.recv(timeout=20), pattern(20 * MiB))


@only("shm")
def test_it_moves_an_endpoint_on_which_another_thread_makes_calls_that_never_read(ends, threads):
    near, far = ends
    sending = threads.submit(near.send, pattern(8 * MiB), timeout=10)
    while not sending.done():
        assert far.stats.messages_sent == 0
        time.sleep(0.001)
    sending.result()
    assert_same(far.recv(timeout=20), pattern(8 * MiB))


@near_and_far
def test_when_the_minding_call_ends_another_takes_over(links, bulk_and_control, threads):
    bulk, control = bulk_and_control
    near, far = links.pair()
    first = waiting(threads.submit(far.recv, timeout=20))
    second = waiting(threads.submit(control.recv, timeout=20))
    assert_uses_no_cpu()
    near.send("end")
    assert first.result() == "end"
    bulk.send(None)
    assert second.result() == "sent"


@near_and_far
def test_a_wait_that_minds_others_goes_back_to_sleep(links, threads):
    (near, far), (other, _) = links.pair(), links.pair()
    ready = waiting(threads.submit(sync.wait, [far], 20))
    other.send("to a neighbour")
    far.send("from the one that is waited for")
    assert_uses_no_cpu()
    near.send("end")
    assert ready.result() == [far]


@near_and_far
def test_an_endpoint_that_is_being_minded_can_be_used_closed_and_dropped(links, threads):
    (near, far), (echoing, _) = links.pair(), links.peer(echo)
    minding = waiting(threads.submit(far.recv, timeout=60))
    for number in range(30):
        echoing.send(pattern(2 * MiB) + number)
        time.sleep(0.001 * number)
        assert_same(echoing.recv(timeout=20), pattern(2 * MiB) + number)
    listener = links.listen()
    dropped = sync.connect(listener.address, **links.transport.connect_options)
    bereft = links.accept(listener)
    time.sleep(0.05)
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        del dropped
    bereft.wait_closed(timeout=10)
    echoing.close(timeout=10)
    assert_uses_no_cpu()
    near.send("end")
    assert minding.result() == "end"


def send_when_asked(ep):
    ep.send(pattern(ep.recv()))
    ep.recv()


@only("shm")
@pytest.mark.parametrize("call", ["pending", "recv", "wait"])
def test_a_poll_goes_on_while_the_sender_keeps_up(links, call):
    def has_come():
        if call == "recv":
            try:
                return len(ep.recv(timeout=0))
            except TimeoutError:
                return False
        return ep.pending() if call == "pending" else sync.wait([ep], 0)

    ep, _ = links.peer(send_when_asked)
    ep.send(60 * MiB)
    ep.probe(timeout=20)
    polls = 1
    while not has_come():
        polls += 1
        time.sleep(0.02)
    assert polls < 20  # At one ring's worth each, there would be 60.
