"""A stream of 1 KiB messages over TLS, beside asyncio's TLS streams."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

import msgxfer

from .contenders import Contender, Link
from .echo import check_equal
from .processes import Side
from .report import Row
from .settings import Settings

BATCH = [np.random.default_rng(index).bytes(1024) for index in range(2000)]


async def _context(side: Side) -> ssl.SSLContext:
    import trustme

    if not side.is_server:
        return ssl.create_default_context(cadata=await side.swap())
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    await side.swap(authority.cert_pem.bytes().decode())
    return context


@asynccontextmanager
async def _open_ours(side: Side) -> AsyncIterator[Link]:
    context = await _context(side)
    if side.is_server:
        async with msgxfer.listen("tcp://127.0.0.1:0", ssl=context) as listener:
            await side.swap(listener.address)
            endpoint = await listener.accept()
    else:
        endpoint = await msgxfer.connect(await side.swap(), ssl=context)
    async with endpoint:
        yield endpoint


@asynccontextmanager
async def _open_asyncio(side: Side) -> AsyncIterator[Link]:
    context = await _context(side)
    if side.is_server:
        accepted = asyncio.get_running_loop().create_future()
        server = await asyncio.start_server(
            lambda *pair: accepted.set_result(pair), "127.0.0.1", 0, ssl=context, limit=2**20
        )
        await side.swap(server.sockets[0].getsockname())
        reader, writer = await accepted
        server.close()
    else:
        reader, writer = await asyncio.open_connection(*await side.swap(), ssl=context)

    async def send(message: bytes) -> None:
        writer.write(len(message).to_bytes(4) + message)
        await writer.drain()

    async def recv() -> bytes:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

    yield SimpleNamespace(send=send, recv=recv)
    writer.transport.abort()


async def _receive(link: Link) -> None:
    recv = link.recv
    while await recv():
        for _ in BATCH:
            last = await recv()
        check_equal(last, BATCH[-1])
    await link.send(b"all here")


async def _send(link: Link, seconds: float) -> list[float]:
    send, count, began = link.send, 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        await send(b"more")
        for message in BATCH:
            await send(message)
        count += len(BATCH)
    await send(b"")
    await link.recv()
    return [count / (time.perf_counter() - began)]


def _measure(contender: Contender, seconds: float) -> list[float]:
    return list(contender.run(_receive, partial(_send, seconds=seconds))[1])


def run(settings: Settings) -> Iterator[Row]:
    contenders = Contender("msgxfer", _open_ours), Contender("asyncio", _open_asyncio)
    trials = {each.name: partial(_measure, each, 3 * settings.seconds) for each in contenders}
    [own], [theirs] = settings.interleave(trials).values()
    yield Row("1 KiB messages over TLS", "msg/s", own, "asyncio's streams", theirs, "at least", 1)
