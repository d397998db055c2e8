"""The threads that call one blocking connection, as its `Reactor`. It has no thread of its own.

A call holds the lock while it works, which also keeps the ring mapped while it spins. Of the calls
that wait, the leader polls the descriptors and runs the callbacks for all. The others follow: they
sleep until they are woken, or until it is their turn to lead. A leader may also mind the
process's other connections: see `neighbours.py`.

None of the program's code runs under the lock: no encoder, decoder, served function or signal
handler. So each of those may make calls of its own.
"""

import concurrent.futures
import select
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from msgxfer.protocol.operation import NEVER
from msgxfer.runtime import neighbours
from msgxfer.runtime.neighbours import PATIENCE_SECONDS, Minder
from msgxfer.system import signals
from msgxfer.system.intrinsics import check_signals, get_ident, monotonic
from msgxfer.system.lock import Lock
from msgxfer.system.reactor import Callback
from msgxfer.system.waker import Waker

_T = TypeVar("_T")

_LONGEST_POLL_SECONDS = 86400.0
# Locks aren't fair, so a thread that has much to do steps aside for long enough to be overtaken.
_COURTESY_SECONDS = 50e-6
# For a call whose own connection is never silent for long.
_MOST_PATIENCE = 0.1
_READABLE = select.POLLIN
_WRITABLE = select.POLLOUT
_ALL_REACTORS = neighbours.reactors


class Sleeper:
    def __init__(self, reactor: "ThreadReactor", is_woken: bool) -> None:
        self._reactor = reactor
        self.is_woken = is_woken
        self.thread = get_ident()
        self.interruption: BaseException | None = None
        self.minder: Minder | None = None
        self.is_out_of_patience = False
        self.began = 0.0

    def __await__(self) -> Generator["Sleeper", None, None]:
        yield self

    def __call__(self) -> None:
        self._reactor._wake(self)


class Alarm:
    def __init__(self, alarms: dict["Alarm", float], callback: Callback) -> None:
        self.callback = callback
        self._alarms = alarms

    def cancel(self) -> None:
        self._alarms.pop(self, None)


class ThreadReactor:
    """The lock is needed, except to enter, to call from any thread, and by the neighbours."""

    def __init__(self) -> None:
        self.cancellation = concurrent.futures.CancelledError
        self.backlog: deque[Callback] = deque()
        self.woken = ()
        # Those who poll `watched` from outside, each with a test of whether to wake it.
        self.observers: dict[Waker, Callable[[], bool]] = {}
        self.sleepers: list[Sleeper] = []
        # How many calls are being made by signal handlers, from within their thread's own wait.
        self.nested_calls = 0
        # Set if even a small message meets uncompiled code.
        self.always_holds_signals = not signals.IS_COMPILED
        self.is_sending: Callable[[], bool] = bool
        # The call on another connection that is polling for this one, or would like to.
        self.minder: Minder | None = None
        self.last_thread = self.events_seen = 0
        self._quiet_since = NEVER
        self._is_summoned = False
        self._last_words: Callback | None = None
        self._lock = Lock()
        # One item for each thread that wants the lock.
        self._contenders: list[None] = []
        self._leader = 0
        self._followers: dict[Sleeper, threading.Lock] = {}
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._alarms: dict[Alarm, float] = {}
        self._waker: Waker | None = Waker()
        # The leader's. Without a GIL, any thread can read a list safely, but not an attribute.
        self._polled_wakers: list[Waker] = []
        self._spare_poller: Any = None
        self._watch_changes = 0

    # The `Reactor`.

    def check_caller(self) -> None:
        pass

    def watch_reads(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._readers, descriptor, callback)

    def watch_writes(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._writers, descriptor, callback)

    def call_later(self, seconds: float, callback: Callback) -> Alarm:
        alarm = Alarm(self._alarms, callback)
        self._alarms[alarm] = monotonic() + seconds
        self._wake_pollers()
        return alarm

    def call_soon(self, callback: Callback) -> None:
        self.backlog.append(callback)

    def call_from_any_thread(self, callback: Callback) -> None:
        self.backlog.append(callback)
        self._wake_pollers()

    def sleep(self) -> Sleeper:
        return Sleeper(self, False)

    def turn(self) -> Awaitable[None]:
        return Sleeper(self, True)

    def release_descriptors(self) -> None:
        """A later wait, as for a GPU's copy of a message that was left, opens them again."""
        _ALL_REACTORS.pop(id(self), None)
        if self._waker is not None and not self._leader:
            self._waker.close()
            self._waker = self._spare_poller = None

    def hold_signals(self) -> None:
        if signals.are_exposed():
            self._unlocked(None, None)

    def call_unlocked(self, function: Callable[[Any], Any], argument: object) -> Any:
        try:
            self.leave()
            return function(argument)
        finally:
            self._relock(self.always_holds_signals)
            self.nested_calls += self._is_nested()

    def call_locked(self, callback: Callback) -> None:
        if self._lock.is_mine():
            callback()
            return
        self.enter()
        try:
            self.hold_signals()
        finally:
            try:
                callback()
            finally:
                self.leave()

    # For the calls.

    def enter(self) -> None:
        if self._lock.is_mine():
            raise RuntimeError("this thread is in the middle of a call on this connection")
        if self.always_holds_signals:
            signals.intercept()
        self._acquire()
        if self.sleepers:
            self.nested_calls += self._is_nested()

    def leave(self) -> None:
        try:
            if self.sleepers or self.observers:
                self.nested_calls -= self._is_nested()
                self._hand_over()
        finally:
            self.last_thread, self._quiet_since = get_ident(), NEVER
            self._lock.release()
            if self.minder is not None:
                self._dismiss_minder()
            signals.note_unlocked(True)

    def run(self, call: Awaitable[_T]) -> _T:
        """See a call through. Whatever interrupts its waiting is thrown in, as a cancellation."""
        steps: Any = call.__await__()
        interruption = None
        try:
            while True:
                sleeper = steps.send(None) if interruption is None else steps.throw(interruption)
                try:
                    interruption = None
                    self._wait(sleeper)
                except BaseException as error:
                    interruption = error
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            interruption = None  # Its traceback leads back to this frame.

    def interrupt(self, sleeper: Sleeper, error: BaseException) -> None:
        """End any thread's wait as a signal handler that raises would end the main thread's."""
        sleeper.interruption = error
        self._wake(sleeper)

    def run_ready(self) -> None:
        for _ in range(len(self.backlog)):
            self.backlog.popleft()()

    def look(self) -> None:
        """Run the callbacks of the descriptors that are ready, and of the timers that are due."""
        poller, changes = self._take_poller(), self._watch_changes
        self._dispatch(poller, changes, poller.poll(0))

    def take_turn(self) -> None:
        """Do all that is ready, and let other threads and signal handlers in."""
        self.hold_signals()
        self.run_ready()
        self.look()
        self._unlocked(time.sleep if self._contenders else None, _COURTESY_SECONDS)

    def watched(self) -> dict[int, int]:
        events = dict.fromkeys(self._readers, _READABLE)
        for descriptor in self._writers:
            events[descriptor] = events.get(descriptor, 0) | _WRITABLE
        return events

    def next_due(self) -> float:
        return 0.0 if self.backlog else self._next_alarm()

    # For the neighbours.

    def join_neighbours(self, is_sending: Callable[[], bool]) -> None:
        """Once the connection is the program's, and nothing uses it without the lock."""
        self.is_sending, self.last_thread = is_sending, get_ident()
        neighbours.add(self)

    def quiet_since(self, now: float) -> float:
        """When this was first asked since its last call. A call has no time to read the clock."""
        if now < self._quiet_since:
            self._quiet_since = now
        return self._quiet_since

    def move_if_idle(self) -> tuple[dict[int, int], float] | None:
        """Do what is ready, and return what to poll for and until when. None if it is in use."""
        if not self._lock.try_acquire():
            return None
        if self.sleepers or self.observers:
            self._lock.release()
            return None
        # It needs no ring for the changes that it makes itself.
        minder, self.minder = self.minder, None
        try:
            self.run_ready()
            self.look()
        finally:
            rival, self.minder = self.minder, minder
            outlook = self.watched(), self.next_due()
            self._lock.release()
            if rival is not None:
                rival.ring()
            if self._last_words is not None:
                self.call_last(self._last_words)
        return outlook

    def remove_observer(self, waker: Waker) -> None:
        self.observers.pop(waker, None)
        self._dismiss_minder()

    def summon_leader(self) -> bool:
        """Returns whether it has one. If that call ends first, it summons another."""
        if not self._leader:
            return False
        self._is_summoned = True
        self._wake_pollers()
        return True

    def call_last(self, callback: Callback) -> None:
        """For the collector, which must not wait. If a minder has the lock, that calls back."""
        _ALL_REACTORS.pop(id(self), None)
        self._last_words = callback
        if self._lock.try_acquire():
            try:
                self._last_words = None
                callback()
            finally:
                self._lock.release()

    # Waiting.

    def _wait(self, sleeper: Sleeper) -> None:
        self.sleepers.append(sleeper)
        try:
            if sleeper.is_woken:
                self.take_turn()
            while not sleeper.is_woken:
                self.hold_signals()
                self.run_ready()
                if sleeper.is_woken:
                    break
                self._tell_observers()
                if self.backlog:
                    self.take_turn()
                elif self._leader and self._leader != get_ident():
                    self._follow(sleeper)
                else:
                    self._lead(sleeper)
        finally:
            self.sleepers.remove(sleeper)
            if sleeper.minder is not None or self._is_summoned:
                self._stop_minding(sleeper)
        if sleeper.interruption is not None:
            raise sleeper.interruption

    def _follow(self, sleeper: Sleeper) -> None:
        bell = self._followers[sleeper] = threading.Lock()
        bell.acquire()
        try:
            self._unlocked(partial(bell.acquire, True), signals.longest_lock_wait())
        finally:
            if self._followers.pop(sleeper, None) is None:
                self._contenders.pop()

    def _lead(self, sleeper: Sleeper) -> None:
        if self._waker is None:
            self._waker, self._spare_poller = Waker(), None
        waker, poller, changes = self._waker, self._take_poller(), self._watch_changes
        outer_leader, self._leader = self._leader, get_ident()
        self._polled_wakers.append(waker)
        try:
            # From here on, whoever adds to the backlog, or needs a minder, also rings.
            due = self._plan_minding(sleeper, waker)
            minded = None if sleeper.minder is None else self._poll_for(sleeper.minder, poller)
            timeout = 0 if self.backlog else milliseconds_until(min(due, self._next_alarm()))
            events = self._unlocked(poller.poll, timeout)
        finally:
            self._polled_wakers.pop()
            self._leader = outer_leader
        if minded:
            for descriptor in minded:
                poller.unregister(descriptor)
        for descriptor, _ in events:
            if descriptor == waker.descriptor:
                waker.clear()
        self._dispatch(poller, changes, events)
        if sleeper.minder is not None and not sleeper.is_woken:
            sleeper.minder.work(set(dict(events)))
        elif due != NEVER and not events and monotonic() >= due:
            sleeper.is_out_of_patience = True

    def _plan_minding(self, sleeper: Sleeper, waker: Waker) -> float:
        """Return when the neighbours need the leader awake."""
        if sleeper.minder is None:
            if len(_ALL_REACTORS) < 2:
                return NEVER
            if not self.is_sending():
                if neighbours.has_chief():
                    return NEVER
                now = monotonic()
                sleeper.began = sleeper.began or now
                if not sleeper.is_out_of_patience and now < sleeper.began + _MOST_PATIENCE:
                    return now + PATIENCE_SECONDS
            sleeper.minder = Minder(self)
        sleeper.minder.prepare(waker)
        return sleeper.minder.due

    def _poll_for(self, minder: Minder, poller: Any) -> list[int]:
        """A number that the minder has yet to drop may be one of this connection's by now."""
        added = []
        for descriptor, events in minder.watched.items():
            if descriptor not in self._readers and descriptor not in self._writers:
                poller.register(descriptor, events)
                added.append(descriptor)
        return added

    def _stop_minding(self, sleeper: Sleeper) -> None:
        minder, sleeper.minder, self._is_summoned = sleeper.minder, None, False
        if minder is None:
            neighbours.summon(self)
        else:
            minder.stop()

    def _dismiss_minder(self) -> None:
        minder, self.minder = self.minder, None
        if minder is not None:
            minder.is_stale = True
            _ring(minder.waker)

    def _take_poller(self) -> Any:
        """One thread at a time can use a poller."""
        poller, self._spare_poller = self._spare_poller, None
        if poller is None:
            poller = select.poll()
            for descriptor, events in self.watched().items():
                poller.register(descriptor, events)
            if self._waker is not None:
                poller.register(self._waker.descriptor, _READABLE)
        return poller

    def _dispatch(self, poller: Any, changes: int, events: list[tuple[int, int]]) -> None:
        self.events_seen += len(events)
        if changes == self._watch_changes:
            self._spare_poller = poller
        for descriptor, happened in events:
            # After a change, a number may be another descriptor's. What is still ready recurs.
            if changes == self._watch_changes and happened & ~_WRITABLE:
                self._readers.get(descriptor, _nothing)()
            if changes == self._watch_changes and happened & ~_READABLE:
                self._writers.get(descriptor, _nothing)()
        if self._alarms:
            now = monotonic()
            for alarm in list(self._alarms):
                if self._alarms.get(alarm, NEVER) <= now:
                    alarm.cancel()
                    alarm.callback()

    def _next_alarm(self) -> float:
        return min(self._alarms.values()) if self._alarms else NEVER

    def _watch(self, watchers: dict[int, Any], descriptor: int, callback: Callback | None) -> None:
        if callback is None:
            watchers.pop(descriptor, None)
        else:
            watchers[descriptor] = callback
        self._watch_changes += 1
        self._spare_poller = None
        self._wake_pollers()

    # Among threads.

    def _is_nested(self) -> bool:
        thread = get_ident()
        for sleeper in self.sleepers:  # noqa: SIM110, since a generator costs as much as a send
            if sleeper.thread == thread:
                return True
        return False

    def _acquire(self) -> None:
        signals.note_locked()
        if not self._lock.try_acquire():
            self._contenders.append(None)
            self.backlog.append(_nothing)  # A backlog ends a spin.
            self._lock.acquire()
            self._contenders.pop()

    def _relock(self, holds_signals: bool) -> None:
        """Even a call that a signal ends has to tidy up, so this locks even if it raises."""
        try:
            if holds_signals:
                signals.intercept()
        finally:
            self._acquire()

    def _unlocked(self, block: Any, argument: object) -> Any:
        self._lock.release()
        try:
            signals.note_unlocked(False)
            check_signals()
            return None if block is None else block(argument)
        finally:
            self._relock(True)

    def _hand_over(self) -> None:
        """Leave the connection armed and polled, for those that still wait."""
        try:
            if self.backlog:
                self.hold_signals()
        finally:
            try:
                self.run_ready()
            finally:
                self._tell_observers()
                if self.backlog or self._leader == get_ident():
                    self._wake_pollers()
                if self._followers and not self._leader:
                    self._wake_follower(next(iter(self._followers)))

    def _wake(self, sleeper: Sleeper) -> None:
        if not sleeper.is_woken:
            sleeper.is_woken = True
            if sleeper in self._followers:
                self._wake_follower(sleeper)
            elif self._leader:
                self._wake_pollers()

    def _wake_follower(self, follower: Sleeper) -> None:
        self._contenders.append(None)
        self._followers.pop(follower).release()

    def _wake_pollers(self) -> None:
        """Have the leader and the observers look again."""
        if self._leader:
            for waker in self._polled_wakers.copy():
                _ring(waker)
        if self.minder is not None and not self.sleepers:
            self._dismiss_minder()
        if self.observers:
            for waker in list(self.observers):
                _ring(waker)

    def _tell_observers(self) -> None:
        for waker, is_wanted in list(self.observers.items()):
            if is_wanted():
                _ring(waker)


def milliseconds_until(deadline: float) -> float:
    """As a timeout for `poll`, which takes none beyond a few weeks."""
    return 1000 * min(max(deadline - monotonic(), 0.0), _LONGEST_POLL_SECONDS)


def _ring(waker: Waker | None) -> None:
    """Unlike `Waker.ring`, this is compiled, so it needn't hold signals back."""
    if waker is not None:
        try:
            waker.press()
        except OSError:
            return


def _nothing() -> None:
    pass
