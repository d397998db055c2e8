"""The threads that call one blocking connection, as its `Reactor`. It has no thread of its own.

A call holds the lock while it works, which also keeps the ring mapped while it spins. Of the calls
that wait, one polls the descriptors and runs the callbacks for all. The others follow: they sleep
until they are woken, or until it is their turn to poll.
"""

import select
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from msgxfer.protocol.operation import NEVER
from msgxfer.system.interrupts import Interrupts
from msgxfer.system.intrinsics import check_signals, get_ident, monotonic
from msgxfer.system.lock import ReentrantLock
from msgxfer.system.reactor import Callback
from msgxfer.system.waker import Waker

_T = TypeVar("_T")

_LONGEST_POLL_SECONDS = 86400.0
# Locks aren't fair, so a thread that has much to do steps aside for long enough to be overtaken.
_COURTESY_SECONDS = 50e-6
_READABLE = select.POLLIN
_WRITABLE = select.POLLOUT


class Sleeper:
    def __init__(self, is_woken: bool) -> None:
        self.is_woken = is_woken

    def __await__(self) -> Generator["Sleeper", None, None]:
        yield self


class Alarm:
    def __init__(self, alarms: dict["Alarm", float], callback: Callback) -> None:
        self.callback = callback
        self._alarms = alarms

    def cancel(self) -> None:
        self._alarms.pop(self, None)


class ThreadReactor:
    """Everything but `enter` and `call_from_any_thread` needs the lock."""

    def __init__(self) -> None:
        self.backlog: deque[Callback] = deque()
        # Those who poll `watched` from outside, each with a test of whether to wake it.
        self.observers: dict[Waker, Callable[[], bool]] = {}
        # Reentrant for a signal handler that makes a call while its thread dozes.
        self._mutex = ReentrantLock()
        self._nested_calls = 0
        self._is_working = False
        self._is_shared = False
        self._contenders = self._waiters = 0
        self._polling_thread = 0
        self._followers: dict[Sleeper, threading.Lock] = {}
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self.alarms: dict[Alarm, float] = {}
        self._waker: Waker | None = Waker()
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
        alarm = Alarm(self.alarms, callback)
        self.alarms[alarm] = monotonic() + seconds
        self._stir()
        return alarm

    def call_soon(self, callback: Callback) -> None:
        self.backlog.append(callback)

    def call_from_any_thread(self, callback: Callback) -> None:
        self.backlog.append(callback)
        self._stir()

    def sleep(self) -> tuple[Awaitable[None], Callback]:
        sleeper = Sleeper(False)
        return sleeper, partial(self._wake, sleeper)

    def turn(self) -> Awaitable[None]:
        return Sleeper(True)

    # For the calls.

    def enter(self) -> None:
        self._lock()
        if self._is_working:
            self._mutex.release()
            raise RuntimeError(
                "this connection is in the middle of a call in the same thread, so an encoder, "
                "a decoder or a signal handler can't use it now"
            )
        self._nested_calls += 1
        self._is_working = True

    def leave(self) -> None:
        try:
            if self._waiters or self._polling_thread or self.observers:
                self._hand_over()
        finally:
            self._nested_calls -= 1
            self._is_working = False
            self._mutex.release()

    def leave_undisturbed(self) -> None:
        """Leaving does the work that others wait for, so hold handlers back until it is done."""
        self._is_working = False
        with Interrupts():
            self._is_working = True
            self.leave()

    def run(self, call: Awaitable[_T]) -> _T:
        """See a call through. Whatever interrupts its waiting is thrown in, as a cancellation."""
        steps = call.__await__()
        # Handlers can run on the way in and out, where they may make calls of their own.
        self._is_working = False
        try:
            with Interrupts() as interrupts:
                self._is_working = True
                try:
                    return self._step_through(steps, interrupts)  # type: ignore[no-any-return]
                finally:
                    self._is_working = False
        finally:
            self._is_working = True

    def admit_signals(self, work: Callable[[], _T] | None = None) -> _T | None:
        """Let handlers run, and make calls, now and during `work`. It leaves the session alone."""
        self._is_working = False
        try:
            result = None if work is None else work()
            check_signals()
            return result
        finally:
            self._is_working = True

    def run_ready(self) -> None:
        for _ in range(len(self.backlog)):
            self.backlog.popleft()()

    def look(self) -> None:
        """Run the callbacks of the descriptors that are ready, and of the timers that are due."""
        poller, changes = self._take_poller(), self._watch_changes
        self._dispatch(poller, changes, poller.poll(0))

    def is_alone(self) -> bool:
        """Whether the caller may keep the lock while it waits."""
        return not (self._is_shared or self._waiters or self.observers)

    def doze(self, deadline: float) -> None:
        """Poll once with the lock held. A thread that wants the lock ends that."""
        self._poll(deadline, None)

    def watched(self) -> dict[int, int]:
        events = dict.fromkeys(self._readers, _READABLE)
        for descriptor in self._writers:
            events[descriptor] = events.get(descriptor, 0) | _WRITABLE
        return events

    def next_due(self) -> float:
        return 0.0 if self.backlog else self._next_alarm()

    def release_descriptors(self) -> None:
        """A later wait, as for a GPU's copy of a message that was left, opens them again."""
        if self._waker is not None and not self._polling_thread:
            self._waker.close()
            self._waker = self._spare_poller = None

    # Waiting.

    def _step_through(self, steps: Any, interrupts: Interrupts) -> Any:
        try:
            while True:
                sleeper = steps.send(None)
                try:
                    self._wait(sleeper, interrupts)
                except BaseException as error:
                    steps.throw(error)
                    raise
        except StopIteration as end:
            return end.value

    def _wait(self, sleeper: Sleeper, interrupts: Interrupts) -> None:
        self._waiters += 1
        try:
            if sleeper.is_woken:
                self._turn(interrupts)
            while not sleeper.is_woken:
                self.run_ready()
                if sleeper.is_woken:
                    break
                self._tell_observers()
                if self.backlog:
                    self._turn(interrupts)
                elif self._polling_thread and self._polling_thread != get_ident():
                    self._follow(sleeper, interrupts)
                else:
                    self._poll(NEVER, interrupts)
        finally:
            self._waiters -= 1

    def _turn(self, interrupts: Interrupts) -> None:
        self.run_ready()
        self.look()
        self._unlocked(time.sleep if self._contenders else None, _COURTESY_SECONDS, interrupts)

    def _follow(self, sleeper: Sleeper, interrupts: Interrupts) -> None:
        bell = self._followers[sleeper] = threading.Lock()
        bell.acquire()
        try:
            self._unlocked(bell.acquire, True, interrupts)
        finally:
            if self._followers.pop(sleeper, None) is None:
                self._contenders -= 1

    def _poll(self, deadline: float, interrupts: Interrupts | None) -> None:
        """Without `interrupts` it is a doze, which leaves the scheduler's turn in the backlog."""
        if self._waker is None:
            self._waker, self._spare_poller = Waker(), None
        waker, poller, changes = self._waker, self._take_poller(), self._watch_changes
        outer_thread, self._polling_thread = self._polling_thread, get_ident()
        try:
            # From here on, whoever adds to the backlog also rings.
            has_work = len(self.backlog) > (1 if interrupts is None else 0)
            timeout = 0 if has_work else milliseconds_until(min(deadline, self._next_alarm()))
            if interrupts is None:
                self._is_working = False
                check_signals()
                events = poller.poll(timeout)
            else:
                events = self._unlocked(poller.poll, timeout, interrupts)
        finally:
            self._polling_thread, self._is_working = outer_thread, True
        for descriptor, _ in events:
            if descriptor == waker.descriptor:
                waker.clear()
        self._dispatch(poller, changes, events)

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
        if changes == self._watch_changes:
            self._spare_poller = poller
        for descriptor, happened in events:
            # After a change, a number may be another descriptor's. What is still ready recurs.
            if changes == self._watch_changes and happened & ~_WRITABLE:
                self._readers.get(descriptor, _nothing)()
            if changes == self._watch_changes and happened & ~_READABLE:
                self._writers.get(descriptor, _nothing)()
        if self.alarms:
            now = monotonic()
            for alarm in list(self.alarms):
                if self.alarms.get(alarm, NEVER) <= now:
                    alarm.cancel()
                    alarm.callback()

    def _next_alarm(self) -> float:
        return min(self.alarms.values()) if self.alarms else NEVER

    def _watch(self, watchers: dict[int, Any], descriptor: int, callback: Callback | None) -> None:
        if callback is None:
            watchers.pop(descriptor, None)
        else:
            watchers[descriptor] = callback
        self._watch_changes += 1
        self._spare_poller = None
        self._stir()

    # Among threads.

    def _lock(self) -> None:
        if self._mutex.try_acquire():
            return
        self._contenders += 1
        try:
            self.backlog.append(_nothing)  # A backlog ends a spin.
            if not self._is_shared:
                self._is_shared = True
                self._stir()
            self._mutex.acquire()
        finally:
            self._contenders -= 1

    def _unlocked(self, block: Any, argument: object, interrupts: Interrupts) -> Any:
        # A handler's call lets go for the one that it interrupted too, so that others can poll.
        nested_calls, self._nested_calls = self._nested_calls, 0
        self._is_working = False
        for _ in range(nested_calls):
            self._mutex.release()
        try:
            interrupts.admit()
            check_signals()
            return None if block is None else block(argument)
        finally:
            try:
                interrupts.hold()
                self._lock()
            except BaseException:
                self._lock()  # Even a call that a signal ends has to tidy up.
                raise
            finally:
                for _ in range(nested_calls - 1):
                    self._mutex.try_acquire()
                self._nested_calls, self._is_working = nested_calls, True

    def _hand_over(self) -> None:
        """Leave the connection armed and polled, for those that still wait."""
        try:
            self.run_ready()
        finally:
            self._tell_observers()
            if self.backlog or self._polling_thread == get_ident():
                self._stir()
            if self._followers and not self._polling_thread:
                self._rouse(next(iter(self._followers)))

    def _wake(self, sleeper: Sleeper) -> None:
        if not sleeper.is_woken:
            sleeper.is_woken = True
            if sleeper in self._followers:
                self._rouse(sleeper)
            elif self._polling_thread:
                self._stir()

    def _rouse(self, follower: Sleeper) -> None:
        self._contenders += 1
        self._followers.pop(follower).release()

    def _stir(self) -> None:
        """Have those who poll look again."""
        waker = self._waker
        if self._polling_thread and waker is not None:
            waker.ring()
        if self.observers:
            for waker in list(self.observers):
                waker.ring()

    def _tell_observers(self) -> None:
        for waker, is_wanted in list(self.observers.items()):
            if is_wanted():
                waker.ring()


def milliseconds_until(deadline: float) -> float:
    """As a timeout for `poll`, which takes none beyond a few weeks."""
    return 1000 * min(max(deadline - monotonic(), 0.0), _LONGEST_POLL_SECONDS)


def _nothing() -> None:
    pass
