"""An idle connection gives its rings' pages back, and never a byte that is unread."""

import asyncio
import os
import random
import socket

import pytest

from msgxfer.transports.shm import stream
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.memory import ring_bytes
from tests.support.tasks import start, until

pytestmark = only("shm")

FEW = 3 * stream.IDLE_BYTES
IDLE_SECONDS = 0.1


@pytest.fixture(autouse=True)
def _idle_soon(monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", IDLE_SECONDS)


async def fill_both_rings(client, server, seed=0):
    for ep, other in [(client, server), (server, client)]:
        _, got = await asyncio.gather(ep.send(pattern(3 * MiB + 5, seed)), other.recv())
        assert_same(got, pattern(3 * MiB + 5, seed))


async def test_the_pages_go_each_time_and_traffic_goes_on(pair, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", 0.5)
    for seed in range(2):
        await fill_both_rings(*pair, seed)
        assert ring_bytes() > 2 * MiB
        await until(lambda: ring_bytes() < FEW)


@pytest.mark.parametrize("blocking_sides", [("client", "server")])
async def test_a_blocking_end_gives_them_back_while_it_waits(pair):
    await fill_both_rings(*pair)
    receives = [await start(ep.recv()) for ep in pair]
    await until(lambda: ring_bytes() < FEW)
    for ep in pair:
        await ep.send("awake")
    assert await asyncio.gather(*receives) == ["awake"] * 2


async def test_heartbeats_dont_keep_them(pair):
    client, server = pair
    await fill_both_rings(client, server)
    async with asyncio.timeout(20):
        while ring_bytes() > FEW:
            await client.send("beat")
            assert await server.recv() == "beat"
            await asyncio.sleep(IDLE_SECONDS / 10)


async def test_small_messages_that_are_read_as_they_come_stay_in_the_first_pages(pair, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", 1000)
    client, server = pair
    for seed in range(1000):
        await client.send(pattern(500 + seed, seed))
        await server.send(await server.recv())
        assert_same(await client.recv(), pattern(500 + seed, seed))
    assert ring_bytes() <= 32 * KiB


def ring_timers():
    return sum("RingStream" in repr(timer) for timer in asyncio.get_running_loop()._scheduled)


async def test_an_idle_connection_sets_no_more_timers(pair, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", 0.5)
    assert ring_timers() == 0
    await fill_both_rings(*pair)
    await until(lambda: ring_timers() == 2)
    await until(lambda: ring_bytes() < FEW)
    await until(lambda: ring_timers() == 0)
    await asyncio.sleep(0.6)
    assert ring_timers() == 0


async def read_late(ep, parent):
    await ep.recv()
    parent.tell()
    parent.block()
    assert_same(await ep.recv(), pattern(700 * KiB, 1))


async def test_what_a_busy_peer_has_yet_to_read_is_kept(link):
    ep, child = await link.peer(read_late)
    await ep.send(pattern(3 * MiB + 700 * KiB))
    await child.hear()
    await ep.send(pattern(700 * KiB, 1))
    await until(lambda: ring_bytes() < 700 * KiB + FEW)
    child.tell()
    await child.hear()


async def read_late_and_stay(ep, parent):
    await read_late(ep, parent)
    await parent.hear()


async def test_it_goes_too_once_the_busy_peer_has_read_it(link):
    ep, child = await link.peer(read_late_and_stay)
    await ep.send(pattern(3 * MiB))
    await child.hear()
    await ep.send(pattern(700 * KiB, 1))
    await until(lambda: ring_bytes() < 700 * KiB + FEW)
    child.tell()
    await until(lambda: ring_bytes() < FEW and ring_timers() == 0)
    child.tell()
    await child.hear()


def test_trimming_at_any_position_keeps_every_unread_byte(transport):
    memory, bells = stream.create_memory(), socket.socketpair()
    ends = [stream.RingStream(bell, memory, bool(side)) for side, bell in enumerate(bells)]
    os.close(memory)
    chance, data = random.Random(0), pattern(24 * MiB).tobytes()
    ends[0].use_reserve()
    read = [0, 0]
    while min(read) < len(data):
        side = chance.randrange(2)
        writer, reader = ends[side].wire, ends[1 - side].wire
        writer.write([data[writer.written :][: chance.choice([1, 4095, 4096, 70_001, 2 * MiB])]])
        writer.trim()
        unread = writer.written - read[side]
        count = chance.choice([unread, chance.randint(0, unread)])
        assert_same(reader.read(count), data[read[side] : read[side] + count])
        read[side] += count
    for end in ends:
        end.close()
