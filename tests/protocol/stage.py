"""Puts a `RawPeer` opposite a real listener or client, on the test's transport."""

import asyncio
import contextlib
import socket

import pytest

from tests.protocol.raw import RawPeer, hello, make_memory, when_ready
from tests.transports.ucx.raw import join_by_ucx


class Stage:
    def __init__(self, link, cleanup):
        self.link, self.transport = link, link.transport
        self.wire_name = link.transport.name if link.transport.name in ("shm", "ucx") else "socket"
        self._cleanup = cleanup

    def dial(self, listener):
        """Return a peer that has connected, and has said nothing."""
        family, name = _socket_name(listener.address)
        sock = self._cleanup.enter_context(socket.socket(family))
        sock.connect(name)
        return RawPeer(sock, self._cleanup)

    async def dial_securely(self, listener):
        """Like `dial`, and past TLS's own handshake where there is one."""
        raw = self.dial(listener)
        if context := self.transport.connect_options.get("ssl"):
            await raw.secure(context, "localhost")
        return raw

    async def answer(self, address=None, **options):
        """Return a real client's `connect` as a task, and the peer that it has reached."""
        address = address or self.transport.new_address()
        family, name = _socket_name(address)
        with socket.create_server(name, family=family) as server:
            server.setblocking(False)
            if family != socket.AF_UNIX:
                address = f"{address.removesuffix(':0')}:{server.getsockname()[1]}"
            connecting = asyncio.create_task(self.link.connect(address, **options))
            raw = RawPeer((await when_ready(server.accept))[0], self._cleanup)
        if context := self.transport.listen_options.get("ssl"):
            await raw.secure(context)
        return connecting, raw

    async def greet(self, raw, **claims):
        """Swap hellos. Either side may speak first, since the bytes wait."""
        await raw.say(**hello(self.wire_name, **claims))
        return await raw.hear()

    async def pair(self, role="listener", claims=None, **options):
        """Return a real endpoint in that role, and a raw peer that has been honest so far."""
        if role == "listener":
            listener = await self.link.listen(**options)
            raw = await self.dial_securely(listener)
            await self.greet(raw, **claims or {})
            if self.wire_name == "shm":
                await raw.take_rings()
            if self.wire_name == "ucx":
                raw.ucx = await join_by_ucx(raw, self._cleanup)
            return await self.link.accept(listener), raw
        connecting, raw = await self.answer(**options)
        await self.greet(raw, **claims or {})
        if self.wire_name == "shm":
            memory = make_memory()
            doorbell = await raw.give_rings(await raw.hear(), memory)
            assert await raw.hear() == {"ok": True}
            raw.use_rings(memory, 1, doorbell)
        if self.wire_name == "ucx":
            raw.ucx = await join_by_ucx(raw, self._cleanup)
        return await connecting, raw


@pytest.fixture
def stage(link):
    with contextlib.ExitStack() as cleanup:
        yield Stage(link, cleanup)


def _socket_name(address):
    if address.startswith("unix://"):
        return socket.AF_UNIX, address.removeprefix("unix://")
    return socket.AF_INET, ("127.0.0.1", int(address.rpartition(":")[2]))
