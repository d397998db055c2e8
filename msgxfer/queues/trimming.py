"""Gives back the memory that queues no longer use.

Fresh shared pages cost several times a copy, so a queue keeps its own while they are reused. A
thread frees them once they have been idle. It runs only while some queue has pages to spare,
and for just that long, received arrays reuse each other's memory too.
"""

import contextlib
import os
import threading
import time
import weakref
from multiprocessing import util

from msgxfer.queues import _ports
from msgxfer.system import buffers


class _Trimmer:
    _thread: threading.Thread | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._forget_parent)
        # A process of multiprocessing's drops the finalizers that it inherits, and runs no others.
        self._trim_at_exit()
        util.register_after_fork(self, _Trimmer._trim_at_exit)

    def watch(self, memory: _ports.Memory) -> None:
        with self._lock:
            self._memories.add(weakref.ref(memory))
            self._reports += 1
            if self._thread is None or not self._thread.is_alive():
                self._retire()
                buffers.add_user()
                self._thread = threading.Thread(None, self._run, "msgxfer-trim", daemon=True)
                # Where no thread can be had, closing the queue or exiting frees the memory.
                with contextlib.suppress(RuntimeError):
                    self._thread.start()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # A signal handler may use a queue.
        self._memories: set[weakref.ref[_ports.Memory]] = set()
        self._reports = 0
        self._thread = None

    def _forget_parent(self) -> None:
        self._retire()
        self._reset()

    def _retire(self) -> None:
        if self._thread is not None:
            self._thread = None
            buffers.remove_user()

    def _trim_at_exit(self) -> None:
        util.Finalize(None, self._trim, (True,), exitpriority=-100)

    def _run(self) -> None:
        while True:
            time.sleep(_ports.TRIM_SECONDS)
            self._trim(False)
            with self._lock:
                if not self._memories:
                    self._retire()
                    return

    def _trim(self, at_once: bool) -> None:
        with self._lock:
            references, reports = list(self._memories), self._reports
        spent = [each for each in references if not _trim_one(each(), at_once)]
        with self._lock:
            if reports == self._reports:  # Otherwise one of them may have grown again.
                self._memories.difference_update(spent)


def _trim_one(memory: _ports.Memory | None, at_once: bool) -> bool:
    return memory is not None and memory.trim(at_once)


watch = _Trimmer().watch
