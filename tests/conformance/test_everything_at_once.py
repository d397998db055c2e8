"""Promises 3 to 6 together: seeded traffic on several tags, with calls cancelled at both ends."""

import asyncio
import random

import numpy as np
import pytest

import msgxfer
from tests.support.data import KiB, MiB
from tests.support.tasks import cancel, turns

TAGS = {"tiny": 16, "small": 30 * KiB, "large": 1200 * KiB}


async def send_numbered(ep, tag, number):
    array = np.full(TAGS[tag] // 8, number)
    try:
        await ep.send(array, tag)
    finally:
        array[:] = -1


async def receive_numbered(ep, tag, how):
    if how == "any":
        tag, array = await ep.recv_any()
    elif how == "into":
        array = await ep.recv_into(np.empty(TAGS[tag] // 8, np.int64), tag)
    else:
        if how == "probe":
            assert (await ep.probe(tag)).nbytes == TAGS[tag]
        array = await ep.recv(tag)
    assert array.nbytes == TAGS[tag] and (array == array[0]).all()
    return tag, int(array[0])


@pytest.mark.parametrize("max_buffered", [0, 100 * KiB, 64 * MiB])
async def test_every_send_that_returned_arrives_once_and_in_order(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    chance, sends, receives, got = random.Random(max_buffered), {}, [], []

    async def receive(tag, how):
        got.append(await receive_numbered(receiver, tag, how))

    for number in range(250):
        tag, other = chance.choices(list(TAGS), [4, 3, 1], k=2)
        sends[tag, number] = asyncio.create_task(send_numbered(sender, tag, number))
        how = chance.choice(["any", "into", "probe", "recv"])
        receives.append(asyncio.create_task(receive(other, how)))
        await turns(chance.randrange(3))
        for tasks in (list(sends.values()), receives):
            if chance.random() < 0.4:
                chance.choice(tasks[-4:]).cancel()

    for task in receives:
        await cancel(task)
    closing = asyncio.create_task(sender.close())
    with pytest.raises(msgxfer.EndpointClosed):
        while True:
            await receive(None, "any")
    await closing
    returned = {key for key, task in sends.items() if not await cancel(task)}
    assert returned <= set(got) <= set(sends)
    for tag in TAGS:
        numbers = [number for got_tag, number in got if got_tag == tag]
        assert numbers == sorted(set(numbers))
    assert receiver.stats.bytes_buffered == 0
