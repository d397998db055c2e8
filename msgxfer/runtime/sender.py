"""A send, once its message is encoded: writing it, and waiting until it has left."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from msgxfer.arrays.ownership import holds_of
from msgxfer.arrays.storages import StorageHold
from msgxfer.errors import MessageTooLarge, SerializationError
from msgxfer.frames import Encoded, Encoding, parts_of
from msgxfer.payload import PartQueue
from msgxfer.protocol.call_tags import NO_LABEL
from msgxfer.protocol.operation import NEVER
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.snapshots import Snapshot

# Of a larger message, too little could leave at once to be worth the try.
_MOST_AT_ONCE = 32 * 2**20


class Sender:
    def __init__(self, driver: Driver, allow_pickle: bool, max_message_size: int) -> None:
        self.encoding = Encoding(allow_pickle, driver.spin.poll_seconds)
        self._driver = driver
        self._session = driver.session
        self._max_size = max_message_size

    def encode(self, obj: Any, may_move: bool) -> Any:
        """This needs no lock. With `may_move`, it gives each frame's memory and not yet parts."""
        return self.encoding.encode_frames(obj) if may_move else self.encoding.encode(obj)

    def start(
        self, encoded: Encoded, key: bytes, may_move: bool, deadline: float
    ) -> Awaitable[None] | None:
        """Return the rest of the call, if there is any, which must be awaited at once."""
        driver, shared = self._driver, None
        if may_move:
            driver.reactor.hold_signals()
            encoded, shared = self._share(encoded)
        outgoing = self.post(encoded, key, NO_LABEL, shared, deadline != NEVER)
        if outgoing is not None:
            outgoing.deadline = deadline
            return self.finish(outgoing)
        # In a send and receive loop the receive should be the one to yield, with its place held.
        return driver.reactor.turn() if driver.is_long_overdue() else None

    def post(
        self, encoded: Encoded, key: bytes, label: int, shared: Any, is_revocable: bool
    ) -> Outgoing | None:
        """Return the send unless it has left already. It must then be finished or cancelled."""
        driver, session = self._driver, self._session
        header, parts, nbytes = encoded
        try:
            driver.check_caller()
            if driver.activate():
                driver.look_for_close()
            if session.send_ending is not None:
                raise session.send_ending.error()
            if nbytes > self._max_size - len(header):
                raise MessageTooLarge(
                    f"the message takes {nbytes} bytes and a header of {len(header)}, but the "
                    f"max_message_size of {session.peer} is {self._max_size}: "
                    "split it, or raise that limit"
                )
        except BaseException:
            PartQueue(parts).close()
            raise
        driver.spin.sent(nbytes)
        try:
            return session.writer.send(key, header, parts, nbytes, shared, is_revocable, label)
        except BaseException as error:
            driver.fail(error)
            assert session.send_ending is not None
            raise session.send_ending.error() from error

    def detach(self, outgoing: Outgoing, encoded: Encoded) -> None:
        """Write what can leave at once, and copy the rest, so that the caller needn't wait.

        The parts must be `without_live_sources`. Raises MemoryError.
        """
        writer = self._session.writer
        self._driver.reactor.hold_signals()
        if encoded[2] < min(writer.channels_from, _MOST_AT_ONCE):
            self._driver.work_for(outgoing)
        if not outgoing.done:
            writer.replace_unsent(outgoing, Snapshot(encoded[1]))

    async def finish(self, outgoing: Outgoing) -> None:
        driver, session = self._driver, self._session
        try:
            session.awaited_sends.add(outgoing)
            driver.reactor.hold_signals()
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
            driver.schedule()
            raise
        finally:
            session.awaited_sends.discard(outgoing)
        if outgoing.error is not None:
            # Left there, it would form a cycle with this frame and keep the array alive.
            raise outgoing.take_error()

    def _share(self, frames: Any) -> tuple[Encoded, Any]:
        header, contents, nbytes = frames
        for channel in self._session.channels:
            if (shared := channel.share(contents)) is not None:
                return (header, [], nbytes), shared
        return (header, parts_of(contents), nbytes), None


def _check_unmoved(holds: list[StorageHold]) -> None:
    for hold in holds:
        if hold.has_moved():
            raise SerializationError(
                "a tensor was resized or moved while it was being sent. Nothing was delivered"
            )
