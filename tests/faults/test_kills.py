"""`kill -9` of either side in any state: the survivor knows within a second, and keeps nothing."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.faults.traces import held
from tests.support.data import CLOG, KiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_all_raise, assert_waiting, start, turns, until

WHOLE = [pattern(8), "text", pattern(30 * KiB)]


async def send_and_freeze(ep, parent, is_mid_message):
    for message in WHOLE:
        await ep.send(message, tag="whole")
    await parent.hear()
    parent.tell()
    parent.block()
    if is_mid_message:
        sending = await start(ep.send(np.zeros(CLOG, np.uint8)))
        await turns(3)
        assert not sending.done()
    parent.tell()
    parent.block()


@pytest.mark.parametrize("victim", ["listener", "client"])
@pytest.mark.parametrize("state", ["idle", "mid-message", "clogged", "closing"])
async def test_every_waiter_is_woken_and_nothing_is_left(link, state, victim):
    sockets, mappings = held()
    ep, child = await link.peer(
        send_and_freeze, state == "mid-message", child_listens=victim == "listener"
    )
    await until(lambda: ep.stats.messages_received == len(WHOLE))
    child.tell()
    child.block()
    child.tell()
    child.block()
    calls = [ep.recv(), ep.recv_into(np.empty(1), 1), ep.probe(2)]
    if state in ("clogged", "closing"):
        calls += [ep.send(np.zeros(CLOG, np.uint8)), ep.send(np.zeros(CLOG, np.uint8), tag=3)]
        calls += [ep.send("queued")]
    calls += [ep.close()] if state == "closing" else []
    waiters = [await start(call) for call in calls]
    await assert_waiting(*waiters, seconds=0.03)
    child.kill()
    async with asyncio.timeout(1):
        await assert_all_raise(msgxfer.ConnectionLost, *waiters)
    assert_same([await ep.recv("whole") for _ in WHOLE], WHOLE)
    await assert_all_raise(msgxfer.ConnectionLost, ep.recv_any())
    assert ep.stats.bytes_buffered == 0
    # With no close or abort. What is new is the line to the child, and our own listener.
    assert held() == (sockets + 1 + (victim == "client"), mappings)
    assert not [name for name in os.listdir("/dev/shm") if "msgxfer" in name]


async def connect_in_steps(parent, transport, address, count):
    connecting = asyncio.create_task(msgxfer.connect(address, **transport.connect_options))
    for _ in range(count):
        await asyncio.sleep(0)
        parent.tell(False)
        parent.block()
    parent.tell(connecting.done())
    parent.block()


async def test_a_client_killed_at_each_step_of_its_handshake(link):
    listener = await link.listen(echo)
    sockets, mappings = held()
    for count in range(100):
        child = link.child(connect_in_steps, link.transport, listener.address, count)
        for _ in range(count):
            await child.hear()
            await turns(5)
            child.tell()
        is_connected = await child.hear()
        child.kill()
        sockets += 1  # the line to the child
        await until(lambda expected=(sockets, mappings): held() == expected)
        if is_connected:
            return
    pytest.fail("the handshake never ended")


async def listen_and_freeze(parent, transport):
    async with msgxfer.listen(transport.new_address(), **transport.listen_options) as listener:
        parent.tell(listener.address)
        parent.block()


async def test_a_listener_killed_during_a_handshake_and_then_replaced(link, transport):
    """On a Unix socket, the replacement has to clear away the file that the dead one couldn't."""
    child = link.child(listen_and_freeze, transport)
    address = await child.hear()
    connecting = await start(link.connect(address))
    await assert_waiting(connecting, seconds=0.03)
    child.kill()
    async with asyncio.timeout(1):
        await assert_all_raise(msgxfer.ConnectError, connecting, link.connect(address))
    async with msgxfer.listen(address, echo, **transport.listen_options):
        await (await link.connect(address)).close()
    assert not Path(address.removeprefix("unix://")).exists()


@only("unix")
async def test_the_file_of_a_listener_that_is_only_stopped_is_left_alone(link, transport):
    child = link.child(listen_and_freeze, transport)
    address = await child.hear()
    child.pause()
    with pytest.raises(msgxfer.ListenError, match="in use"):
        msgxfer.listen(address)
    assert Path(address.removeprefix("unix://")).is_socket()
