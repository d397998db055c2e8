"""`discard`, `pending`, and what else shows why a job hangs."""

import asyncio
import logging

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, until


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("nbytes", [8, CLOG])
async def test_it_takes_a_message_that_has_come_or_is_yet_to_come(link, nbytes, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    await sender.send(pattern(nbytes), "t")
    for _ in range(3):
        receiver.discard("t")
    for _ in range(2):
        await sender.send(pattern(nbytes), "t")
    await sender.send("kept", "t")
    assert await receiver.recv("t") == "kept"
    assert receiver.stats.bytes_buffered == receiver.stats.receives_waiting == 0


async def test_it_takes_its_turn_among_the_receives(pair):
    sender, receiver = pair
    first, doomed = await start(receiver.recv()), await start(receiver.recv())
    receiver.discard()
    last = await start(receiver.recv_any())
    assert await cancel(doomed)
    for number in range(3):
        await sender.send(number)
    assert [await first, await last] == [0, (None, 2)]


async def test_a_withdrawn_message_isnt_the_next(pair):
    sender, receiver = pair
    receiver.discard()
    sending = await start(sender.send(np.zeros(2**31, np.uint8)))
    await until(lambda: receiver.stats.bytes_buffered)
    assert await cancel(sending)
    await sender.send("discarded")
    await sender.send("kept")
    assert await receiver.recv() == "kept"


async def test_late_replies_that_are_discarded_dont_wedge_the_connection(link):
    client, server = await link.pair(max_buffered=4 * MiB)
    for call in range(20):
        client.discard(call)
        await server.send(pattern(MiB), call)
    await until(lambda: client.stats.messages_received == 20)
    assert client.pending() == [] and client.stats.bytes_buffered == 0


@only("shm")
async def test_very_many_can_wait_in_line(pair):
    sender, receiver = pair
    blocker = await start(receiver.recv())
    for _ in range(5000):
        receiver.discard()
    for number in range(5002):
        await sender.send(number)
    assert [await blocker, await receiver.recv()] == [0, 5001]
    with pytest.raises(msgxfer.SerializationError, match="tag"):
        receiver.discard(1.5)


@only("shm", "unix")
async def test_pending_reads_what_has_come_without_a_turn_of_the_loop(pair):
    sender, receiver = pair
    assert receiver.pending() == []
    await sender.send(np.ones((2, 3), np.int16), ("halo", 7))
    await sender.send({"a": 1})
    await sender.close()
    assert receiver.pending() == [
        msgxfer.MessageInfo(("halo", 7), 12, (2, 3), np.dtype(np.int16), "cpu"),
        msgxfer.MessageInfo(None, 0, None, None, None),
    ]
    assert_same(await receiver.recv(), {"a": 1})
    assert [each.tag for each in receiver.pending()] == [("halo", 7)]


@only("shm", "unix")
async def test_pending_reads_past_a_message_whose_receive_is_yet_to_run(pair):
    sender, receiver = pair
    receiving = await start(receiver.recv("a"))
    for tag in "abc":
        await sender.send(tag, tag)
    assert [each.tag for each in receiver.pending()] == ["b", "c"]
    assert await receiving == "a"


async def test_a_mismatched_tag_shows_everywhere(link, caplog):
    caplog.set_level(logging.DEBUG, "msgxfer")
    sender, receiver = await link.pair(max_buffered=0)
    hanging = await start(receiver.recv(("halo", 8)))
    await sender.send(1, ("halo", 7))
    stuck = await start(sender.send(2, ("halo", 7)))
    await assert_waiting(hanging, stuck)
    symptom = "receives waiting: ('halo', 8); unread: ('halo', 7)"
    await until(lambda: symptom in caplog.text)
    assert [each.tag for each in receiver.pending()] == [("halo", 7)]
    assert symptom in repr(receiver)
    assert receiver.stats.receives_waiting == sender.stats.sends_waiting == 1
    assert sender.stats.send_credit < 0
    await receiver.close()
    with pytest.raises(msgxfer.EndpointClosed, match=r"\(in recv with tag \('halo', 8\)\)"):
        await hanging
    with pytest.raises(msgxfer.EndpointClosed, match=r"\(in send with tag \('halo', 7\)\)"):
        await stuck
    for line in ("connecting to", f"over {receiver.transport}: ", "closing the", "ended: "):
        assert line in caplog.text


async def test_messages_of_cancelled_receives_are_warned_of_once(link, caplog):
    sender, receiver = await link.pair(max_buffered=MiB)
    for call in range(8):
        receiving = await start(receiver.recv_into(np.empty(1), ("reply", call)))
        sending = asyncio.create_task(sender.send(pattern(2 * MiB), ("reply", call)))
        with pytest.raises(msgxfer.BufferMismatch):
            await receiving
        await sending
    [warning] = [each.getMessage() for each in caplog.records]
    assert "('reply', 0)" in warning and "discard" in warning
