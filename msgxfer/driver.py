"""Runs a session on an event loop.

A call first does its own reading and writing, and spins briefly, without involving the loop.
Only when that leads nowhere does it sleep, and callbacks carry on. Work that is done without the
loop is bounded by a deadline, and is always followed by `_on_turn`, which arms the stream again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from msgxfer import buffers, forks
from msgxfer.errors import ConnectionLost, MessageTooLarge, ProtocolError
from msgxfer.frames import encode
from msgxfer.handshake import Peer
from msgxfer.intrinsics import get_ident, monotonic
from msgxfer.options import Options
from msgxfer.pacing import SpinPolicy, pacer_of
from msgxfer.payload import Landing, Target
from msgxfer.protocol.moves import encode_move
from msgxfer.protocol.operation import Operation
from msgxfer.protocol.outbox import Outgoing
from msgxfer.protocol.session import Ending, Session
from msgxfer.protocol.wire import StreamEnded
from msgxfer.send_timers import SendTimers
from msgxfer.tags import Tag, encode_tag
from msgxfer.transports.stream import Stream

logger = logging.getLogger("msgxfer")

_running_loop = asyncio._get_running_loop


class Driver:
    def __init__(self, stream: Stream, peer_address: str, options: Options, peer: Peer) -> None:
        self.loop = asyncio.get_running_loop()
        self.stream = stream
        self.session = Session(
            stream.wire,
            peer_address,
            max_buffered=options.max_buffered,
            max_message_size=options.max_message_size,
            peer_max_buffered=peer.max_buffered,
            chunk_bytes=stream.chunk_bytes,
            channel=stream.channel,
            courier=stream.courier,
            pipes=stream.pipes if peer.shares_pipes else None,
            retry=self._retry_from_any_thread,
        )
        self.is_inherited = False
        # Set if the connection broke with a message undelivered, for `close` to report.
        self.loss: Ending | None = None
        self.on_change: Callable[[], None] | None = None
        self.end_waiters: list[Operation] = []
        self._wire = stream.wire
        self._peer_max_message_size = peer.max_message_size
        self._may_send_pickle = options.allow_pickle and peer.allow_pickle
        self._pacer = pacer_of(self.loop)
        self._spin = SpinPolicy(options.spin, self._pacer)
        self._is_active = False
        self._is_due = False
        self._has_returning_caller = False
        self._thread = get_ident()
        self._deadline = 0.0
        self._send_timers = SendTimers(self.loop, self.session, self.nudge)
        forks.in_child(self, _disown)
        buffers.add_user()
        stream.attach(self.loop, self._on_ready)
        self.nudge()

    # For the calls of the endpoint.

    def check_caller(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this endpoint belongs to the parent process: connect again after a fork"
            )
        if _running_loop() is not self.loop:
            raise RuntimeError(
                "this endpoint belongs to another event loop: from other threads, use "
                "asyncio.run_coroutine_threadsafe with the loop that made it"
            )

    def activate(self) -> bool:
        """Begin working without the loop. Returns whether this is the first time in this turn."""
        if self._is_active:
            return False
        self._pacer.at_next_turn(self._on_turn)
        self._deadline = monotonic() + self._pacer.share
        self._is_active = True
        if not self.session.over:
            self.stream.disarm()
        return True

    def is_overdue(self) -> bool:
        """Whether the caller must let the loop turn."""
        return monotonic() > self._deadline

    def start_send(self, obj: Any, tag: Tag, may_move: bool) -> Outgoing | bool:
        """Return the send to wait for. If it has left already, return whether to yield."""
        self._check_caller_quickly()
        session = self.session
        key = encode_tag(tag)
        move = None
        if may_move and session.writer.courier is not None:
            header, parts, nbytes, move = encode_move(obj, self._may_send_pickle)
        else:
            header, parts, nbytes = encode(obj, self._may_send_pickle)
        if self.activate():
            self._look_for_close()
        if session.send_ending is not None:
            raise session.send_ending.error()
        if nbytes > self._peer_max_message_size - len(header):
            raise MessageTooLarge(
                f"the message takes {nbytes} bytes and a header of {len(header)}, but the "
                f"max_message_size of {session.peer} is {self._peer_max_message_size}: "
                "split it, or raise that limit"
            )
        self._spin.sent(nbytes)
        try:
            if move is not None:
                outgoing = session.send_moved(key, header, move, nbytes)
            else:
                outgoing = session.send(key, header, parts, nbytes)
        except BaseException as error:
            self.fail(error)
            assert session.send_ending is not None
            raise session.send_ending.error() from error
        if outgoing is not None:
            return outgoing
        # In a send and receive loop the receive should be the one to yield, with its place held.
        return monotonic() > self._deadline + self._pacer.share

    def take_next(self, key: bytes | None, target: Target) -> Landing | None:
        """Land the next message, if it fits a record and the host, and comes within a spin."""
        self._check_caller_quickly()
        self.activate()
        session = self.session
        reader = session.reader
        if not (reader.between_messages() and session.inbox.is_first_in_line(key)):
            return None
        now = monotonic()
        if now > self._deadline or not session.writer.idle():
            return None
        try:
            if not reader.read_prefix():
                if not self._spin_until(False, now):
                    self._deadline = 0.0
                    return None
                if not reader.read_prefix():
                    return None
            landing = reader.read_for(key, target, self._spin.patience())
        except BaseException as error:
            self.fail(error)
            return None
        if session.controls.pending:
            self.flush()
        return landing

    def flush(self) -> None:
        """Write what is waiting, such as credit, since the caller may not turn the loop soon."""
        try:
            self.session.write()
        except BaseException as error:
            self.fail(error)

    def work_for(self, operation: Operation) -> bool:
        """Work until the operation is woken or only waiting is left, and say if it was woken."""
        operation.woken = False
        self.activate()
        if monotonic() < self._deadline:
            self._work(operation, self._deadline)
        elif self.session.controls.pending:
            self.flush()
        return operation.woken

    def pause(self, operation: Operation) -> Awaitable[None]:
        """What to await after `work_for` came back with nothing."""
        if self._spin.patience() and self.is_overdue():
            # Only the time ran out. A real sleep would cost both sides a wake-up.
            self._pacer.leave()
            self._has_returning_caller = True
            return asyncio.sleep(0)
        return self.sleep(operation)

    def sleep(self, operation: Operation) -> Awaitable[None]:
        sleeper = operation.sleeper = self.loop.create_future()
        self._pacer.leave()
        return sleeper

    def nudge(self) -> None:
        """Have the session looked at in the loop's next turn."""
        if not (self.session.over or self.is_inherited or self.loop.is_closed()):
            self._pacer.at_next_turn(self._on_turn)

    def drain(self) -> bool:
        """Do what can be done now without spinning, and return whether that was everything."""
        deadline = monotonic() + self._pacer.share
        try:
            while self.session.write() | self.session.read():
                if monotonic() > deadline:
                    return False
        except BaseException as error:
            self.fail(error)
        return not self.session.inbox.is_sated()

    # Ending.

    def fail(self, error: BaseException) -> None:
        """End the connection for something that reading or writing raised."""
        session = self.session
        if isinstance(error, StreamEnded):
            if self._is_clean_end():
                self.end(session.send_ending or session.closed_here())
            else:
                self._lose(ConnectionLost, f"lost the connection to {session.peer}: {error}")
        elif isinstance(error, ProtocolError):
            self._lose(ProtocolError, f"{session.peer} broke the protocol: {error}")
        else:
            # It may have come between any two steps of a record, so the stream can't go on.
            self._lose(ConnectionLost, f"aborted the connection to {session.peer} on {error!r}")
            if not isinstance(error, Exception):
                raise error
            if not isinstance(error, MemoryError):
                logger.error("the connection to %s failed", session.peer, exc_info=error)

    def abort(self) -> None:
        session = self.session
        if session.over or self.is_inherited:
            return
        reason = f"the connection to {session.peer} was aborted on this side"
        if session.closing and (session.is_sending() or not self.stream.is_flushed()):
            self.loss = Ending(ConnectionLost, f"{reason}; the last messages may not have arrived")
        self.end(Ending(ConnectionLost, reason))

    def abort_and_forget(self) -> None:
        self.abort()
        self.session.inbox.drop_unread()

    def end(self, ending: Ending) -> None:
        if self.session.over or self.is_inherited:
            return
        self.stream.close()
        buffers.remove_user()
        self._send_timers.stop()
        self.session.end(ending)
        for waiter in self.end_waiters:
            waiter.wake()

    def _is_clean_end(self) -> bool:
        session = self.session
        if session.over or (session.peer_closing and session.inbox.ended):
            return True
        has_heard_or_said_all = session.inbox.ended or session.has_said_everything()
        return session.closing and has_heard_or_said_all and not self._has_undelivered()

    def _has_undelivered(self) -> bool:
        try:
            is_short = self.stream.confirmed() < self.session.writer.promised
        except ProtocolError:
            return True
        return is_short or (self.session.closing and self.session.is_sending())

    def _lose(self, kind: type[ConnectionLost] | type[ProtocolError], reason: str) -> None:
        if not self.session.over:
            if not self.session.peer_closing and self._has_undelivered():
                self.loss = Ending(kind, f"{reason}; the last messages may not have arrived")
            self.end(Ending(kind, reason))

    # Working.

    def _check_caller_quickly(self) -> None:
        # Asking for the running loop takes a system call, so that is done once a turn.
        if not self._is_active or self.is_inherited or get_ident() != self._thread:
            self.check_caller()
            self._thread = get_ident()

    def _look_for_close(self) -> None:
        """Read a little, so that a send after a pause finds out if the peer has closed."""
        try:
            for _ in range(4):
                if not self.session.read():
                    break
        except BaseException as error:
            self.fail(error)

    def _work(self, operation: Operation | None, deadline: float) -> None:
        session = self.session
        try:
            while True:
                moved = session.write()
                if operation is not None and operation.woken:
                    return
                moved |= session.read()
                if operation is not None and operation.woken:
                    return
                now = monotonic()
                if now > deadline or not (moved or self._spin_for_more(operation, now)):
                    return
        except BaseException as error:
            self.fail(error)

    def _spin_for_more(self, operation: Operation | None, now: float) -> bool:
        session = self.session
        writing = bool(session.writer.backlog)
        if operation is None and not writing and not session.reader.in_message:
            return False
        if session.over or session.reader.stalled or session.inbox.is_sated():
            return False
        return self._spin_until(writing, now)

    def _spin_until(self, writing: bool, now: float) -> bool:
        budget = self._spin.budget(now, writing)
        if not budget:
            return False
        found = self._wire.spin(True, writing, budget)
        self._spin.learn(found)
        return found

    def _on_turn(self) -> None:
        self._is_active = self._is_due = False
        is_resting = self._rest()
        if self._has_returning_caller:
            # It takes this turn's share itself. If it doesn't, the next turn is served.
            self._has_returning_caller = False
            self.nudge()
            self._is_due = True
        elif not is_resting:
            self._serve()

    def _on_ready(self) -> None:
        # One share a turn is enough, however many events there are.
        if not self._is_due:
            self._serve()

    def _serve(self) -> None:
        if self.session.over:
            return
        is_resting = False
        try:
            self.stream.disarm()
            self._work(None, monotonic() + self._pacer.share)
            is_resting = self._rest()
        finally:
            if not is_resting:
                self.nudge()
                self._is_due = True

    def _rest(self) -> bool:
        """Arm the stream and the timers. False means that there is more to do first."""
        session = self.session
        if self.is_inherited:
            return True
        if self.on_change is not None and not session.over:
            self.on_change()
        elif session.inbox.ended and not session.over:
            # The peer has closed and said everything, so it needs no answer but our own close.
            self.end(session.receive_ending or session.closed_here())
        if session.over:
            return True
        if session.is_sending():
            self._send_timers.watch()
        if session.has_writing_to_do():
            return False
        return self.stream.arm(not session.reader.stalled, bool(session.writer.backlog))

    def _retry_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        self.session.resume()
        self._serve()


def _disown(driver: Driver) -> None:
    driver.is_inherited = True
