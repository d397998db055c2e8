"""Running out of descriptors or memory is a clear error, and passes when the shortage does."""

import asyncio
import contextlib
import logging
import logging.handlers
import resource
import time

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from tests.conformance.programs import echo
from tests.faults.shortages import LIMIT, descriptors_left, limited, memory_left
from tests.faults.traces import held
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start, until


def assert_names_the_limit(text):
    assert f"limit is {LIMIT} file descriptors" in text, text


async def connect_with_ever_more_descriptors(parent, transport, address):
    options, before = transport.connect_options, held()
    for count in range(50):
        try:
            with descriptors_left(count):
                ep = await msgxfer.connect(address, **options)
        except msgxfer.ConnectError as error:
            assert_names_the_limit(str(error))
            assert held() == before
        else:
            await ep.close()
            return count


async def test_a_client_short_at_each_step_names_the_limit(link, transport):
    listener = await link.listen(echo)
    assert await link.child(connect_with_ever_more_descriptors, transport, listener.address).hear()


async def serve_short_of_descriptors(parent, transport, count):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("msgxfer").addHandler(log)
    options = transport.listen_options
    with descriptors_left(0), pytest.raises(msgxfer.ListenError) as caught:
        msgxfer.listen(transport.new_address(), **options)
    assert_names_the_limit(str(caught.value))
    async with msgxfer.listen(transport.new_address(), echo, **options) as listener:
        parent.tell(listener.address)
        await parent.hear()
        with descriptors_left(count):
            parent.tell()
            await until(lambda: log.buffer)
            cpu = time.process_time()
            await asyncio.sleep(0.3)
            parent.tell(([entry.getMessage() for entry in log.buffer], time.process_time() - cpu))
        parent.tell()
        await parent.hear()


async def listener_short_of(link, count):
    child = link.child(serve_short_of_descriptors, link.transport, count)
    address = await child.hear()
    established = await link.connect(address)
    await established.send("before")
    await established.recv()
    child.tell()
    await child.hear()
    return child, address, established


async def test_a_listener_with_none_says_so_once_and_recovers(link):
    child, address, established = await listener_short_of(link, 0)
    await established.send("meanwhile")
    assert await established.recv() == "meanwhile"
    connecting = await start(link.connect(address))
    await assert_waiting(connecting)
    [complaint], cpu = await child.hear()
    assert_names_the_limit(complaint)
    assert cpu < 0.15, "it retries without a pause"
    ep = await connecting
    await ep.send("after")
    assert await ep.recv() == "after"


@only("shm")
@pytest.mark.parametrize("count", [1, 2])
async def test_a_listener_with_too_few_for_shared_memory(link, count):
    child, address, _ = await listener_short_of(link, count)
    with pytest.raises(msgxfer.ConnectError) as caught:
        await link.connect(address)
    assert_names_the_limit(str(caught.value))
    assert_names_the_limit((await child.hear())[0][0])
    await child.hear()
    await link.connect(address)


async def connect_in_a_shortage(parent, address, shortage, amount):
    with shortage(amount):
        async with msgxfer.connect(address) as ep:
            await ep.send("hello")
            assert await ep.recv() == "hello"
            return ep.transport


@only("shm")
@pytest.mark.parametrize(
    "shortage",
    [(descriptors_left, 1), (descriptors_left, 2), (descriptors_left, 3), (memory_left, MiB)],
)
async def test_a_bare_address_makes_do_with_tcp(link, shortage):
    async with msgxfer.listen("127.0.0.1:0", echo) as listener:
        assert await link.child(connect_in_a_shortage, listener.address, *shortage).hear() == "tcp"


async def receive_short_of_memory(ep, parent, is_posted_first):
    with memory_left(30 * MiB):
        parent.tell()
        if not is_posted_first:
            await until(lambda: ep.stats.messages_received)
        with pytest.raises(msgxfer.SerializationError, match="MemoryError") as caught:
            await ep.recv("large")
        assert caught.value.tag == "large"
        assert_same(await ep.recv("large"), pattern(MiB))
    return "survived"


@pytest.mark.parametrize("is_posted_first", [False, True])
async def test_a_message_that_memory_cant_hold_costs_only_itself(link, is_posted_first):
    ep, child = await link.peer(receive_short_of_memory, is_posted_first)
    await child.hear()
    await ep.send(np.zeros(100 * MiB, np.uint8), tag="large")
    await ep.send(pattern(MiB), tag="large")
    assert await child.hear() == "survived"


async def receive_a_small_array_with_no_memory(ep, parent, size):
    hoard, spare = [], [bytearray(size // 3) for _ in range(200)]
    parent.tell()
    parent.block()
    with memory_left(MiB):
        with contextlib.suppress(MemoryError):
            while True:
                hoard.append(np.empty(size // 2, np.uint8))
        del spare[::2]  # Leaves holes, all too small for the array.
        with pytest.raises(msgxfer.SerializationError, match="MemoryError"):
            await ep.recv()
    return await ep.recv()


@only("shm", "tcp")
async def test_no_memory_for_a_small_array_costs_only_that_array(link):
    ep, child = await link.peer(receive_a_small_array_with_no_memory, 60_000)
    await child.hear()
    await ep.send(pattern(60_000))
    await ep.send("next")
    child.tell()
    assert await child.hear() == "next"


async def send_short_of_memory(ep, parent):
    text = "x" * (100 * MiB)
    with memory_left(30 * MiB), pytest.raises(MemoryError):
        await ep.send(text)
    await ep.send("survived")


async def test_a_message_that_cant_be_encoded_for_lack_of_memory_sends_nothing(link):
    ep, _ = await link.peer(send_short_of_memory)
    assert await ep.recv() == "survived"


async def serve_with_few_descriptors(parent):
    def handler(ep):
        ep.send(ep.recv())
        time.sleep(0.02)

    with limited(resource.RLIMIT_NOFILE, 64), sync.listen("127.0.0.1:0", handler) as listener:
        parent.tell(listener.address)
        parent.block()


@only("tcp")
@pytest.mark.parametrize("scheme", ["", "tcp://"])
async def test_clients_of_a_blocking_listener_wait_for_descriptors(link, scheme):
    address = scheme + await link.child(serve_with_few_descriptors).hear()

    async def call(number):
        async with msgxfer.connect(address, connect_timeout=30) as ep:
            await asyncio.sleep(0.1)
            await ep.send(number)
            return await ep.recv()

    assert await asyncio.gather(*map(call, range(150))) == list(range(150))
