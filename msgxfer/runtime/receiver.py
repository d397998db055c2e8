"""A receive, up to the point where it has taken its message: waiting, and placing the payload."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgxfer.codec.targets import with_current_gpu
from msgxfer.errors import DeviceError, Error, SerializationError, describe_os_error, torn_by
from msgxfer.protocol.call_tags import is_request, users_tag
from msgxfer.protocol.inbox import MessageInfo, Probe, Receive, new_receive
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.runtime.delivery import Delivery, new_delivery
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.sink import Copy, Sink, Target
from msgxfer.system.intrinsics import monotonic

# How long to copy a message to its target between two turns of the reactor.
_FIRST_RUN_SECONDS = 500e-6
# A call that should end goes on filling `out`, unless less than this comes in so long.
_LEAST_PROGRESS = 65536
_STALL_SECONDS = 0.5


class Receiver:
    """A `key` is an encoded tag, or None for any tag."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._session = driver.session
        self._hold_signals = driver.reactor.hold_signals

    def take_now(self, key: bytes | None, target: Target, deadline: float) -> Delivery | None:
        """Take the next message if it is first on the wire. None means that `take` has to go on."""
        driver = self._driver
        driver.check_caller()
        if target.out is not None and not target.is_on_host:
            return None
        if not target.is_simple:
            driver.reactor.hold_signals()
        sink = driver.take_next(key, target, deadline)
        if sink is None:
            return None
        reader = self._session.reader
        delivery = new_delivery(driver, reader.tag, reader.label, reader.count, sink)
        try:
            is_placed = sink.serves(target) or self._place_now(delivery, target)
            if is_placed and delivery.sink is not None:
                if delivery.sink.target is not None:
                    delivery.sink.close()
                self._driver.flush_controls()
                return delivery
        except BaseException:
            delivery.put_back()
            raise
        delivery.put_back()
        return None

    def take_queued(self, key: bytes, target: Target) -> Delivery | None:
        """The same for a message that is in the inbox already, and needs no copy."""
        self._driver.check_caller()
        message = self._session.inbox.take_whole(key, target)
        if message is None:
            return None
        delivery = new_delivery(self._driver, key, message.label, message.number, message.sink)
        self._driver.flush_controls()
        return delivery

    def new_receive(self, key: bytes | None, target: Target, deadline: float) -> Receive:
        self._hold_signals()
        return new_receive(key, with_current_gpu(target), deadline)

    def nap(self, receive: Receive) -> Any:
        """After `take_now`: what to await and follow with `after_nap`, if no posting is needed."""
        self._driver.check_caller()
        if receive.is_posted or not self._driver.leave_unposted(receive):
            return None
        return self._driver.sleep(receive)

    def after_nap(self, receive: Receive) -> Delivery | None:
        if receive.is_posted:
            return None
        self._stop_waiting_unposted(receive)
        return self.take_now(receive.tag, receive.target, receive.deadline)

    async def take(
        self, wanted: Receive, sleeps_first: bool = False, interruption: BaseException | None = None
    ) -> Delivery:
        """Wait for the receive's message. Whatever this raises, the message stays queued.

        `interruption` is what ended a nap that the caller awaited itself.
        """
        receive = _typed(wanted)
        try:
            if interruption is not None:
                raise interruption
            if sleeps_first:
                self._driver.check_caller()
            elif (nap := self.nap(receive)) is not None:
                await nap
                if (delivery := self.after_nap(receive)) is not None:
                    return delivery
            await self._fill(receive, sleeps_first)
        except Error as error:
            message = receive.message
            self._cancel(receive, error)
            if type(error) is DeviceError and message is not None and is_request(message.tag):
                return self._refused(message, error)
            raise
        except BaseException as error:
            is_filled = False
            try:
                is_filled = type(error) is not GeneratorExit and await self._finish_filling(receive)
            except BaseException as later:
                self._cancel(receive, later)
                raise
            # A timeout that finds the message whole in `out` has nothing to report.
            if not (is_filled and type(error) is TimedOut):
                self._cancel(receive, error)
                raise
        finally:
            interruption = None  # Its traceback leads back to this frame.
        return self._take_filled(receive)

    async def probe(self, key: bytes, deadline: float = NEVER) -> MessageInfo:
        driver, inbox = self._driver, self._session.inbox
        driver.reactor.hold_signals()
        driver.check_caller()
        driver.activate()
        if driver.is_overdue():
            await driver.reactor.turn()
        probe = Probe(key)
        probe.deadline = deadline
        try:
            inbox.probe(probe)
            while probe.info is None:
                if inbox.ended:
                    raise self._ending()
                if not driver.work_for(probe):
                    await driver.pause(probe)
            return probe.info
        finally:
            inbox.end_probe(probe)
            driver.schedule()

    def _place_now(self, delivery: Delivery, target: Target) -> bool:
        """Copy a short message to `out` or a GPU. Any error is left for `take` to find."""
        landed = delivery.sink
        assert landed is not None
        if target.out is None:
            self._driver.reactor.hold_signals()
        try:
            sink = landed.plan.new_sink(with_current_gpu(target))
            if not Copy(landed.contents(), sink).run():
                sink.close()
                return False
            # If a GPU isn't done in time, its copy goes on in the inbox.
            delivery.sink = sink
            return self._driver.spin.poll(_is_settled, sink)
        except (Error, MemoryError):
            return False

    async def _fill(self, wanted: Receive, sleeps_first: bool = False) -> None:
        """Bring the message to the receive's target. After an interruption, this can be resumed."""
        driver, inbox, receive = self._driver, self._session.inbox, _typed(wanted)
        driver.activate()
        if not receive.is_posted:
            inbox.post(receive)
        if receive.message is not None and driver.is_overdue():
            await driver.reactor.turn()
        elif sleeps_first and receive.message is None and not inbox.ended:
            await driver.sleep(receive)
        while True:
            if inbox.needs_repair():
                # Cancellations come in crowds, and one repair serves for all that have run.
                await driver.reactor.turn()
            if inbox.is_ready(receive):
                break
            if not driver.work_for(receive):
                await driver.pause(receive)
        message = receive.message
        if message is None:
            raise self._ending()
        if receive.refusal is not None:
            raise receive.refusal
        if message.sink is None:
            return
        receive.committed = True
        sink = message.sink
        if receive.copy is not None or not message.is_for(receive.target):
            await self._copy(receive, message, sink)
            sink = _sink_of(receive)  # type: ignore[assignment]
        while not (sink.settled() or driver.spin.poll(_is_settled, sink)):
            await self._notified(sink.notify)
        receive.target.check_unmoved()

    async def _copy(self, receive: Receive, message: Incoming, landed: Sink) -> None:
        if receive.copy is None:
            receive.copy = Copy(landed.contents(), message.plan.new_sink(receive.target))
        copy = receive.copy
        # Each try starts over, so without longer runs a short timeout would cancel them all.
        run_seconds = _FIRST_RUN_SECONDS * 4 ** min(message.cancelled_copies, 10)
        run_end = monotonic() + run_seconds
        while not copy.is_done():
            if not self._driver.spin.poll(_step, copy):
                await self._notified(copy.notify)
            elif monotonic() > run_end and not copy.is_done():
                await self._driver.reactor.turn()
                run_end = monotonic() + run_seconds

    async def _finish_filling(self, receive: Receive) -> bool:
        """For a call that should end: fill the rest of `out`, while the sender keeps up."""
        progress, is_due = -_LEAST_PROGRESS, True
        while self._is_tearing(receive):
            if is_due:
                before, progress = progress, _progress_of(receive)
                if 0 <= progress - before < _LEAST_PROGRESS:
                    break
                receive.deadline, receive.late_turns = monotonic() + _STALL_SECONDS, 0
            try:
                await self._fill(receive)
                return True
            except (TimedOut, self._driver.reactor.cancellation):
                is_due = monotonic() >= receive.deadline
        return False

    def _is_tearing(self, receive: Receive) -> bool:
        sink = _sink_of(receive)
        if sink is not None and sink.is_tearing():
            return True
        return receive.target.is_torn and (receive.message is not None or not receive.is_posted)

    async def _notified(self, notify: Callable[[Callable[[], None]], None]) -> None:
        waiter = Operation()
        sleeper = self._driver.sleep(waiter)
        notify(partial(self._driver.reactor.call_from_any_thread, waiter.wake))
        await sleeper

    def _take_filled(self, receive: Receive) -> Delivery:
        message, sink = receive.message, _sink_of(receive)
        assert message is not None
        self._session.inbox.take(receive)
        delivery = new_delivery(self._driver, message.tag, message.label, message.number, sink)
        if sink is None:
            delivery.error = _dropped(message, self._session.peer)
        elif receive.copy is not None:
            sink.close()
        receive.copy = None
        message.discard()
        self._driver.flush_controls()
        return delivery

    def _refused(self, message: Incoming, error: Exception) -> Delivery:
        """A request that has no place here is answered with the error, and doesn't stay queued."""
        self._session.inbox.forget(message)
        delivery = new_delivery(self._driver, message.tag, message.label, message.number, None)
        delivery.error = error
        return delivery

    def _cancel(self, receive: Receive, cause: BaseException) -> None:
        """Raises BufferTorn if `out` is left with a part of a message."""
        copy, receive.copy, receive.refusal = receive.copy, None, None
        if copy is not None and receive.message is not None:
            receive.message.cancelled_copies += 1
            copy.close()
            copy.sink.close()
        if not self._stop_waiting_unposted(receive):
            self._session.cancel_receive(receive)
        self._driver.schedule()
        if receive.target.is_torn and not isinstance(cause, (GeneratorExit, SystemExit)):
            raise torn_by(cause) from cause

    def _stop_waiting_unposted(self, receive: Receive) -> bool:
        was_waiting = self._driver.unposted is receive
        if was_waiting:
            self._driver.unposted = None
        return was_waiting

    def _ending(self) -> Exception:
        assert self._session.receive_ending is not None
        return self._session.receive_ending.error()


def _typed(receive: Receive) -> Receive:
    """Cython knows the type of a result, but not that of a coroutine's argument."""
    return receive


# Compiled, a bound method of these two classes can't be passed on.
def _is_settled(sink: Sink) -> bool:
    return sink.settled()


def _step(copy: Copy) -> bool:
    return copy.step()


def _sink_of(receive: Receive) -> Sink | None:
    if receive.copy is not None:
        return receive.copy.sink
    return None if receive.message is None else receive.message.sink


def _progress_of(receive: Receive) -> int:
    sink = _sink_of(receive)
    return 0 if sink is None else sink.progress()


def _dropped(message: Incoming, peer: str) -> SerializationError:
    failure = message.failure
    cause = describe_os_error(failure) if isinstance(failure, OSError) else repr(failure)
    error = SerializationError(
        f"a message of {message.plan.nbytes} bytes from {peer} had to be dropped: {cause}"
    )
    error.tag, error.__cause__ = users_tag(message.tag), failure
    return error
