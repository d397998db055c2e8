"""How endpoints and listeners begin and end."""

import asyncio
import contextlib
import threading

import pytest

from msgxfer import ucp
from msgxfer.ucp.exceptions import (
    UCXCanceled,
    UCXCloseError,
    UCXConnectionReset,
    UCXError,
    UCXNotConnected,
)
from tests.support.data import MiB, assert_same, pattern
from tests.support.tasks import assert_all_raise, assert_waiting, start, until


def receives(ep):
    return [ep.recv(bytearray(1)), ep.recv(bytearray(1)), ep.recv_obj("tag"), ep.am_recv()]


def sends(ep):
    return [ep.send(b"x"), ep.send_obj(b"x"), ep.am_send(b"x")]


def connect(listener):
    return ucp.create_endpoint(ucp.get_address(), listener.port)


async def _send_and_return(ep, parent):
    await ep.send(pattern(20 * MiB))


async def _wait(ep, parent):
    await parent.hear()


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_pending_receives_are_cancelled_on_both_sides(pair, how):
    client, server = pair
    pending = [await start(call) for call in receives(client) + receives(server)]
    for _ in range(2):
        await client.close() if how == "close" else client.abort()
    await assert_all_raise(UCXCanceled, *pending)
    assert client.closed() and server.closed()
    await assert_all_raise(UCXCloseError, *receives(client), *sends(client))
    later = UCXCloseError if how == "close" else UCXConnectionReset
    await assert_all_raise(later, *receives(server), *sends(server))


async def test_a_receive_that_just_missed_the_peers_close_counts_as_cancelled(pair):
    client, server = pair
    await client.close()
    await until(server.closed)
    await assert_all_raise(UCXCanceled, *receives(server))


@pytest.mark.parametrize("end", ["own close", "peer's close", "peer's earlier close"])
async def test_a_cancelled_receive_is_named(pair, end):
    ep, other = pair
    if end == "peer's earlier close":
        await other.close()
        await until(ep.closed)
    named = {
        "am_recv": await start(ep.am_recv()),
        "Recv with tag None": await start(ep.recv(bytearray(1))),
        "Recv with tag (1, b'a')": await start(ep.recv(bytearray(1), (1, b"a"))),
        "Recv with tag 'x'": await start(ep.recv_obj("x")),
    }
    await (ep if end == "own close" else other).close()
    for name, task in named.items():
        with pytest.raises(UCXCanceled, match="closed") as caught:
            await task
        assert str(caught.value).partition(" (in ")[2] == f"{name})"


async def test_messages_outlive_a_peer_that_just_exits(peer):
    ep, child = await peer(_send_and_return)
    await child.hear()
    assert child.join() == 0
    await until(ep.closed)
    assert_same(await ep.recv_obj(), bytearray(pattern(20 * MiB)))
    with pytest.raises(UCXCloseError):
        await ep.recv_obj()


async def test_a_killed_peer(peer):
    ep, child = await peer(_wait)
    ended = asyncio.Event()
    ep.set_close_callback(ended.set)
    pending = [await start(call) for call in receives(ep)]
    child.kill()
    await assert_all_raise(UCXCanceled, *pending)
    await assert_all_raise(UCXConnectionReset, *receives(ep), *sends(ep))
    await ended.wait()


async def test_aborting_cancels_a_waiting_send(pair):
    client, _ = pair
    await client.send(bytes(65 * MiB))
    tagged = await start(client.send(bytes(MiB), 7))
    active = await start(client.am_send(bytes(MiB)))
    await assert_waiting(tagged, active)
    client.abort()
    await assert_all_raise(UCXCanceled, tagged, active)
    assert str(tagged.exception()).endswith("(in Send with tag 7)")
    assert str(active.exception()).endswith("(in am_send)")


async def test_a_close_callback_runs_once_on_each_side(pair):
    client, server = pair
    calls = []
    client.set_close_callback(lambda: calls.append("client"))
    server.set_close_callback(lambda: calls.append("server"))
    await client.close()
    assert "client" in calls
    await until(lambda: "server" in calls)
    client.abort()
    await server.close()
    server.set_close_callback(lambda: calls.append("late"))
    assert sorted(calls) == ["client", "late", "server"]
    assert client.uid != server.uid


@pytest.mark.parametrize(("n", "from_creation"), [(2, False), (3, True)])
async def test_close_after_n_recv(pair, n, from_creation):
    client, server = pair
    for _ in range(4):
        await client.send(b"x")
    await server.recv(bytearray(1))
    with pytest.raises(UCXError, match="cannot be less than"):
        server.close_after_n_recv(0, count_from_ep_creation=True)
    server.close_after_n_recv(n, count_from_ep_creation=from_creation)
    with pytest.raises(UCXError, match="already been set"):
        server.close_after_n_recv(5)
    for _ in range(2):
        assert not server.closed()
        await server.recv(bytearray(1))
    assert server.closed()
    await assert_all_raise(UCXCloseError, server.recv(bytearray(1)))
    await until(client.closed)


async def test_close_after_no_more_receives_closes_now(pair):
    client, server = pair
    server.close_after_n_recv(0)
    assert server.closed()
    await until(client.closed)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_kept_endpoint_outlives_its_callback_and_its_listener(kind):
    kept = asyncio.Queue()
    listener = ucp.create_listener(kept.put_nowait if kind == "sync" else kept.put)
    assert (listener.ip, listener.closed()) == ("127.0.0.1", False)
    client, server = await connect(listener), await kept.get()
    listener.close()
    listener.close()
    assert listener.closed()
    with pytest.raises(UCXNotConnected, match="nobody is listening"):
        await connect(listener)
    await client.send(b"still here")
    assert await server.recv_obj() == b"still here"
    await client.close()


@pytest.mark.parametrize("fails", [False, True])
async def test_a_dropped_endpoint_is_closed(fails, caplog):
    async def greet(ep):
        await ep.send(b"hello")
        await ep.recv(bytearray(1 if fails else 2))

    with contextlib.closing(ucp.create_listener(greet)) as listener:
        for _ in range(2):
            client = await connect(listener)
            await client.send(b"hi")
            assert await client.recv_obj() == b"hello"
            await assert_all_raise(UCXCanceled, client.recv_obj())
    assert ("length mismatch" in caplog.text) == fails


async def test_an_endpoint_dropped_in_another_thread_is_closed():
    kept = asyncio.Queue()
    with contextlib.closing(ucp.create_listener(kept.put)) as listener:
        client, holder = await connect(listener), [await kept.get()]
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    await until(client.closed)


async def test_a_dropped_listener_stops():
    port = ucp.create_listener(print).port
    await asyncio.sleep(0)
    with pytest.raises(UCXNotConnected):
        await ucp.create_endpoint("127.0.0.1", port)


async def test_a_chosen_port_and_a_taken_one():
    first = ucp.create_listener(print)
    with pytest.raises(UCXError, match="in use"):
        ucp.create_listener(print, first.port)
    first.close()
    with contextlib.closing(ucp.create_listener(print, port=first.port)) as second:
        assert second.port == first.port


def test_a_listener_ends_with_its_loop():
    async def listen():
        return ucp.create_listener(print)

    listener = asyncio.run(listen())
    assert listener.closed()
    ucp.reset()
