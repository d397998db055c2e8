"""How a call sleeps on an event loop.

A future costs a callback of the loop for each task that it wakes, which is a fifth of the time of
a server with many clients. Here all the tasks that are woken in one turn share one callback.
"""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from msgxfer.system.intrinsics import run_in


class Sleep:
    """What a task needs of a future, as `asyncio.isfuture` defines one."""

    _asyncio_future_blocking: bool
    _wakeups: "Wakeups"
    _is_done: bool
    # A task only asks what woke it for its result, which a real future gives sooner.
    _outcome: asyncio.Future[None]
    _resume_task: Any
    _context: Any

    def __call__(self) -> None:
        """Wake it. A bound method would be one more object for each sleep."""
        if not self._is_done:
            self._is_done = True
            if self._resume_task is not None:
                self._wakeups.add(self)

    def cancel(self, msg: object = None) -> bool:
        self._wakeups.renew()
        if self._is_done:
            return False
        self._outcome = asyncio.Future(loop=self._wakeups.loop)
        self._outcome.cancel(msg)
        self()
        return True

    def done(self) -> bool:
        return self._is_done

    def cancelled(self) -> bool:
        return self._outcome.cancelled()

    @property
    def get_loop(self) -> Callable[[], asyncio.AbstractEventLoop]:
        return self._wakeups.get_loop

    def add_done_callback(self, callback: Callable[[Any], object], *, context: Context) -> None:
        """Only the task that awaits it calls this."""
        self._resume_task, self._context = callback, context
        if self._is_done:
            self._wakeups.add(self)

    def __await__(self) -> "Sleep":
        return self

    def __iter__(self) -> "Sleep":
        return self

    def __next__(self) -> "Sleep":
        if self._is_done:
            raise StopIteration
        self._asyncio_future_blocking = True
        return self


class Wakeups:
    """Resumes the tasks of one loop whose sleeps have ended, in that order."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.woken: deque[Sleep] = deque()
        self._append, self._take_first = self.woken.append, self.woken.popleft
        # Weak, since Ctrl-C can make the loop drop a callback that it was about to run.
        self._callback: weakref.ref[asyncio.Handle] | None = None
        self._is_renewed = False
        self._success: asyncio.Future[None] = asyncio.Future(loop=loop)
        self._success.set_result(None)
        self.get_loop = self._success.get_loop  # Bound once, for all sleeps.

    def new_sleep(self) -> Sleep:
        sleep = Sleep.__new__(Sleep)  # Compiled, this is much quicker than calling the class.
        sleep._wakeups, sleep._is_done, sleep._asyncio_future_blocking = self, False, False
        sleep._outcome, sleep._resume_task, sleep._context = self._success, None, None
        return sleep

    def add(self, sleep: Sleep) -> None:
        self._append(sleep)
        self._schedule()

    def renew(self) -> None:
        """For a cancellation, which may follow a Ctrl-C whose traceback holds the callback."""
        if self.woken and not self._is_renewed:  # Cancellations come in crowds.
            self._callback, self._is_renewed = None, True
            self._schedule()

    def _schedule(self) -> None:
        if self._callback is not None and self._callback() is not None:
            return
        try:
            self._callback = weakref.ref(self.loop.call_soon(self._resume))
        except RuntimeError:
            # An endpoint can be ended after its loop, with a task that will never run again.
            if not self.loop.is_closed():
                raise
            self.woken.clear()

    def _resume(self) -> None:
        woken, self._callback, self._is_renewed = self.woken, None, False
        try:
            for _ in range(len(woken)):
                if not woken:  # A task has run the loop within itself.
                    break
                _resume_task_of(self._take_first())
        except BaseException:
            self._schedule()  # A task lets Ctrl-C and SystemExit through.
            raise


def _resume_task_of(sleep: Sleep) -> None:
    try:
        run_in(sleep._context, sleep._resume_task, sleep._outcome)
    finally:
        sleep._resume_task = None  # A cancelled task's traceback leads back to this frame.
