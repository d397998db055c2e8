"""Between two hosts: one that vanishes is noticed, and one that is only busy is not dropped."""

import asyncio
import contextlib
import logging.handlers
import socket
import time

import numpy as np
import pytest

import msgxfer
from msgxfer.runtime import send_timers
from tests.conformance.programs import echo
from tests.support.data import CLOG, KiB, MiB
from tests.support.fixtures import only
from tests.support.namespaces import two_hosts
from tests.support.tasks import cancel, start, until
from tests.support.transports import Transport

pytestmark = [only("tcp"), pytest.mark.asyncio(loop_factories=["asyncio"])]

PEER_TIMEOUT = 3
LEEWAY = 1
"""For a loaded machine. The kernel alone would take many minutes."""


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


async def connect_many(parent, host, directory, is_listener, count):
    """Return `count` connections over TCP and as many over TLS, swapping addresses by `parent`."""
    endpoints = []
    for transport in [Transport(name, directory) for name in ("tcp", "tls")]:
        options = {"peer_timeout": PEER_TIMEOUT, "token": "secret"}
        if is_listener:
            async with msgxfer.listen(
                f"{host.ip}:0", **options, **transport.listen_options
            ) as door:
                parent.tell(door.address)
                endpoints += [await door.accept() for _ in range(count)]
            continue
        address, options = await parent.hear(), options | transport.connect_options
        if "ssl" in options:
            options["ssl"].check_hostname = False
        endpoints += [await msgxfer.connect(address, **options) for _ in range(count)]
    assert [ep.transport for ep in endpoints] == ["tcp"] * count + ["tls"] * count
    return endpoints


async def introduce(listener, client):
    for _ in range(2):
        client.tell(await listener.hear())


async def wait_idle(ep):
    await ep.recv()


async def send_and_wait(ep):
    await ep.send("unacknowledged")
    await ep.recv()


async def keep_sending(ep):
    while True:
        await ep.send(np.zeros(KiB, np.uint8))
        await asyncio.sleep(0.05)


async def send_much(ep):
    await ep.send(np.zeros(CLOG, np.uint8))


async def send_and_close(ep):
    await ep.send("unacknowledged")
    await ep.close()


AFTER_THE_CUT = [wait_idle, send_and_wait, keep_sending, send_much, send_and_close]
COUNT = len(AFTER_THE_CUT) + 1


async def time_of_loss(coroutine):
    with pytest.raises(msgxfer.ConnectionLost, match=r"peer_timeout|No route"):
        await coroutine
    return time.monotonic()


async def lose_the_peer(parent, *arguments):
    endpoints = await connect_many(parent, *arguments, COUNT)
    losses = {}
    for ep in endpoints[::COUNT]:
        losses[ep.transport, "full window"] = await start(time_of_loss(send_much(ep)))
    parent.tell()
    await parent.hear()
    others = [ep for index, ep in enumerate(endpoints) if index % COUNT]
    for ep, activity in zip(others, AFTER_THE_CUT * 2, strict=True):
        losses[ep.transport, activity.__name__] = await start(time_of_loss(activity(ep)))
    await asyncio.wait(losses.values(), timeout=4 * PEER_TIMEOUT)
    return {case: task.result() if task.done() else float("inf") for case, task in losses.items()}


async def never_read(parent, *arguments):
    endpoints = await connect_many(parent, *arguments, COUNT)
    parent.tell(len(endpoints))
    parent.block()


def can_cap_window_probes():
    with socket.socket() as sock, contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, 44, 1000)  # TCP_RTO_MAX_MS
        return True
    return False


async def test_a_vanished_host_is_noticed_within_peer_timeout(start_on, transport):
    """Idle, mid-send, closing and with a full window; by a listener and by a client."""

    async def lose(cut, survivor_listens):
        with two_hosts() as (here, there):
            survivor = start_on(here, lose_the_peer, here, transport.directory, survivor_listens)
            victim = start_on(there, never_read, there, transport.directory, not survivor_listens)
            await introduce(*(survivor, victim) if survivor_listens else (victim, survivor))
            await victim.hear()
            await survivor.hear()
            await asyncio.sleep(1)  # for the window to fill, and its probes to back off
            getattr(there, cut)()
            cut_at = time.monotonic()
            survivor.tell()
            delays = {case: at - cut_at for case, at in (await survivor.hear()).items()}
        assert len(delays) == 2 * COUNT
        for (_, case), delay in delays.items():
            # A documented limit of older kernels, which leave ever longer between probes.
            is_slow = case == "full window" and not can_cap_window_probes()
            assert delay < (4 if is_slow else 1) * PEER_TIMEOUT + LEEWAY, delays

    await asyncio.gather(lose("vanish", True), lose("vanish", False), lose("unplug", False))


async def ask_for_sizes(parent, *arguments):
    async def ask(ep, size):
        await ep.send(np.zeros(size, np.uint8))
        assert await ep.recv() == size
        await ep.close()

    endpoints = await connect_many(parent, *arguments, 3)
    await parent.hear()
    await asyncio.gather(*map(ask, endpoints, [0, MiB // 8, CLOG // 2] * 2))
    return "all answered"


async def answer_late(parent, *arguments):
    endpoints = await connect_many(parent, *arguments, 3)
    parent.tell()
    parent.block()
    for ep in endpoints:
        await ep.send((await ep.recv()).size)
    await asyncio.gather(*[ep.wait_closed() for ep in endpoints])


async def test_a_peer_that_computes_or_is_stopped_is_kept(start_on, hosts, transport):
    """Even with a full window, and even if this side is stopped for that long as well."""

    async def outlast(stopped):
        asker = start_on(hosts[0], ask_for_sizes, hosts[0], transport.directory, False)
        answerer = start_on(hosts[1], answer_late, hosts[1], transport.directory, True)
        await introduce(answerer, asker)
        await answerer.hear()
        asker.tell()
        await asyncio.sleep(0.5)
        for child in [answerer, asker][:stopped]:
            child.pause()
        await asyncio.sleep(2.5 * PEER_TIMEOUT)
        asker.resume()
        answerer.resume()
        answerer.tell()
        assert await asker.hear() == "all answered"

    await asyncio.gather(*map(outlast, range(3)))


async def serve_echo(parent, address):
    async with msgxfer.listen(address, echo, token="secret") as listener:
        parent.tell(listener.port)
        await parent.hear()


async def try_connecting(parent, address):
    try:
        async with msgxfer.connect(address, token="secret", connect_timeout=1) as ep:
            await ep.send(np.arange(MiB))
            assert np.array_equal(await ep.recv(), np.arange(MiB))
            return ep.transport
    except msgxfer.ConnectError as error:
        return str(error)


async def test_a_bare_address_falls_back_to_tcp_between_hosts(start_on, hosts):
    here, there = hosts
    address = f"{there.ip}:{await start_on(there, serve_echo, f'{there.ip}:0').hear()}"
    assert await start_on(there, try_connecting, address).hear() == "shm"
    assert await start_on(here, try_connecting, address).hear() == "tcp"
    assert "different hosts" in await start_on(here, try_connecting, f"shm://{address}").hear()
    there.vanish()
    assert "its host didn't answer" in await start_on(here, try_connecting, address).hear()


async def accept_one(parent, host):
    async with msgxfer.listen(f"{host.ip}:0", token="secret") as listener:
        parent.tell(listener.address)
        ep = await listener.accept()
    await ep.wait_closed()


async def send_into_silence(parent):
    send_timers._STALL_WARNING_SECONDS = 2
    said = logging.handlers.BufferingHandler(10)
    logging.getLogger("msgxfer").addHandler(said)
    ep = await msgxfer.connect(await parent.hear(), token="secret")
    parent.tell()
    await parent.hear()
    sending = await start(ep.send(np.zeros(CLOG, np.uint8)))
    await until(lambda: said.buffer)
    await cancel(sending)
    ep.abort()
    return said.buffer[0].getMessage()


async def test_a_send_that_nobody_acknowledges_doesnt_blame_the_peers_loop(hosts, start_on):
    here, there = hosts
    listener, client = start_on(there, accept_one, there), start_on(here, send_into_silence)
    client.tell(await listener.hear())
    await client.hear()
    there.vanish()
    client.tell()
    assert "host acknowledges nothing" in await client.hear()
