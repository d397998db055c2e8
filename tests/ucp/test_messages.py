"""Sending and receiving as ucx-py does."""

import array
import asyncio
import enum
import uuid

import numpy as np
import pytest

from msgxfer import ucp
from msgxfer.ucp.exceptions import UCXMsgTruncated
from tests.gpu.harness import Interface, open_gpu
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.tasks import assert_waiting, cancel, start


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


TAGS = [
    *(None, 0, 1, -1, -2, 2**64, 2**3000, 0.5, "", "a", b"a", "a" * 500, "\ud800", "é" * 64),
    *((), ("a", None), ("active messages",), frozenset("abc"), *Colour, uuid.UUID(int=5)),
]


async def _echo_objects(ep, parent, count):
    for _ in range(count):
        await ep.send_obj(await ep.recv_obj())


async def _send_tags(ep, parent):
    await ep.am_send(b"active")
    for index, tag in reversed(list(enumerate(TAGS))):
        await ep.send(bytes([index]), tag=tag)


async def test_bytes_move_whatever_the_dtype(peer):
    grid = pattern(96).view("f4").reshape(4, 6)
    buffers = [
        *(b"", b"bytes", bytearray(b"bytearray"), memoryview(grid), array.array("d", [1, 2])),
        *(grid, grid.T, memoryview(grid.T), np.array(1.5), np.empty((2, 0)), grid.view("M8[s]")),
        pattern(9 * MiB).view("i2"),
    ]
    ep, child = await peer(_echo_objects, len(buffers))
    for buffer in buffers:
        is_array = isinstance(buffer, np.ndarray)
        sent = buffer.tobytes("A") if is_array else memoryview(buffer).tobytes("A")
        await ep.send(buffer)
        assert_same(await ep.recv_obj(), bytearray(sent))
    await child.hear()


async def test_receiving_fills_any_contiguous_buffer(pair):
    client, server = pair
    data = pattern(48).tobytes()
    for out in [bytearray(48), array.array("i", [0] * 12), np.empty((2, 3), "i8", "F")]:
        await client.send(data)
        assert await server.recv(out) is None
        assert memoryview(out).tobytes("A") == data


async def test_any_hashable_tag_matches_between_processes(peer):
    ep, child = await peer(_send_tags)
    for index, tag in enumerate(TAGS):
        assert await ep.recv_obj(tag) == bytes([index])
    assert await ep.am_recv() == b"active"
    await child.hear()


async def test_equal_tags_match(pair):
    client, server = pair
    for sent, asked in [(1, True), (np.int8(2), 2.0), ((1, "a"), (1.0, np.str_("a")))]:
        await client.send(b"x", tag=sent)
        assert await server.recv_obj(asked) == b"x"


@pytest.mark.parametrize(("sent", "expected"), [(3, 100), (100, 3), (0, 1), (CLOG, 1)])
async def test_a_wrong_size_consumes_the_message(pair, sent, expected):
    client, server = pair
    following = bytearray(4)
    wrong, right = (
        await start(server.recv(bytearray(expected))),
        await start(server.recv(following)),
    )
    await client.send(bytes(sent))
    await client.send(b"next")
    with pytest.raises(UCXMsgTruncated) as caught:
        await wrong
    assert str(caught.value) == f"length mismatch: {sent} (got) != {expected} (expected)"
    await right
    assert following == b"next"


async def test_unusable_buffers_lose_nothing(pair):
    client, server = pair
    await client.send(b"data")
    for buffer, error, complaint in [
        (np.zeros(8, "u1")[::2], ValueError, "contiguous"),
        (memoryview(bytearray(8))[::2], ValueError, "contiguous"),
        (np.array([None]), TypeError, "pointers"),
        ("text", TypeError, "a str has neither"),
    ]:
        for call in (server.send, server.recv, server.send_obj, server.am_send):
            with pytest.raises(error, match=complaint):
                await call(buffer)
    with pytest.raises(ValueError, match="readonly"):
        await server.recv(b"1234")
    with pytest.raises(ValueError, match="readonly"):
        await server.recv_obj(allocator=bytes)
    with pytest.raises(TypeError, match="unhashable"):
        await server.recv_obj(tag=[])
    assert await server.recv_obj() == b"data"


async def test_concurrent_calls_keep_their_order(pair):
    client, server = pair
    messages = [pattern(size, size) for size in (3 * MiB, 1, 0, 70_000, 2 * MiB, 5) * 3]
    receives = [server.recv_obj(allocator=lambda n: np.empty(n, "u1")) for _ in messages]
    results = await asyncio.gather(*receives, *map(client.send_obj, messages))
    assert_same(results[: len(messages)], messages)


async def test_a_cancelled_receive_loses_nothing(pair):
    client, server = pair
    for receive in (server.recv(bytearray(1)), server.recv_obj(), server.am_recv()):
        assert await cancel(await start(receive))
    await client.send(b"a")
    await client.am_send(b"b")
    assert (await server.am_recv(), await server.recv_obj()) == (b"b", b"a")


async def test_active_messages_use_the_registered_allocator(pair):
    client, server = pair
    await client.am_send(np.arange(3))
    assert_same(await server.am_recv(), bytearray(np.arange(3)))
    ucp.register_am_allocator(lambda nbytes: np.empty(nbytes // 8, "i8"), "host")
    await client.am_send(np.arange(3))
    assert_same(await server.am_recv(), np.arange(3))
    with pytest.raises(ValueError, match='"host" or "cuda"'):
        ucp.register_am_allocator(bytearray, "rocm")


async def test_flush_waits_for_the_sends_that_have_started(pair):
    client, server = pair
    await client.flush()
    await client.send(bytes(65 * MiB))
    sending = await start(client.send(bytes(MiB)))
    ucp.fence()
    flushes = [await start(client.flush()), await start(ucp.flush())]
    await assert_waiting(sending, *flushes)
    await server.recv_obj()
    await asyncio.gather(server.recv_obj(), *flushes)
    assert sending.done()


async def test_device_buffers(pair):
    client, server = pair
    values = pattern(96).view("f4").reshape(4, 6)
    with open_gpu(False) as gpu:
        source, out = gpu.upload(values), gpu.upload(np.zeros(12, "i8"))
        for buffer in (source, source.T, Interface(source)):
            await client.send(buffer)
            await server.recv(out)
            assert gpu.peek(out).tobytes() == values.tobytes()
        with pytest.raises(ValueError, match="contiguous"):
            await client.send(source[:, :2])
        with pytest.raises(ValueError, match="readonly"):
            await server.recv(Interface(out, data=(out.data.ptr, True)))

        await client.am_send(source)
        assert_same(await server.am_recv(), bytearray(values))
        ucp.register_am_allocator(lambda nbytes: gpu.cupy.ndarray(nbytes, "u1"), "cuda")
        await client.am_send(source)
        await client.am_send(values)
        assert_same(gpu.peek(await server.am_recv()), pattern(96))
        assert_same(await server.am_recv(), bytearray(values))
