"""The threads that wait for the GPU, and how they tell of it."""

import queue
import threading
from collections.abc import Callable, Hashable
from typing import TypeAlias

Job: TypeAlias = Callable[[], None]

_IDLE_SECONDS = 2.0

_queues: dict[Hashable, queue.SimpleQueue[Job]] = {}
_queues_lock = threading.Lock()


class Outcome:
    """Something that finishes once, in any thread."""

    def __init__(self) -> None:
        self.done = False
        self.error: Exception | None = None
        self._lock = threading.Lock()
        # The protocol asks again with the same callback whenever anything wakes it.
        self._callbacks: dict[Job, None] = {}

    def then(self, callback: Job) -> None:
        """Call back when it is done, which may be now."""
        with self._lock:
            if not self.done:
                self._callbacks[callback] = None
                return
        callback()

    def finish(self, error: Exception | None = None) -> None:
        with self._lock:
            if self.done:
                return
            self.error = error
            self.done = True
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks:
            callback()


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
