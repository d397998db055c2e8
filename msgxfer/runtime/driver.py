"""Runs a session on a reactor.

A call first does its own reading and writing, and spins briefly, without involving the reactor.
Only when that leads nowhere does it sleep, and callbacks carry on. `activity.py` has the states.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from msgxfer.codec.plans import PlanReader
from msgxfer.errors import ConnectionLost, ProtocolError
from msgxfer.options import Options, Peer
from msgxfer.protocol.channel import ChannelContext
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.inbox import Receive
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.session import Ending, Session
from msgxfer.protocol.wire import StreamEnded
from msgxfer.runtime import endings
from msgxfer.runtime.activity import (
    BUSY,
    CALL_BEGAN,
    CALL_YIELDED,
    NEXT_STATE,
    STARVED,
    TURN_BEGAN,
    WAITING,
    WIRE_EMPTY,
    WORK_LEFT,
)
from msgxfer.runtime.ring_poller import PolledRing, poller_of
from msgxfer.runtime.scheduler import scheduler_of
from msgxfer.runtime.send_timers import SendTimers
from msgxfer.runtime.spinning import SpinPolicy
from msgxfer.runtime.symptoms import Symptoms
from msgxfer.sink import Sink, Target
from msgxfer.system import buffers, forks
from msgxfer.system.intrinsics import get_ident, monotonic
from msgxfer.system.reactor import Reactor
from msgxfer.transports.stream import Stream

logger = logging.getLogger("msgxfer")

# What is already there at a deadline is still taken, in this many shares at most.
_MOST_LATE_TURNS = 50
_LONGEST_SPIN_AT_ONCE = 1e-3
_LONGEST_INTAKE = 0.05


class TimedOut(Exception):
    """An operation's deadline has passed, and it would have to wait."""


class Driver:
    def __init__(
        self, reactor: Reactor, stream: Stream, peer_address: str, options: Options, peer: Peer
    ) -> None:
        self.reactor = reactor
        self.stream = stream
        retry = partial(reactor.call_from_any_thread, self._resume)
        context = ChannelContext(
            peer_address, peer.features, reactor, Controls(), retry, options.spin
        )
        self.session = Session(
            stream.wire,
            PlanReader(),
            context,
            stream.open_channels(context),
            max_buffered=options.max_buffered,
            max_message_size=options.max_message_size,
            peer_max_buffered=peer.max_buffered,
            chunk_bytes=stream.chunk_bytes,
        )
        self.is_inherited = False
        # Set if the connection broke with a message undelivered, for `close` to report.
        self.loss: Ending | None = None
        # A receive that sleeps without having been posted, since nothing else is going on.
        self.unposted: Receive | None = None
        self.on_change: Callable[[], None] | None = None
        self.end_waiters: dict[Operation, None] = {}
        self._state = WAITING
        # When the caller has had its share of the reactor's turn.
        self._share_ends = 0.0
        self._wire, self._sleep = stream.wire, reactor.sleep
        self._scheduler = scheduler_of(reactor)
        self._next_turn, self._is_turn_due = self._on_turn, False
        self._hold_signals = reactor.hold_signals
        self.spin = SpinPolicy(options.spin, self._scheduler)
        self._send_timers = SendTimers(reactor, self.session, stream, self.schedule)
        self._symptoms = Symptoms(self.session)
        self._ring: PolledRing | None = None
        if stream.name == "shm" and options.spin:
            self._ring = PolledRing(stream, self._on_ready, options.spin)
            self._poller = poller_of(self._scheduler, options.spin)
        forks.in_child(self, _disown)
        buffers.add_user()
        stream.attach(reactor, self._on_ready)
        self.schedule()

    # Starting a call.

    def check_caller(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this endpoint belongs to the parent process: connect again after a fork"
            )
        # Asking for the running loop takes a system call, so that is done once a turn.
        if get_ident() != self._scheduler.checked_thread:
            self.reactor.check_caller()
            self._scheduler.trust(get_ident())

    def activate(self) -> bool:
        """Begin working without the reactor. Returns whether it is the first time in this turn."""
        if self.unposted is not None:
            self._post_unposted()
        is_first = self._state == WAITING or self._state == BUSY
        self._note(CALL_BEGAN)
        if is_first:
            self._ask_for_turn()
            self._share_ends = monotonic() + self._scheduler.share
            if not self.session.over:
                self._disarm()
        return is_first

    def is_overdue(self) -> bool:
        """Whether the caller must let the reactor turn."""
        return monotonic() > self._share_ends

    def is_long_overdue(self) -> bool:
        return monotonic() > self._share_ends + self._scheduler.share

    def has_other_work(self) -> bool:
        return self._scheduler.has_other_work()

    # Working within a call.

    def take_next(self, key: bytes | None, target: Target, deadline: float) -> Sink | None:
        """Read the next message past the inbox, if it fits a record and comes within a spin.

        That halves the time of a small receive.
        """
        is_first = self.activate()
        session = self.session
        reader = session.reader
        if not (reader.between_messages() and session.inbox.is_first_in_line(key)):
            return None
        now = self._share_ends - self._scheduler.share if is_first else monotonic()
        if session.over or now > self._share_ends or not session.writer.idle():
            return None
        if not self._has_prefix():
            if not (session.over or self._spin_until(False, now, deadline)):
                self._share_ends = 0.0
                self._note(WIRE_EMPTY)
                return None
            if session.over or not self._has_prefix():
                return None
        try:
            return reader.read_for(key, target, self.spin.patience())
        except BaseException as error:
            self.fail(error)
            return None

    def work_for(self, operation: Operation) -> bool:
        """Work until the operation is woken or only waiting is left, and say if it was woken."""
        operation.woken = False
        self._hold_signals()
        self.activate()
        if monotonic() < self._share_ends:
            self._work(operation, self._share_ends)
        elif self.session.controls.pending:
            self.flush()
        return operation.woken

    def look_for_close(self) -> None:
        """Read a little, so that a send after a pause finds out if the peer has closed."""
        self._hold_signals()
        try:
            for _ in range(4):
                if not self.session.read():
                    break
        except BaseException as error:
            self.fail(error)

    def flush(self) -> None:
        """Write what is waiting, such as credit, since the caller may not turn the reactor soon."""
        self._repeat(True, False, self._scheduler.share)

    def flush_controls(self) -> None:
        if self.session.controls.pending and not self.session.over:
            self.activate()
            self.flush()

    def take_in(self) -> None:
        """Read what has reached this process, without waiting."""
        self.activate()
        self._repeat(False, True, _LONGEST_INTAKE)

    def drain(self) -> bool:
        """Do what can be done now without spinning, and return whether that was everything."""
        self._post_unposted()
        is_done = self._repeat(True, True, self._scheduler.share)
        return is_done and not self.session.inbox.is_reading_paused()

    # Waiting within a call.

    def leave_unposted(self, receive: Receive) -> bool:
        """If `take_next` has just found nothing, have the receive woken when it may find more.

        Its message then skips the inbox. Any other use of the connection first posts the receive.
        """
        session = self.session
        if self._state != STARVED or session.is_sending() or session.inbox.is_holding_any():
            return False
        if session.closing or not receive.target.is_on_host or _is_past(receive.deadline):
            return False
        self._note(CALL_BEGAN)
        self.unposted, receive.woken = receive, False
        return True

    def pause(self, operation: Operation) -> Awaitable[None]:
        """What to await after `work_for` came back with nothing. Raises TimedOut."""
        if _is_past(operation.deadline):
            operation.late_turns += 1
            may_have_more = self.is_overdue() or self.session.inbox.is_reading_paused()
            if not may_have_more or operation.late_turns > _MOST_LATE_TURNS:
                raise TimedOut
        elif not (self.is_overdue() and (self.spin.patience() or self._has_more_for_one())):
            return self.sleep(operation)
        # Only the share ran out. A real sleep would cost both sides a wake-up.
        self._scheduler.leave()
        self._note(CALL_YIELDED)
        return self.reactor.turn()

    def sleep(self, operation: Operation) -> Awaitable[None]:
        sleeper = operation.on_wake = self._sleep()
        self._scheduler.leave()
        return sleeper if operation.deadline == NEVER else self._until_deadline(operation, sleeper)

    def expect_reply(self) -> None:
        """For a task that has sent something, and won't itself spin for what the peer says next."""
        if self._ring is not None:
            self._ring.expects_reply = True

    def schedule(self) -> None:
        """Have the session looked at in the reactor's next turn."""
        if not (self.session.over or self.is_inherited):
            self._ask_for_turn()

    # Ending.

    def fail(self, error: BaseException) -> None:
        """End the connection for something that its own work raised."""
        if not self.session.over:
            ending, is_loss = endings.ending_for(error, self.session, self.stream)
            self.loss = endings.as_loss(ending) if is_loss else None
            self.end(ending)
        if not isinstance(error, Exception):
            raise error
        if not isinstance(error, (StreamEnded, ProtocolError, MemoryError)):
            logger.error("the connection to %s failed", self.session.peer, exc_info=error)

    def abort(self, delivers: bool = True) -> None:
        """Without `delivers`, nothing is left behind to wait for a peer that is slow to read."""
        session = self.session
        if session.over or self.is_inherited:
            return
        ending = Ending(
            ConnectionLost, f"the connection to {session.peer} was aborted on this side"
        )
        if session.closing and (session.is_sending() or not self.stream.is_flushed()):
            self.loss = endings.as_loss(ending)
        self.end(ending, delivers and endings.has_unconfirmed(session, self.stream))

    def end(self, ending: Ending, delivers: bool = False) -> None:
        if self.session.over or self.is_inherited:
            return
        try:
            self._post_unposted()
            if self._ring is not None:
                self._poller.release(self._ring)
            self.stream.close(delivers)
        finally:
            buffers.remove_user()
            self._send_timers.stop()
            self.session.end(ending)
            for waiter in self.end_waiters:
                waiter.wake()
        logger.debug("ended: %s", ending.reason)

    # The work itself.

    def _note(self, event: int) -> None:
        self._state = NEXT_STATE[5 * event + self._state]

    def _ask_for_turn(self) -> None:
        if not self._is_turn_due:
            self._scheduler.at_next_turn(self._next_turn)
            self._is_turn_due = True

    def _post_unposted(self) -> None:
        receive = self.unposted
        if receive is not None:
            self.unposted = None
            self.session.inbox.post(receive)
            if receive.message is not None or self.session.inbox.ended:
                receive.wake()

    async def _until_deadline(self, operation: Operation, sleeper: Awaitable[None]) -> None:
        timer = self.reactor.call_later(operation.deadline - monotonic(), operation.wake)
        try:
            await sleeper
        finally:
            timer.cancel()

    def _has_more_for_one(self) -> bool:
        """Whether a lone caller is behind. If it slept, the reactor would queue what is there."""
        if not self._share_ends or self.session.over or self._scheduler.has_other_work():
            return False
        return self._wire.spin(True, False, 0.0)

    def _has_prefix(self) -> bool:
        try:
            return self.session.reader.read_prefix()
        except BaseException as error:
            self.fail(error)
            return False

    def _repeat(self, writes: bool, reads: bool, seconds: float) -> bool:
        """Returns whether it came to an end in time. Only reading, it pauses for no caller."""
        self._hold_signals()
        session, deadline = self.session, monotonic() + seconds
        try:
            while not session.over:
                moved = writes and session.write()
                if reads:
                    moved |= session.read() if writes else session.reader.step()
                if not moved:
                    break
                if monotonic() > deadline:
                    return False
        except BaseException as error:
            self.fail(error)
        return True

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
        if operation is None and not writing and session.reader.innermost() is None:
            return False
        if session.over or session.reader.is_stalled() or session.inbox.is_reading_paused():
            return False
        return self._spin_until(writing, now, NEVER if operation is None else operation.deadline)

    def _spin_until(self, writing: bool, now: float, deadline: float) -> bool:
        budget = self.spin.budget(now, writing) if now < deadline else 0.0
        if not budget:
            return False
        end = min(now + budget, deadline)
        while not (found := self._wire.spin(True, writing, min(end - now, _LONGEST_SPIN_AT_ONCE))):
            now = monotonic()
            if now >= end or self._scheduler.is_crowded():
                break
        self.spin.learn(found)
        return found

    # The reactor's callbacks.

    def _on_turn(self) -> None:
        self._is_turn_due = False
        self._note(TURN_BEGAN)
        is_armed = self._arm()
        if self._state == BUSY:  # A call is coming back. If it doesn't, the next turn is served.
            self.schedule()
        elif not is_armed:
            self._serve()

    def _on_ready(self) -> None:
        # One share a turn is enough, however many events there are.
        if self._state == WAITING:
            self._serve()

    def _resume(self) -> None:
        try:
            self.session.resume()
        except Exception as error:
            self.fail(error)
        self._serve()

    def _serve(self) -> None:
        if self.session.over:
            return
        self._disarm()
        if self.unposted is not None:
            self.unposted.wake()
            return
        is_armed = False
        try:
            self._work(None, monotonic() + self._scheduler.share)
            is_armed = self._state == WAITING and self._arm()
        finally:
            if not is_armed:
                self._note(WORK_LEFT)
                self.schedule()

    def _arm(self) -> bool:
        """Arm the stream and the timers. False means that there is more to do first."""
        session = self.session
        try:
            if self.is_inherited or self._see_to_closing():
                return True
            if session.is_sending():
                self._send_timers.watch()
            if session.inbox.is_holding_any():
                self._symptoms.look()
            if session.has_writing_to_do() or session.reader.holds_whole_record():
                return False
            reading, writing = not session.reader.is_stalled(), bool(session.writer.backlog)
            if self._ring is not None and self._poller.adopt(self._ring, reading, writing):
                return True
            return self.stream.arm(reading, writing)
        except Exception as error:
            self.fail(error)
            return True

    def _see_to_closing(self) -> bool:
        """Returns whether the connection is over."""
        session = self.session
        if self.on_change is not None and not session.over:
            self.on_change()
        elif session.inbox.ended and not session.over:
            # The peer has closed and said everything, so it needs no answer but our own close.
            self.end(session.receive_ending or session.closed_here())
        return session.over

    def _disarm(self) -> None:
        ring = self._ring
        if ring is not None:
            self._poller.release(ring)
            if not ring.is_armed:
                return
            ring.is_armed = False
        self.stream.disarm()


def _is_past(deadline: float) -> bool:
    return deadline != NEVER and monotonic() >= deadline


def _disown(driver: Driver) -> None:
    driver.is_inherited = True
