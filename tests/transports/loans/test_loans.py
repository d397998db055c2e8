"""Large frames go through pipes where they can, and through the ring where they can't."""

import asyncio
import collections
import contextlib
import ctypes
import errno
import logging
import os
import platform
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from tests.faults.shortages import descriptors_left
from tests.faults.test_forks import in_a_fork
from tests.support.data import MiB, assert_same, pattern
from tests.support.early_loans import lend_early
from tests.support.fixtures import only
from tests.support.tasks import cancel, stages, start, turns, until

pytestmark = [
    only("shm"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a loan needs two cores"),
]

LARGE = 32 * MiB + 13
NOBODY = 65534


class LoanLog(logging.Handler):
    """Adds up what the debug log says of loans, by its verb and the peer."""

    def __init__(self):
        super().__init__()
        self.nbytes = collections.Counter()

    def emit(self, record):
        if verb := re.search("lending|took|borrowing", record.msg):
            self.nbytes[verb[0], record.args[0]] += record.args[1]

    def start(self):
        self.nbytes.clear()
        LOGGER.setLevel(logging.DEBUG)
        LOGGER.addHandler(self)


LOGGER, LOG = logging.getLogger("msgxfer"), LoanLog()


@pytest.fixture(autouse=True)
def _logged_loans():
    LOG.start()
    yield
    LOGGER.removeHandler(LOG)
    LOGGER.setLevel(logging.NOTSET)


def lend_early_and_log():
    """For a child process, which has no fixtures."""
    lend_early()
    LOG.start()


def through_ring(ep):
    """The payload bytes that were sent and not taken as a loan."""
    return ep.stats.bytes_sent - LOG.nbytes["took", ep.peer_address]


def pump_threads():
    count = 0
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has just ended.
            count += Path(f"/proc/self/task/{task}/comm").read_text() == "msgxfer-pump\n"
    return count


async def until_borrowed(ep):
    """Return in the turn in which the receiver's threads have started."""
    async with asyncio.timeout(10):
        while not LOG.nbytes["borrowing", ep.peer_address]:
            await asyncio.sleep(0)


MESSAGES = {
    "an array": lambda: pattern(LARGE),
    "at an odd address": lambda: pattern(LARGE + 3)[3:],
    "read-only": lambda: np.frombuffer(pattern(LARGE).tobytes(), np.uint8),
    "fortran": lambda: pattern(32 * MiB).view(np.int32).reshape(2048, -1).T,
    "bytes": lambda: pattern(LARGE).tobytes(),
    "bytearray": lambda: bytearray(pattern(LARGE)),
    "two among small ones": lambda: [pattern(9), pattern(LARGE, 1), 7, pattern(LARGE, 2), b"end"],
    "many, and none large": lambda: [
        pattern(size, n) for n, size in enumerate([MiB // 4, 3] * 150)
    ],
}


@pytest.mark.parametrize("kind", MESSAGES)
@pytest.mark.parametrize("is_asked_for", [True, False])
async def test_a_large_frame_goes_beside_the_ring(pair, kind, is_asked_for):
    client, server = pair
    message = MESSAGES[kind]()
    if is_asked_for:
        got, _ = await asyncio.gather(server.recv(), client.send(message))
    else:
        await client.send(message)
        got = await server.recv()
    assert_same(got, message)
    assert through_ring(client) < 4 * MiB
    assert client.stats.bytes_by_channel == {"shm": client.stats.bytes_sent}
    await until(lambda: pump_threads() == 0)


async def send_with_defaults(ep, parent, size):
    LOG.start()
    await ep.send(pattern(size))
    return through_ring(ep)


@pytest.mark.parametrize(("size", "is_lent"), [(64 * MiB, False), (100 * MiB, True)])
async def test_the_size_from_which_frames_are_lent(link, size, is_lent):
    ep, child = await link.peer(send_with_defaults, size)
    assert_same(await ep.recv(), pattern(size))
    assert (await child.hear() < 4 * MiB) == is_lent


async def test_a_mapped_file_is_lent_and_filled(pair, tmp_path):
    client, server = pair
    pattern(LARGE).tofile(tmp_path / "source")
    source = np.asarray(np.memmap(tmp_path / "source", mode="r"))
    out = np.asarray(np.memmap(tmp_path / "out", mode="w+", shape=LARGE))
    await asyncio.gather(server.recv_into(out), client.send(source))
    assert_same(np.fromfile(tmp_path / "out", np.uint8), pattern(LARGE))
    assert through_ring(client) < 4 * MiB


async def test_both_directions_at_once_and_moves_between(pair):
    async def exchange(ep, seed):
        shared = msgxfer.shared_empty(100, np.uint8)
        shared[:] = seed
        await ep.send(pattern(LARGE, seed))
        await ep.send([shared, pattern(LARGE, seed + 1)], move=True)

    sending = asyncio.gather(exchange(pair[0], 1), exchange(pair[1], 3))
    for ep, seed in zip(pair, (3, 1), strict=True):
        assert_same(await ep.recv(), pattern(LARGE, seed))
        assert_same(await ep.recv(), [np.full(100, seed, np.uint8), pattern(LARGE, seed + 1)])
    await sending
    assert max(map(through_ring, pair)) < 8 * MiB


async def test_more_transfers_than_a_process_has_loans(link):
    pairs = [await link.pair() for _ in range(5)]
    sends = [client.send(pattern(LARGE, seed)) for seed, (client, _) in enumerate(pairs)]
    got = await asyncio.gather(*[server.recv() for _, server in pairs], *sends)
    assert_same(got[:5], [pattern(LARGE, seed) for seed in range(5)])
    assert {through_ring(client) >= LARGE for client, _ in pairs} == {True, False}


async def test_a_strided_out_declines_only_its_own_message(pair):
    client, server = pair
    grid = np.zeros((LARGE, 2), np.uint8)
    await asyncio.gather(server.recv_into(grid[:, 0]), client.send(pattern(LARGE)))
    assert_same(grid[:, 0], pattern(LARGE))
    assert not grid[:, 1].any()
    got, _ = await asyncio.gather(server.recv(), client.send(pattern(LARGE, 1)))
    assert_same(got, pattern(LARGE, 1))
    assert LARGE <= through_ring(client) < LARGE + 4 * MiB


async def test_a_model_is_lent_straight_into_its_arrays(pair):
    client, server = pair
    model = {n: pattern(size, n) for n, size in enumerate([MiB // 4 + 1, 1, 0] * 120)}
    out = {n: np.zeros_like(array) for n, array in model.items()}
    await asyncio.gather(server.recv_into(out), client.send(model))
    assert_same(out, model)
    assert through_ring(client) < 4 * MiB


async def test_when_a_run_is_declined_its_frames_are_lent_one_by_one(pair):
    client, server = pair
    message = [pattern(LARGE), pattern(8 * MiB, 1)]
    out = [np.zeros(LARGE, np.uint8), np.zeros((8 * MiB, 2), np.uint8)[:, 0]]
    await asyncio.gather(server.recv_into(out), client.send(message))
    assert_same([each.copy() for each in out], message)
    assert 8 * MiB <= through_ring(client) < 12 * MiB


async def test_a_crowd_of_tiny_arrays_takes_the_ring(pair):
    client, server = pair
    message = [pattern(1000, n) for n in range(20_000)]
    got, _ = await asyncio.gather(server.recv(), client.send(message))
    assert_same(got, message)
    assert through_ring(client) == client.stats.bytes_sent


async def test_a_cancelled_recv_into_stops_the_threads_that_fill_it(pair):
    client, server = pair
    out, message = np.empty(256 * MiB, np.uint8), pattern(256 * MiB)
    receiving = await start(server.recv_into(out))
    sending = await start(client.send(message))
    await until_borrowed(server)
    assert await cancel(receiving)
    out[::4096] = 0
    assert_same(await server.recv(), message)
    await sending
    assert not out[::4096].any()


async def test_a_recv_into_that_comes_during_a_loan(pair):
    client, server = pair
    sending = await start(client.send(pattern(LARGE)))
    await until_borrowed(server)
    assert_same(await server.recv_into(np.empty(LARGE, np.uint8)), pattern(LARGE))
    await sending


async def test_a_send_cancelled_at_any_stage_is_whole_or_absent(pair):
    client, server = pair
    for count, _ in zip(stages(), range(16), strict=False):
        message = pattern(LARGE, count)
        receiving = await start(server.recv())
        sending = await start(client.send(message))
        await turns(count)
        await cancel(sending)
        message[:] = 0
        await client.send("next")
        if isinstance(got := await receiving, np.ndarray):
            assert_same(got, pattern(LARGE, count))
            got = await server.recv()
        assert got == "next"
    await until(lambda: pump_threads() == 0)


@pytest.mark.parametrize("side", [0, 1])
async def test_an_abort_during_a_loan(pair, side):
    client, server = pair
    receiving = await start(server.recv())
    sending = await start(client.send(pattern(256 * MiB)))
    await until_borrowed(server)
    pair[side].abort()
    for task in (receiving, sending):
        with pytest.raises(msgxfer.ConnectionLost):
            await task
    await until(lambda: pump_threads() == 0)


async def send_short_of_descriptors(ep, parent, count):
    lend_early_and_log()
    with descriptors_left(count):
        await ep.send(pattern(LARGE))
    return through_ring(ep)


async def receive_short_of_descriptors(ep, parent, count):
    with descriptors_left(count):
        parent.tell()
        got = await ep.recv()
    assert_same(got, pattern(LARGE))


@pytest.mark.parametrize("count", [0, 2, 4])
async def test_a_sender_short_of_descriptors(link, count):
    ep, child = await link.peer(send_short_of_descriptors, count)
    assert_same(await ep.recv(), pattern(LARGE))
    assert await child.hear() >= LARGE


@pytest.mark.parametrize("count", [0, 2])
async def test_a_receiver_short_of_descriptors(link, count):
    ep, child = await link.peer(receive_short_of_descriptors, count)
    await child.hear()
    await ep.send(pattern(LARGE))
    await child.hear()
    assert through_ring(ep) >= LARGE


def forbid_vmsplice():
    """As the seccomp profiles of some container runtimes do."""
    load_number, skip_unless_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    instructions = [
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, {"x86_64": 278, "aarch64": 75}[platform.machine()]),
        (answer, 0, 0, refuse | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0


def pin_to_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


async def echo_under(ep, parent, restrict):
    lend_early_and_log()
    restrict()
    parent.tell()
    await ep.send(await ep.recv())
    return through_ring(ep)


@pytest.mark.parametrize(
    ("restrict", "still_borrows"), [(forbid_vmsplice, True), (pin_to_one_core, False)]
)
async def test_a_restricted_peer_uses_the_ring(link, restrict, still_borrows):
    ep, child = await link.peer(echo_under, restrict)
    await child.hear()
    await ep.send(pattern(LARGE))
    assert_same(await ep.recv(), pattern(LARGE))
    assert await child.hear() >= LARGE
    assert (through_ring(ep) < LARGE) == still_borrows


async def echo_as_nobody(parent, address):
    await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 0)  # Imports while it still can.
    lend_early_and_log()
    os.seteuid(NOBODY)
    async with msgxfer.connect(address) as ep:
        await ep.send(await ep.recv())
    return through_ring(ep)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
async def test_nothing_is_lent_to_another_user(link):
    listener = await link.listen()
    child = link.child(echo_as_nobody, listener.address)
    ep = await link.accept(listener)
    await ep.send(pattern(LARGE))
    assert_same(await ep.recv(), pattern(LARGE))
    assert await child.hear() >= LARGE
    assert through_ring(ep) >= LARGE
    assert not LOG.nbytes["lending", ep.peer_address]


async def fork_with_every_loan_out(parent):
    lend_early_and_log()

    async def pair(stack):
        listener = await stack.enter_async_context(msgxfer.listen("shm://127.0.0.1:0"))
        ends = await asyncio.gather(msgxfer.connect(listener.address), listener.accept())
        for ep in ends:
            stack.callback(ep.abort)
        return ends

    async def lend_again():
        async with contextlib.AsyncExitStack() as stack:
            client, server = await pair(stack)
            _, got = await asyncio.gather(client.send(pattern(LARGE)), server.recv())
            assert_same(got, pattern(LARGE))
            assert through_ring(client) < 4 * MiB

    async with contextlib.AsyncExitStack() as stack:
        clients = [(await pair(stack))[0] for _ in range(2)]
        array = pattern(LARGE)
        sends = [asyncio.create_task(client.send(array)) for client in clients]
        while not all(LOG.nbytes["lending", client.peer_address] for client in clients):
            await asyncio.sleep(0)
        in_a_fork(lambda: asyncio.run(lend_again()))
        await asyncio.gather(*sends)


async def test_a_forked_child_has_loans_of_its_own(link):
    await link.child(fork_with_every_loan_out).hear()
