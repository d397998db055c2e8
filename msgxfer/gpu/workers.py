"""The threads that wait for the GPU, and how they tell of it."""

import queue
import threading
from collections.abc import Callable, Hashable
from typing import TypeAlias

from msgxfer.system.intrinsics import monotonic

Job: TypeAlias = Callable[[], None]

# Caps `spin` for a caller that polls the GPU. After that, a worker thread waits instead.
LONGEST_POLL = 250e-6
_IDLE_SECONDS = 2.0

_queues: dict[Hashable, queue.SimpleQueue[Job]] = {}
_queues_lock = threading.Lock()
_outcomes_lock = threading.Lock()


class Outcome:
    """Something on a GPU that finishes once.

    Its maker's thread polls it for as long as that pays. The first `then` leaves it to a worker.
    """

    def _reset(self) -> None:
        self.done = False
        self.error: Exception | None = None
        # The protocol asks again with the same callback whenever anything wakes it.
        self._callbacks: dict[Job, None] | None = None

    def poll(self) -> bool:
        """Whether it is done. This never waits."""
        if not self.done and self._callbacks is None:
            self._advance()
        return self.done

    def poll_for(self, seconds: float) -> bool:
        """Poll again and again, unless a worker has it."""
        if not self.poll() and self._callbacks is None:
            end = monotonic() + min(seconds, LONGEST_POLL)
            while not self.poll() and self._callbacks is None and monotonic() < end:
                pass
        return self.done

    def then(self, callback: Job) -> None:
        """Call back when it is done, which may be now."""
        self.leave_to_worker()
        with _outcomes_lock:
            if not self.done:
                assert self._callbacks is not None
                self._callbacks[callback] = None
                return
        callback()

    def leave_to_worker(self) -> None:
        if not self.done and self._callbacks is None:
            self._callbacks = {}
            self._hand_over()

    def finish(self, error: Exception | None = None) -> None:
        if self._callbacks is None:  # No other thread knows of it.
            if not self.done:
                self.error, self.done = error, True
            return
        with _outcomes_lock:
            if self.done:
                return
            self.error, self.done = error, True
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks:
            callback()

    def _advance(self) -> None:
        raise NotImplementedError

    def _hand_over(self) -> None:
        raise NotImplementedError


def submit(key: Hashable, job: Job) -> None:
    """Run a job that doesn't raise, after the others of its key. Each key in use has a thread."""
    with _queues_lock:
        jobs = _queues.get(key)
        if jobs is None:
            jobs = queue.SimpleQueue()
            # A daemon, so that a kernel that never ends can't keep the process from exiting.
            threading.Thread(
                target=_work, args=(key, jobs), name="msgxfer-gpu", daemon=True
            ).start()
            _queues[key] = jobs
        jobs.put(job)


def _work(key: Hashable, jobs: queue.SimpleQueue[Job]) -> None:
    while True:
        try:
            jobs.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with _queues_lock:
                if jobs.empty():
                    del _queues[key]
                    return
