"""Closing on a kernel that doesn't count a socket's unacknowledged bytes, as gVisor doesn't."""

import asyncio
import errno
import os

import pytest

import msgxfer
from msgxfer.transports import tcp
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start

pytestmark = only("tcp", "tls")


@pytest.fixture(autouse=True)
def _no_count(monkeypatch):
    def refuse(sock):
        raise OSError(errno.ENOPROTOOPT, os.strerror(errno.ENOPROTOOPT))

    monkeypatch.setattr(tcp, "unacknowledged", refuse)


async def take_later(ep, parent):
    parent.tell()
    parent.block()
    return [message async for message in ep]


async def take_one(ep, parent):
    parent.tell(await ep.recv())
    parent.block()


@pytest.mark.parametrize("size", [1, 3 * MiB])
async def test_close_delivers_what_was_sent(pair, size):
    client, server = pair
    messages = [pattern(size), "last"]
    for message in messages:
        await client.send(message)
    await client.close()
    assert_same([message async for message in server], messages)
    await server.close()


async def test_both_sides_close_at_once(pair):
    await asyncio.gather(*(ep.send(pattern(MiB)) for ep in pair))
    async with asyncio.timeout(10):
        await asyncio.gather(*(ep.close() for ep in pair))
    assert all(ep.closed for ep in pair)


async def test_close_does_not_need_the_peer_to_run(link):
    ep, child = await link.peer(take_later)
    await child.hear()
    await ep.send("small")
    async with asyncio.timeout(10):
        await ep.close()
    child.tell()
    assert await child.hear() == ["small"]


async def test_close_reports_bytes_that_died_with_the_peer(link):
    ep, child = await link.peer(take_later)
    await child.hear()
    await ep.send(pattern(MiB))  # More than the peer's kernel takes, and less than ours.
    closing = await start(ep.close())
    await assert_waiting(closing)
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost, match="may not have arrived"):
        await closing


async def test_a_peer_that_dies_after_it_got_everything_is_no_loss(link):
    ep, child = await link.peer(take_one)
    await ep.send("small")
    await child.hear()
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost) as lost:
        await ep.recv()
    assert "may not have arrived" not in str(lost.value)
    await ep.close()
