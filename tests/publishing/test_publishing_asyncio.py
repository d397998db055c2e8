"""The asyncio publisher and subscriber."""

import asyncio

import numpy as np
import pytest

import msgxfer
from tests.support.commands import refusing_address
from tests.support.data import MiB
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting

near_and_far = only("shm", "tcp")


@near_and_far
async def test_iteration_ends_with_the_last_value(transport):
    async def read(subscriber):
        async with subscriber:
            return [value async for value in subscriber], subscriber.skipped

    async with msgxfer.Publisher(transport.new_address()) as publisher:
        readers = [
            asyncio.create_task(read(await msgxfer.Subscriber(publisher.address))) for _ in range(3)
        ]
        for number in range(200):
            await publisher.publish(number)
    for values, skipped in await asyncio.gather(*readers):
        assert values == sorted(set(values))
        assert (values[-1], len(values) + skipped) == (199, 200)


@near_and_far
async def test_a_cancelled_wait_loses_nothing_and_close_ends_another(transport):
    async with (
        msgxfer.Publisher(transport.new_address()) as publisher,
        msgxfer.Subscriber(publisher.address) as subscriber,
    ):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscriber.recv(), 0.02)
        await publisher.publish("kept")
        assert await subscriber.recv() == "kept"
        waiting = asyncio.create_task(subscriber.recv())
        await assert_waiting(waiting)
    with pytest.raises(msgxfer.EndpointClosed, match="on this side"):
        await waiting


@near_and_far
async def test_calls_that_are_cancelled_in_mid_copy_tear_nothing(transport):
    out = np.zeros(96 * MiB, np.uint8)
    async with (
        msgxfer.Publisher(transport.new_address()) as publisher,
        msgxfer.Subscriber(publisher.address) as subscriber,
    ):
        await publisher.publish(np.ones_like(out))
        publishing = asyncio.create_task(publisher.publish(np.full_like(out, 2)))
        for _ in range(3):
            await asyncio.sleep(0)
        assert publishing.cancel()
        receiving = asyncio.create_task(subscriber.recv_into(out))
        while not out[0]:
            await asyncio.sleep(0)
        assert not out[-1]
        while receiving.cancel():
            await asyncio.sleep(0)
        assert receiving.cancelled() and (out == 1).all()
        assert (await subscriber.recv() == 1).all()


@only("shm")
async def test_of_calls_that_overlap_the_later_has_the_newest_value(transport):
    async with (
        msgxfer.Publisher(transport.new_address()) as publisher,
        msgxfer.Subscriber(publisher.address) as subscriber,
    ):
        await asyncio.gather(publisher.publish(bytes(32 * MiB)), publisher.publish(b"later"))
        assert (await subscriber.recv())[:5] == b"later"
        await publisher.publish(b"last")
        assert (await subscriber.recv(), subscriber.skipped) == (b"last", 1)


@only("tcp")
async def test_a_failure_to_connect_is_raised_on_entering(transport):
    with refusing_address() as address, pytest.raises(msgxfer.ConnectError):
        await msgxfer.Subscriber(address)
