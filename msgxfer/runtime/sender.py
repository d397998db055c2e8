"""A send from start to end: encoding its message, writing it, and waiting until it has left."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgxfer.arrays.ownership import holds_of
from msgxfer.arrays.storages import StorageHold
from msgxfer.errors import MessageTooLarge, SerializationError
from msgxfer.frames import FEATURE, Encoded, encode, encode_frames, parts_of
from msgxfer.options import Peer
from msgxfer.payload import Part, PartQueue, SharedFrames
from msgxfer.protocol.call_tags import NO_LABEL
from msgxfer.protocol.operation import NEVER
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.tags import encode_tag


class Sender:
    def __init__(self, driver: Driver, allow_pickle: bool, peer: Peer) -> None:
        # Called for each message that has passed the checks, before any of it is written.
        self.announce: Callable[[], None] | None = None
        self._driver = driver
        self._session = driver.session
        self._allow_pickle = allow_pickle
        self._has_adapters = FEATURE in peer.features
        self._max_size = peer.max_message_size

    def start(
        self, obj: Any, tag: object, may_move: bool, deadline: float = NEVER
    ) -> Awaitable[None] | None:
        """Return the rest of the call, if there is any, which must be awaited at once."""
        driver = self._driver
        driver.check_caller_quickly()
        outgoing = self.begin(obj, encode_tag(tag), NO_LABEL, may_move, deadline != NEVER)
        if outgoing is not None:
            outgoing.deadline = deadline
            return self.finish(outgoing)
        # In a send and receive loop the receive should be the one to yield, with its place held.
        return driver.reactor.turn() if driver.is_long_overdue() else None

    def begin(
        self, obj: Any, key: bytes, label: int, may_move: bool, is_revocable: bool
    ) -> Outgoing | None:
        """Return the send unless it has left already. It must then be finished or cancelled."""
        if may_move:
            header, parts, nbytes, shared = self._encode_move(obj)
            return self.post((header, parts, nbytes), key, label, shared, is_revocable)
        return self.post(self.encode(obj), key, label, None, is_revocable)

    def encode(self, obj: Any) -> Encoded:
        return encode(obj, self._allow_pickle, self._has_adapters, self._driver.spin.poll_seconds)

    def post(
        self, encoded: Encoded, key: bytes, label: int, shared: Any, is_revocable: bool
    ) -> Outgoing | None:
        """Like `begin`, for a message that is encoded already."""
        driver, session = self._driver, self._session
        header, parts, nbytes = encoded
        if driver.activate():
            driver.look_for_close()
        if session.send_ending is not None or nbytes > self._max_size - len(header):
            PartQueue(parts).close()
            if session.send_ending is not None:
                raise session.send_ending.error()
            raise MessageTooLarge(
                f"the message takes {nbytes} bytes and a header of {len(header)}, but the "
                f"max_message_size of {session.peer} is {self._max_size}: "
                "split it, or raise that limit"
            )
        driver.spin.sent(nbytes)
        if self.announce is not None:
            self.announce()
        try:
            return session.writer.send(key, header, parts, nbytes, shared, is_revocable, label)
        except BaseException as error:
            driver.fail(error)
            assert session.send_ending is not None
            raise session.send_ending.error() from error

    def _encode_move(self, obj: Any) -> tuple[bytes, list[Part], int, SharedFrames | None]:
        header, contents, nbytes = encode_frames(obj, self._allow_pickle, self._has_adapters)
        for channel in self._session.channels:
            if (shared := channel.share(contents)) is not None:
                return header, [], nbytes, shared
        return header, parts_of(contents), nbytes, None

    async def finish(self, outgoing: Outgoing) -> None:
        driver, session = self._driver, self._session
        try:
            session.awaited_sends.add(outgoing)
            if holds := holds_of(outgoing.parts.remaining()):
                outgoing.check_memory = partial(_check_unmoved, holds)
            del holds
            while not outgoing.done:
                try:
                    if not driver.work_for(outgoing):
                        await driver.pause(outgoing)
                except TimedOut:
                    if not (outgoing.is_revocable and session.writer.is_committed(outgoing)):
                        raise
                    # A timeout would say that nothing was delivered.
                    outgoing.deadline = NEVER
        except BaseException:
            session.writer.cancel(outgoing)
            driver.nudge()
            raise
        finally:
            session.awaited_sends.discard(outgoing)
        if outgoing.error is not None:
            # Left there, it would form a cycle with this frame and keep the array alive.
            raise outgoing.take_error()


def _check_unmoved(holds: list[StorageHold]) -> None:
    for hold in holds:
        if hold.has_moved():
            raise SerializationError(
                "a tensor was resized or moved while it was being sent. Nothing was delivered"
            )
