"""The asyncio publisher and subscriber."""

import asyncio
import contextlib
import threading
from collections.abc import Generator
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar, Unpack

from msgxfer.codec.targets import target_in, target_on
from msgxfer.connection.address import AddressLike
from msgxfer.errors import EndpointClosed
from msgxfer.options import ConnectArguments, ListenArguments
from msgxfer.protocol.operation import NEVER
from msgxfer.publishing.publisher import PublisherFace
from msgxfer.publishing.subscriber import Feed, SubscriberFace
from msgxfer.publishing.waits import Notify, Waits
from msgxfer.system.bells import Bell
from msgxfer.system.deadlines import LONGEST_WAIT_SECONDS

_Out = TypeVar("_Out")

# A call that never has to wait still lets the loop turn this often.
_TURN_SECONDS = 1e-3


class _LoopWaits(Waits):
    blocks = False
    cancellation = (asyncio.CancelledError,)

    def __init__(self) -> None:
        self._sleepers: set[asyncio.Future[None]] = set()
        self._turn_due = 0.0

    async def turn(self) -> None:
        await asyncio.sleep(0)

    async def turn_if_due(self) -> None:
        if monotonic() > self._turn_due:
            await asyncio.sleep(0)
            self._turn_due = monotonic() + _TURN_SECONDS

    async def notified(self, notify: Notify) -> None:
        possible = asyncio.get_running_loop().create_future()
        notify(partial(_wake_from_any_thread, possible))
        await possible

    async def rung(self, bell: Bell, rings: int, deadline: float) -> None:
        sleeper = asyncio.get_running_loop().create_future()
        self._sleepers.add(sleeper)
        try:
            if bell.rings() == rings:
                await sleeper
        finally:
            self._sleepers.discard(sleeper)

    def relay(self, feed: Feed) -> None:
        """For a thread of its own, since an event loop can't wait for a bell."""
        newest = feed.newest
        while True:
            with newest.lock:
                bell = newest.bell
                rings, is_over = bell.rings(), feed.is_closed
            for sleeper in self._sleepers.copy():
                _wake_from_any_thread(sleeper)
            if is_over:
                return
            bell.wait(rings, LONGEST_WAIT_SECONDS)


class Publisher(PublisherFace):
    """Listens for subscribers, with the options of `listen`, and gives each the newest value.

    Leaving `async with` normally closes it. After an exception, subscribers get ConnectionLost.
    """

    def __init__(self, address: AddressLike, **options: Unpack[ListenArguments]) -> None:
        super().__init__(address, options)
        self._waits = _LoopWaits()

    async def publish(self, obj: object) -> None:
        """Take one copy of `obj` as the newest value, without waiting for any subscriber.

        If the call raises or is cancelled, the value before it stays the newest.
        """
        await self._hub.publish(obj, self._waits)

    async def close(self) -> None:
        """Deliver the last value, and end. Cancelling the call aborts."""
        hub = self._hub
        if not hub.is_inherited:
            try:
                hub.begin_close()
                await self._waits.notified(hub.thread.when_done)
            finally:
                hub.abort()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            await self.close()
        elif not self._hub.is_inherited:
            self._hub.abort()


class Subscriber(SubscriberFace):
    """Connects to a publisher, with the options of `connect`. Await it, or use `async with`.

    With `retry_for`, it also waits that long for a new publisher whenever one has ended.
    """

    def __init__(self, address: AddressLike, **options: Unpack[ConnectArguments]) -> None:
        super().__init__(address, options)
        self._waits = _LoopWaits()
        self._relay = threading.Thread(
            None, self._waits.relay, "msgxfer subscriber's relay", (self._feed,), daemon=True
        )
        self._relay.start()

    async def recv(self, *, device: str | None = None) -> Any:
        """Return the newest value that this subscriber hasn't had. Cancelling loses nothing."""
        return await self._feed.receive(target_on(device), self._waits, NEVER)

    async def recv_into(self, out: _Out) -> _Out:
        """Like `recv`, but fill `out`, as an endpoint's `recv_into` does.

        If the call is cancelled, `out` is as it was, or holds the whole value.
        """
        filled: _Out = await self._feed.receive(target_in(out), self._waits, NEVER)
        return filled

    async def close(self) -> None:
        """End the subscription. Calls that are waiting raise EndpointClosed."""
        feed = self._feed
        feed.close()
        if not feed.is_inherited:
            await self._waits.notified(feed.thread.when_done)
            feed.thread.finish()
            self._relay.join()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv()
        except EndpointClosed:
            raise StopAsyncIteration from None

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._feed.connected(self._waits, NEVER)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


def _wake_from_any_thread(future: asyncio.Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_wake, future)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
