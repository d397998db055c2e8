"""Listeners, connections and peer processes on one transport, all ended after the test."""

import asyncio
import contextlib

from tests.support.processes import Child


class Link:
    def __init__(self, transport):
        self.transport = transport
        self._cleanup = contextlib.AsyncExitStack()

    async def listen(self, handler=None, **options):
        listener = await self.transport.listen(handler, **options)
        self._cleanup.push_async_callback(listener.close)
        return listener

    async def connect(self, address, **options):
        return self.own(await self.transport.connect(address, **options))

    async def accept(self, listener):
        return self.own(await listener.accept())

    def own(self, ep):
        """Abort the endpoint after the test."""
        self._cleanup.push_async_callback(ep.wait_closed)
        self._cleanup.callback(ep.abort)
        return ep

    async def pair(self, *, client=None, server=None, **both):
        """Return a client and its server in this process. The arguments are their options."""
        listener = await self.listen(**both | (server or {}))
        connected = await self.connect(listener.address, **both | (client or {}))
        accepted = await self.accept(listener)
        assert connected.transport == accepted.transport == self.transport.name
        return connected, accepted

    def child(self, program, *args):
        """Start a `Child`, and kill it after the test."""
        child = Child(program, *args)
        self._cleanup.callback(child.dispose)
        return child

    async def peer(self, program, *args, child_listens=False, **options):
        """Return an endpoint, and the `Child` that runs `program(ep, parent, *args)` as its peer.

        The child's endpoint is closed when the program returns. Both ends get the options.
        Nothing that the test sends is taken in before the program's first `await`.
        """
        if child_listens:
            child = self.child(_accept_and_run, self.transport, options, program, args)
            ep = await self.connect(await child.hear(), **options)
        else:
            listener = await self.listen(**options)
            child = self.child(
                _connect_and_run, self.transport, listener.address, options, program, args
            )
            async with asyncio.timeout(30):
                ep = await self.accept(listener)
        assert ep.transport == self.transport.name
        child.tell()
        await child.hear()
        child.tell()
        return ep, child

    async def aclose(self):
        await self._cleanup.aclose()


async def _run_once_both_are_ready(ep, parent, program, args):
    # A program may block its loop at once, which must not hold up the other end's handshake.
    await parent.hear()
    parent.tell()
    # A turning loop would take in the test's first messages before the program has set itself up.
    parent.block()
    return await program(ep, parent, *args)


async def _connect_and_run(parent, transport, address, options, program, args):
    async with await transport.connect(address, **options) as ep:
        return await _run_once_both_are_ready(ep, parent, program, args)


async def _accept_and_run(parent, transport, options, program, args):
    async with await transport.listen(**options) as listener:
        parent.tell(listener.address)
        ep = await listener.accept()
    try:
        result = await _run_once_both_are_ready(ep, parent, program, args)
        await ep.close()
        return result
    finally:
        ep.abort()
