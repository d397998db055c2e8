"""Runs a session on a reactor.

A call first does its own reading and writing, and spins briefly, without involving the reactor.
Only when that leads nowhere does it sleep, and callbacks carry on. Work that is done without the
reactor is bounded by a deadline, and is always followed by `_on_turn`, which arms the stream again.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from msgxfer import frames
from msgxfer.errors import ConnectionLost, ProtocolError
from msgxfer.options import Options, Peer
from msgxfer.payload import Sink, Target
from msgxfer.protocol.channel import ChannelContext
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.inbox import Receive
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.session import Ending, Session
from msgxfer.protocol.wire import StreamEnded
from msgxfer.runtime.ring_poller import PolledRing, poller_of
from msgxfer.runtime.scheduler import scheduler_of
from msgxfer.runtime.send_timers import SendTimers
from msgxfer.runtime.spinning import SpinPolicy
from msgxfer.runtime.symptoms import Symptoms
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
        context = ChannelContext(peer_address, peer.features, reactor, Controls(), retry)
        self.session = Session(
            stream.wire,
            frames,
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
        # Whether the last `take_next` came to nothing only because the wire was empty.
        self.is_starved = False
        # A receive that sleeps without having been posted, since nothing else is going on.
        self.parked: Receive | None = None
        self.on_change: Callable[[], None] | None = None
        self.end_waiters: dict[Operation, None] = {}
        self._wire = stream.wire
        self._scheduler = scheduler_of(reactor)
        self.spin = SpinPolicy(options.spin, self._scheduler)
        self._is_active = False
        self._is_due = False
        self._has_returning_caller = False
        self._is_armed = False
        self._next_turn = self._on_turn
        self._deadline = 0.0
        self.send_timers = SendTimers(reactor, self.session, self.nudge, self.why_sends_wait)
        self._symptoms = Symptoms(self.session)
        self._ring: PolledRing | None = None
        if stream.name == "shm" and options.spin:
            self._ring = PolledRing(stream, self._on_ready, options.spin)
            self._poller = poller_of(self._scheduler, options.spin)
        forks.in_child(self, _disown)
        buffers.add_user()
        stream.attach(reactor, self._on_ready)
        self.nudge()

    # For the calls of the endpoint.

    def check_caller(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this endpoint belongs to the parent process: connect again after a fork"
            )
        self.reactor.check_caller()

    def check_caller_quickly(self) -> None:
        # Asking for the running loop takes a system call, so that is done once a turn.
        if self.is_inherited or get_ident() != self._scheduler.checked_thread:
            self.check_caller()
            self._scheduler.trust(get_ident())

    def activate(self) -> bool:
        """Begin working without the reactor. Returns whether it is the first time in this turn."""
        self.is_starved = False
        self.unpark()
        if self._is_active:
            return False
        self._scheduler.at_next_turn(self._next_turn)
        self._deadline = monotonic() + self._scheduler.share
        self._is_active = True
        if not self.session.over:
            self._disarm()
        return True

    def is_overdue(self) -> bool:
        """Whether the caller must let the reactor turn."""
        return monotonic() > self._deadline

    def is_long_overdue(self) -> bool:
        return monotonic() > self._deadline + self._scheduler.share

    def has_other_work(self) -> bool:
        return self._scheduler.has_other_work()

    def look_for_close(self) -> None:
        """Read a little, so that a send after a pause finds out if the peer has closed."""
        try:
            for _ in range(4):
                if not self.session.read():
                    break
        except BaseException as error:
            self.fail(error)

    def take_next(self, key: bytes | None, target: Target, deadline: float) -> Sink | None:
        """Read the next message, if it fits a record and the host, and comes within a spin."""
        self.check_caller_quickly()
        self.activate()
        session = self.session
        reader = session.reader
        if not (reader.between_messages() and session.inbox.is_first_in_line(key)):
            return None
        now = monotonic()
        if now > self._deadline or not session.writer.idle():
            return None
        # Outside the `try`, since a signal that ends a spin leaves nothing half done.
        if not self._has_prefix() and not (session.over or self._spin_until(False, now, deadline)):
            self._deadline = 0.0
            self.is_starved = True
            return None
        if session.over or not self._has_prefix():
            return None
        try:
            sink = reader.read_for(key, target, self.spin.patience())
        except BaseException as error:
            self.fail(error)
            return None
        if session.controls.pending:
            self.flush()
        return sink

    def park(self, receive: Receive) -> bool:
        """If `take_next` has just found nothing, have the receive woken when it may find more.

        Its message then skips the inbox. Any other use of the connection first posts the receive.
        """
        session = self.session
        if not self.is_starved or session.is_sending() or session.inbox.is_holding_any():
            return False
        if session.closing or not receive.target.is_on_host or _is_past(receive.deadline):
            return False
        self.parked, self.is_starved, receive.woken = receive, False, False
        return True

    def unpark(self) -> None:
        receive = self.parked
        if receive is not None:
            self.parked = None
            self.session.inbox.post(receive)
            if receive.message is not None or self.session.inbox.ended:
                receive.wake()

    def begin_doze(self, may_sleep: bool) -> bool:
        """Leave what arrives unread until `end_doze`, for a caller that has the reactor to itself.

        It can then wait for the reactor's descriptors, and go on with `take_next`. Returns whether
        the stream is armed for that.
        """
        self._is_due = True
        # With messages unread, the log should be able to tell what the receive wants instead.
        if not may_sleep or self._scheduler.is_crowded() or self.session.inbox.is_holding_any():
            return False
        return self._arm()

    def end_doze(self) -> None:
        self._is_due = False
        self._deadline = monotonic() + self._scheduler.share

    def flush(self) -> None:
        """Write what is waiting, such as credit, since the caller may not turn the reactor soon."""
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
        """What to await after `work_for` came back with nothing. Raises TimedOut."""
        if _is_past(operation.deadline):
            operation.late_turns += 1
            may_have_more = self.is_overdue() or self.session.inbox.is_reading_paused()
            if not may_have_more or operation.late_turns > _MOST_LATE_TURNS:
                raise TimedOut
        elif not (self.spin.patience() and self.is_overdue()):
            return self.sleep(operation)
        # Only the share ran out. A real sleep would cost both sides a wake-up.
        self._scheduler.leave()
        self._has_returning_caller = True
        return self.reactor.turn()

    def sleep(self, operation: Operation) -> Awaitable[None]:
        sleeper, operation.on_wake = self.reactor.sleep()
        self._scheduler.leave()
        return sleeper if operation.deadline == NEVER else self._until_deadline(operation, sleeper)

    async def _until_deadline(self, operation: Operation, sleeper: Awaitable[None]) -> None:
        timer = self.reactor.call_later(operation.deadline - monotonic(), operation.wake)
        try:
            await sleeper
        finally:
            timer.cancel()

    def nudge(self) -> None:
        """Have the session looked at in the reactor's next turn."""
        if not (self.session.over or self.is_inherited):
            self._scheduler.at_next_turn(self._next_turn)

    def drain(self) -> bool:
        """Do what can be done now without spinning, and return whether that was everything."""
        deadline = monotonic() + self._scheduler.share
        self.unpark()
        try:
            while self.session.write() | self.session.read():
                if monotonic() > deadline:
                    return False
        except BaseException as error:
            self.fail(error)
        return not self.session.inbox.is_reading_paused()

    def take_in(self) -> None:
        """Read what has reached this process, without waiting."""
        self.activate()
        session, deadline = self.session, monotonic() + _LONGEST_INTAKE
        try:
            while not session.over and session.reader.step() and monotonic() < deadline:
                pass
        except BaseException as error:
            self.fail(error)

    def waiting_receives(self) -> list[Receive]:
        return self.session.inbox.waiting_receives() + ([self.parked] if self.parked else [])

    def why_sends_wait(self) -> str:
        if self.stream.is_unanswered():
            return "the peer's host acknowledges nothing, so it or the network is down"
        return self.session.why_sends_wait()

    # Ending.

    def fail(self, error: BaseException) -> None:
        """End the connection for something that its own work raised."""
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

    def abort(self, delivers: bool = True) -> None:
        """Without `delivers`, nothing is left behind to wait for a peer that is slow to read."""
        session = self.session
        if session.over or self.is_inherited:
            return
        reason = f"the connection to {session.peer} was aborted on this side"
        if session.closing and (session.is_sending() or not self.stream.is_flushed()):
            self.loss = Ending(ConnectionLost, f"{reason}; the last messages may not have arrived")
        self.end(Ending(ConnectionLost, reason), delivers and self._has_unconfirmed())

    def abort_and_forget(self) -> None:
        self.abort()
        self.session.inbox.drop_unread()

    def end(self, ending: Ending, delivers: bool = False) -> None:
        if self.session.over or self.is_inherited:
            return
        try:
            self.unpark()
            if self._ring is not None:
                self._poller.release(self._ring)
            self.stream.close(delivers)
        finally:
            buffers.remove_user()
            self.send_timers.stop()
            self.session.end(ending)
            for waiter in self.end_waiters:
                waiter.wake()
        logger.debug("ended: %s", ending.reason)

    def _is_clean_end(self) -> bool:
        session = self.session
        if session.over or (session.peer_closing and session.inbox.ended):
            return True
        has_heard_or_said_all = session.inbox.ended or session.has_said_everything()
        return session.closing and has_heard_or_said_all and not self._has_undelivered()

    def _has_undelivered(self) -> bool:
        return self._has_unconfirmed() or (self.session.closing and self.session.is_sending())

    def _has_unconfirmed(self) -> bool:
        """Whether the peer's side may lack part of a message whose send has returned."""
        try:
            return self.stream.confirmed() < self.session.writer.promised
        except (ProtocolError, OSError):
            return True

    def _lose(self, kind: type[ConnectionLost] | type[ProtocolError], reason: str) -> None:
        if not self.session.over:
            if not self.session.peer_closing and self._has_undelivered():
                self.loss = Ending(kind, f"{reason}; the last messages may not have arrived")
            self.end(Ending(kind, reason))

    # Working.

    def _has_prefix(self) -> bool:
        try:
            return self.session.reader.read_prefix()
        except BaseException as error:
            self.fail(error)
            return False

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
        if self.parked is not None:
            self._disarm()
            self.parked.wake()
            return
        is_resting = False
        try:
            self._disarm()
            self._work(None, monotonic() + self._scheduler.share)
            is_resting = self._rest()
        finally:
            if not is_resting:
                self.nudge()
                self._is_due = True

    def _rest(self) -> bool:
        """Arm the stream and the timers. False means that there is more to do first."""
        try:
            return self._arm()
        except Exception as error:
            self.fail(error)
            return True

    def _arm(self) -> bool:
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
            self.send_timers.watch()
        if session.inbox.is_holding_any():
            self._symptoms.look()
        if session.has_writing_to_do():
            return False
        reading, writing = not session.reader.is_stalled(), bool(session.writer.backlog)
        if self._ring is not None and self._poller.adopt(self._ring, reading, writing):
            return True
        self._is_armed = True
        return self.stream.arm(reading, writing)

    def _disarm(self) -> None:
        was_polled = self._ring is not None and self._poller.release(self._ring)
        if self._is_armed or not was_polled:
            self._is_armed = False
            self.stream.disarm()

    def _resume(self) -> None:
        try:
            self.session.resume()
        except Exception as error:
            self.fail(error)
        self._serve()


def _is_past(deadline: float) -> bool:
    return deadline != NEVER and monotonic() >= deadline


def _disown(driver: Driver) -> None:
    driver.is_inherited = True
