"""Shares a reactor's time fairly between its connections, and with its other work."""

import weakref

from msgxfer.system.intrinsics import monotonic
from msgxfer.system.reactor import Callback, Reactor

# How long the connections of one reactor may work between two of its turns, together.
_SLICE = 1e-3
_SHORTEST_SHARE = 100e-6
# A reactor that takes this long to come back to us has other work. An idle one can take 100 us.
_CROWDED_LAG = 300e-6
# A longer backlog isn't searched for the turn, since each of its calls would do so.
_MOST_SEARCHED = 16


class Scheduler:
    """Tells the connections that have worked since the reactor's last turn that it has turned."""

    def __init__(self, reactor: Reactor) -> None:
        self.share = _SLICE
        # Whether some ring depends on the reactor's turns, with no doorbell.
        self.is_polling = False
        self._poll: Callback | None = None
        # The thread that has been found to run the reactor in this turn, if one has.
        self.checked_thread = 0
        self._reactor = reactor
        self._backlog, self._woken = reactor.backlog, reactor.woken
        self._callbacks: list[Callback] = []
        self._turn_entry: object = None
        self._left_at = 0.0
        self._was_slow = self._is_turn_due = self._is_turning = False

    def at_next_turn(self, callback: Callback) -> None:
        self._ask_for_turn()
        self._callbacks.append(callback)

    def start_polling(self, poll: Callback) -> None:
        """End each turn with `poll`, which then sees the rings that the turn has offered."""
        if not self._is_turning:
            self._ask_for_turn()
        self._poll, self.is_polling = poll, True

    def stop_polling(self) -> None:
        self._poll, self.is_polling = None, False

    def trust(self, thread: int) -> None:
        self.checked_thread = thread
        self._ask_for_turn()

    def leave(self) -> None:
        """Note that a connection is giving control back to the reactor."""
        self._left_at = 0.0 if self.is_polling else monotonic()
        if self._has_lost_turn():
            self._turn_entry = self._reactor.call_soon(self._turn)

    def is_crowded(self) -> bool:
        return self._was_slow or self.is_polling or self.has_other_work()

    def has_other_work(self) -> bool:
        return len(self._backlog) > (1 if self._is_turn_due else 0) or len(self._woken) > 0

    def _has_lost_turn(self) -> bool:
        """Ctrl-C can make a loop drop the callback that it was about to run."""
        if self._turn_entry is None or len(self._backlog) > _MOST_SEARCHED:
            return False
        try:
            for entry in self._backlog:
                if entry is self._turn_entry:  # `in` would call a timer's `__eq__`.
                    return False
        except RuntimeError:  # Another thread has added to it.
            return False
        return True

    def _ask_for_turn(self) -> None:
        if not self._is_turn_due:
            self._turn_entry = self._reactor.call_soon(self._turn)
            self._is_turn_due = True

    def _turn(self) -> None:
        callbacks = self._callbacks
        waiting = iter(callbacks)
        try:
            self._callbacks, self._is_turning = [], True
            self.checked_thread, self._is_turn_due, self._turn_entry = 0, False, None
            self._was_slow = self._left_at > 0 and monotonic() - self._left_at > _CROWDED_LAG
            self._left_at = 0.0
            self.share = max(_SLICE / max(len(callbacks), 1), _SHORTEST_SHARE)
            for callback in waiting:
                callback()
            if self._poll is not None:
                self._poll()
        except BaseException as error:
            # A connection that missed its turn would never wake. Ctrl-C is no fault of the
            # callback that it hit, so that one runs again too.
            for callback in waiting if isinstance(error, Exception) else callbacks:
                self.at_next_turn(callback)
            raise
        finally:
            self._is_turning = False
            # Last, so that the calls that were woken run before the next look.
            if self.is_polling:
                self._ask_for_turn()


_schedulers: weakref.WeakValueDictionary[int, Scheduler] = weakref.WeakValueDictionary()


def scheduler_of(reactor: Reactor) -> Scheduler:
    return _schedulers.setdefault(id(reactor), Scheduler(reactor))
