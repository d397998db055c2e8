"""Tags, `recv_any` and `probe`."""

import asyncio
import contextlib

import numpy as np
import pytest

import msgxfer
from tests.support.data import MiB, assert_same, pattern
from tests.support.tasks import assert_all_raise, assert_waiting, start

TAGS = [None, 0, 1, -1, -2, 2**63 - 1, -(2**63), 2**64 - 1, "", "1", "None", "naïve ☃", "x" * 200]
TAGS += [(), (1,), ("1",), (1, 2), (2, 1), ("layer", 3, "grad"), ("a", "b"), ("ab",)]


async def send_each_tag(ep, parent):
    for index, tag in enumerate(TAGS):
        await ep.send(index, tag)


async def test_tags_match_by_value_between_processes(link):
    ep, _ = await link.peer(send_each_tag)
    for index, tag in reversed(list(enumerate(TAGS))):
        assert await ep.recv(tag) == index


async def test_recv_any_returns_each_tag_in_order_of_arrival(link):
    ep, _ = await link.peer(send_each_tag)
    await ep.wait_closed()
    assert await ep.recv(TAGS[3]) == 3
    for index, tag in enumerate(TAGS):
        if index != 3:
            assert_same(await ep.recv_any(), (tag, index))


async def test_recv_any_takes_what_first_began_to_arrive(pair):
    sender, receiver = pair
    sent = [("a", pattern(3 * MiB)), ("b", 1), ("a", 2), (None, 3), ("b", pattern(MiB))]
    for tag, message in sent:
        await sender.send(message, tag)
    assert_same([await receiver.recv_any() for _ in sent], sent)


async def test_numpy_integers_are_the_same_tags_as_ints(pair):
    sender, receiver = pair
    for sent, asked in [(np.int8(7), 7), (7, np.uint64(7)), (("a", np.int32(1)), ("a", 1))]:
        await sender.send("found", sent)
        assert await receiver.recv(asked) == "found"
    await sender.send("found", np.int64(7))
    assert_same(await receiver.recv_any(), (7, "found"))


async def test_none_is_a_tag_like_any_other(pair):
    sender, receiver = pair
    untagged = await start(anext(aiter(receiver)))
    await sender.send("tagged", 0)
    await receiver.probe(0)
    await assert_waiting(untagged, seconds=0.01)
    await sender.send("untagged")
    await sender.close()
    assert await untagged == "untagged"
    assert [message async for message in receiver] == []
    assert await receiver.recv(0) == "tagged"


async def test_a_bad_tag_is_refused_by_every_call_and_costs_no_message(pair):
    """`True` and `1.0` equal 1 in Python, so they are tried after 1 has been used."""
    sender, receiver = pair
    for tag in [1, (1,)]:
        await sender.send("warm", tag)
        await receiver.recv(tag)
        await sender.send("kept", tag)
    bad = [True, 1.0, np.True_, np.float64(1), (True,), (1.0,), b"1", [1], {}, object()]
    for tag in [*bad, "x" * 257, "☃" * 100, (1,) * 300, "\ud800", 2**4000]:
        calls = [sender.send(0, tag), receiver.recv(tag), receiver.probe(tag)]
        for call in [*calls, receiver.recv_into(np.empty(1), tag)]:
            with pytest.raises(msgxfer.SerializationError, match="tag"):
                await call
    await sender.close()
    assert [await receiver.recv_any() for _ in range(2)] == [(1, "kept"), ((1,), "kept")]
    await assert_all_raise(msgxfer.EndpointClosed, receiver.recv_any())


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_probe_describes_a_single_array(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    for array in [np.ones((3, 4), ">f4"), np.array(1), np.ones((600, 700), order="F")]:
        probing = await start(receiver.probe(("t", 1)))
        sending = await start(sender.send(array, ("t", 1)))
        for info in [await probing, await receiver.probe(("t", 1))]:
            assert (info.tag, info.nbytes, info.device) == (("t", 1), array.nbytes, "cpu")
            assert (info.shape, info.dtype) == (array.shape, array.dtype)
        assert_same(await receiver.recv_into(np.empty(info.shape, info.dtype), info.tag), array)
        await sending


async def test_probe_describes_other_messages_by_size_alone(pair):
    sender, receiver = pair
    for message, nbytes in [(b"12345", 5), ([pattern(MiB), pattern(MiB)], 2 * MiB)]:
        await sender.send(message)
        info = await receiver.probe()
        assert (info.tag, info.shape, info.dtype, info.device) == (None, None, None, None)
        assert info.nbytes == nbytes
        assert_same(await receiver.recv(), message)


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_probe_reserves_nothing_and_describes_the_next_message(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    sends = asyncio.gather(*(sender.send(pattern(size)) for size in range(1, 6)))
    for size in range(1, 6):
        infos = await asyncio.gather(receiver.probe(), receiver.probe())
        assert [info.nbytes for info in infos] == [size, size]
        assert_same(await asyncio.create_task(receiver.recv_any()), (None, pattern(size)))
    await sends


async def echo_any(ep, parent):
    with contextlib.suppress(msgxfer.EndpointClosed):
        while True:
            tag, message = await ep.recv_any()
            await ep.send(message, tag)


async def test_a_tight_exchange_passes_a_waiting_receive_and_still_serves_it(link):
    ep, _ = await link.peer(echo_any)
    control = await start(ep.recv("control"))
    for step in range(300):
        message = {"step": step, "frame": np.arange(step % 7)}
        if step == 200:
            assert not control.done()
            await ep.send("stop", "control")
        await ep.send(message, ("step", step))
        assert_same(await ep.recv(("step", step)), message)
    assert await control == "stop"
