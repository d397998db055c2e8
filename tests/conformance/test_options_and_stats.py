"""Options are checked when they are given, and `stats` counts what happened."""

import asyncio

import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only

BAD_OPTIONS = [
    ("max_bufferd", 1),
    ("max_buffered", -1),
    ("max_buffered", "64 MiB"),
    ("max_message_size", 0),
    ("max_message_size", None),
    ("connect_timeout", -1),
    ("close_timeout", "soon"),
    ("peer_timeout", float("nan")),
    ("spin", -1),
    ("token", 5),
    ("ssl", "cert.pem"),
    ("allow_pickle", "no"),
]


@only("tcp")
async def test_a_bad_option_is_named(link):
    listener = await link.listen(echo)
    for name, value in BAD_OPTIONS:
        with pytest.raises((TypeError, ValueError), match=name):
            await link.listen(**{name: value})
        with pytest.raises((TypeError, ValueError), match=name):
            await link.connect(listener.address, **{name: value})


async def test_a_handler_that_cant_be_called_is_refused():
    with pytest.raises(TypeError, match="handler"):
        msgxfer.listen("127.0.0.1:0", "secret")


@pytest.mark.parametrize("spin", [0, 0.002])
async def test_spinning_changes_no_result(link, spin):
    ep, _ = await link.peer(echo, spin=spin)
    for seed, size in enumerate([8, 64 * KiB] * 15 + [3 * MiB]):
        await ep.send(pattern(size, seed))
        assert_same(await ep.recv(), pattern(size, seed))


def counts(stats):
    return stats.messages_sent, stats.bytes_sent, stats.messages_received, stats.bytes_received


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_stats_count_messages_and_payload_bytes(link, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)
    before = client.stats
    for sender, receiver, size in [
        (client, server, 100),
        (client, server, 2 * MiB),
        (server, client, 8),
    ]:
        await asyncio.gather(receiver.recv(), sender.send(pattern(size)))
    await client.close()
    assert counts(client.stats) == (2, 2 * MiB + 100, 1, 8)
    assert counts(server.stats) == (1, 8, 2, 2 * MiB + 100)
    assert sum(client.stats.bytes_by_channel.values()) == 2 * MiB + 108
    assert client.transport in client.stats.bytes_by_channel
    assert counts(before) == (0, 0, 0, 0) and not any(before.bytes_by_channel.values())


async def test_bytes_buffered_is_what_waits_to_be_received(pair):
    sender, receiver = pair
    for tag in ["a", "b", "arrived"]:
        await sender.send(pattern(100 * KiB), tag)
    await receiver.recv("arrived")
    for unread, tag in [(2, "a"), (1, "b")]:
        assert unread * 100 * KiB <= receiver.stats.bytes_buffered <= unread * 104 * KiB
        await receiver.recv(tag)
    assert receiver.stats.bytes_buffered == sender.stats.bytes_buffered == 0
