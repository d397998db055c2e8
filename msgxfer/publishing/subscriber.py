"""A subscriber, apart from how its calls wait.

A receive works in the caller's thread, and copies the newest value from this process's memory or
the publisher's. The subscriber's own thread keeps the connection: see `following.py`.
"""

import sys
import warnings
from threading import get_ident
from time import monotonic
from typing import Any

from msgxfer.codec.plans import PlanReader
from msgxfer.codec.targets import with_current_gpu
from msgxfer.connection.address import AddressLike
from msgxfer.connection.background import Background
from msgxfer.connection.connector import parse_arguments
from msgxfer.errors import (
    ConnectionLost,
    EndpointClosed,
    Error,
    MessageTooLarge,
    ProtocolError,
    SerializationError,
    name_call,
    torn_by,
)
from msgxfer.frames import attach_serialized, build
from msgxfer.options import ConnectArguments
from msgxfer.publishing.copying import copy_out
from msgxfer.publishing.following import Follower
from msgxfer.publishing.memory import Value
from msgxfer.publishing.newest import Newest
from msgxfer.publishing.waits import Waits
from msgxfer.runtime.driver import TimedOut
from msgxfer.sink import Sink, Target
from msgxfer.system import forks


class _Call:
    """One receive. Once it has copied a value, it knows how to leave that unseen again."""

    position = 0
    # The feed's last position and its count of skipped values, before this one's.
    before = 0, 0
    has_ended = False


class Feed:
    def __init__(self, address: AddressLike, options: ConnectArguments) -> None:
        parsed, self._options = parse_arguments(address, options)
        self.address = str(parsed)
        self.newest = Newest()
        self.skipped = 0
        self.is_closed = self.is_inherited = False
        self._plans = PlanReader()
        # The position of the last value that was had.
        self._had = 0
        self._calls: set[_Call] = set()
        # The call that is copying, since a page has room for one claim, and whether any waits.
        self._reader: _Call | None = None
        self._reading_thread = 0
        self._is_contended = False
        forks.in_child(self, Feed._disown)
        follower = Follower(parsed, self._options, self.newest)
        self.thread = Background("msgxfer subscriber", follower.run)

    async def connected(self, waits: Waits, deadline: float) -> bool:
        """Returns False at the deadline. Raises ConnectError."""
        newest = self.newest
        while True:
            with newest.lock:
                bell = newest.bell
                rings = bell.rings()
                if newest.has_connected:
                    return True
                newest.raise_if_ended()
            if monotonic() >= deadline:
                return False
            await waits.rung(bell, rings, deadline)

    async def receive(self, target: Target, waits: Waits, deadline: float) -> Any:
        """Raises TimedOut if there is no new value by the deadline."""
        call = _Call()
        try:
            try:
                self._calls.add(call)
                return await self._receive(call, with_current_gpu(target), waits, deadline)
            finally:
                call.has_ended = True  # If signals defeat this release too, the next call does it.
                if self._reader is call:  # A signal handler raised in the release itself.
                    self._release(call)
                self._calls.discard(call)
        except BaseException as error:
            # Outermost, since a signal handler may raise after any call above.
            if call.position and not isinstance(error, (SerializationError, ProtocolError)):
                self._put_back(call)
            if isinstance(error, Error):
                name_call(error, "recv" if target.out is None else "recv_into")
            raise

    def close(self) -> None:
        """The thread ends soon, unless a call is still copying and needs its claim heeded."""
        if self.is_inherited:
            return
        with self.newest.lock:
            self.is_closed = True
            self.newest.end(self._closed_here(), keeps_value=False)
            if self._reader is None or self._reader.has_ended:
                self.thread.cancel()

    def is_in_use(self) -> bool:
        """Whether its thread may be waiting for a call, such as one that a signal interrupted."""
        return bool(self._calls)

    async def _receive(self, call: _Call, target: Target, waits: Waits, deadline: float) -> Any:
        newest = self.newest
        if self.is_inherited:
            raise RuntimeError(
                "this subscriber belongs to the parent process: subscribe again after a fork"
            )
        await waits.turn_if_due()
        while True:
            sink = None
            try:
                with newest.lock:
                    bell = newest.bell
                    rings = bell.rings()
                    position, value = self._claim(call, waits)
                if value is not None:
                    sink = await self._copy(position, value, target, waits)
                if sink is not None:
                    call.position, call.before = position, (self._had, self.skipped)
                    self._count(position)
            finally:
                self._release(call)
            if sink is not None:
                return self._build(sink)
            if value is None:
                until = max(deadline, newest.expected_until)
                if monotonic() >= until:
                    raise TimedOut
                await waits.rung(bell, rings, until)

    def _claim(self, call: _Call, waits: Waits) -> tuple[int, Value | None]:
        if self.is_closed:
            raise self._closed_here()
        if self._reader is not None and self._reader.has_ended:
            self._release(self._reader)
        if self._reader is not None:
            if waits.blocks and self._reading_thread == get_ident():
                raise RuntimeError("this thread is in the middle of a call on this subscriber")
            self._is_contended = True
            return 0, None
        self._reader, self._reading_thread = call, get_ident()
        position, value = self.newest.claim()
        if position > self._had:
            return position, value
        self.newest.raise_if_ended()
        return 0, None

    def _release(self, call: _Call) -> None:
        with self.newest.lock:
            if self._reader is call:
                self._reader = None
                self.newest.release()
                if self._is_contended:
                    self._is_contended = False
                    self.newest.bell.ring()
                if self.is_closed:
                    self.thread.cancel()

    async def _copy(self, position: int, value: Value, target: Target, waits: Waits) -> Sink | None:
        """None means that the value was overwritten, after its connection had ended."""
        try:
            if value.size > self._options.max_message_size:
                raise MessageTooLarge(
                    f"the value from {self.address} takes {value.size} bytes, but max_message_size "
                    f"is {self._options.max_message_size}: raise that limit"
                )
            plan = self._plans.read_plan(value.data[: value.header_size].tobytes())
            payload = value.data[value.header_size :].data
            if len(payload) != plan.nbytes:
                raise ProtocolError(f"a value from {self.address} doesn't fit its header")
            sink = await copy_out(plan, payload, target, waits)
        except (MessageTooLarge, ProtocolError, SerializationError):
            if not value.is_intact():
                return None
            self._count(position)
            raise
        if value.is_intact():
            return sink
        if target.out is not None:
            raise torn_by(ConnectionLost(f"the connection to {self.address} ended in mid-copy"))
        return None

    def _count(self, position: int) -> None:
        self._had, self.skipped = position, self.skipped + position - self._had - 1

    def _put_back(self, call: _Call) -> None:
        with self.newest.lock:
            if self._had == call.position:
                self._had, self.skipped = call.before
                self.newest.bell.ring()

    def _build(self, sink: Sink) -> Any:
        """This runs the program's own decoders, so it comes after the claim's release."""
        try:
            return build(sink, self._options.allow_pickle)
        except SerializationError as error:
            attach_serialized(error, sink)
            raise

    def _closed_here(self) -> EndpointClosed:
        return EndpointClosed(f"the subscriber to {self.address} was closed on this side")

    def _disown(self) -> None:
        self.is_inherited = True


class SubscriberFace:
    """What the asyncio subscriber and the blocking one have in common."""

    def __init__(self, address: AddressLike, options: ConnectArguments) -> None:
        self._feed = Feed(address, options)

    @property
    def skipped(self) -> int:
        """How many values were published before the last one received, and not received."""
        return self._feed.skipped

    def __repr__(self) -> str:
        return (
            f"<Subscriber to {self._feed.address}, {'closed' if self._feed.is_closed else 'open'}>"
        )

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        """At exit its thread stands still, wherever it was."""
        if is_exiting() or not hasattr(self, "_feed"):
            return
        if not (self._feed.is_closed or self._feed.is_inherited):
            what = repr(self)
            self._feed.close()
            warnings.warn(f"unclosed {what}", ResourceWarning, stacklevel=1, source=self)
