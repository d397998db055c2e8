"""The standard `Pool` on our queues, which also fails the task of a worker that dies.

Each task has a ticket as its label, and its result comes back under the same one. A worker's queue
writes the ticket on that worker's receipt as it hands the task over. So whatever becomes of a task,
the pool knows which it was.
"""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from multiprocessing import ProcessError, pool
from multiprocessing.pool import ExceptionWithTraceback  # type: ignore[attr-defined]
from multiprocessing.process import BaseProcess
from typing import Any

from msgxfer.multiprocessing._queues import one_way_pipe
from msgxfer.options import MAX_SIZE
from msgxfer.queues import items
from msgxfer.queues.pipe import PipeEnd

# So that `imap` reads its input only a little ahead of the workers, as it does through a pipe.
_BYTES_AHEAD = 64 * 2**10
_TASKS_AHEAD = 3
_RETRY_SECONDS = 0.05


def _failure(error: object) -> tuple[None, None, tuple[bool, object]]:
    """A result whose job and index are left for its ticket to tell."""
    return None, None, (False, error)


class _Inbox:
    """The tasks or the results, as their reader sees them."""

    def __init__(self, end: PipeEnd) -> None:
        self._port = end._for_reading()
        self._port.drops_unreadable = True

    def take(self) -> tuple[int, Any, Exception | None]:
        """The next ticket, and either its object or what kept that from being rebuilt."""
        port, before = self._port, self._port.last_label
        try:
            item: Any = port.get(None, False, items.Landing, MAX_SIZE)
        except MemoryError as error:
            if port.last_label in (0, before):
                raise
            return port.last_label, None, error
        try:
            return port.last_label, items.rebuild(item), None
        except Exception as error:
            return port.last_label, None, error


class _WorkerLink:
    """Both queues, for the standard worker loop. That closes `_writer` and `_reader`."""

    def __init__(self, number: int, tasks: "_Tasks", results: "_Results") -> None:
        self._number = number
        self._tasks, self._writer = tasks.reader, tasks.writer
        self._reader, self._results = results.reader, results.writer
        self._inbox: _Inbox | None = None
        self._ticket = 0

    def get(self) -> Any:
        if self._inbox is None:
            self._tasks._for_reading().sign_receipts(self._number)
            self._inbox = _Inbox(self._tasks)
        while True:
            self._ticket, task, error = self._inbox.take()
            if error is None:
                return task
            self.put(_failure(ExceptionWithTraceback(error, error.__traceback__)))

    def put(self, result: object) -> None:
        items.put(self._results._for_writing(), result, None, self._ticket)


class _Results:
    def __init__(self) -> None:
        self.reader, self.writer = one_way_pipe()
        self._inbox = _Inbox(self.reader)
        # By ticket, the job and index of each task that has no result yet.
        self.awaited: dict[int, tuple[int, int]] = {}

    def put(self, result: object, ticket: int = 0) -> None:
        try:
            items.put(self.writer._for_writing(), result, None, ticket)
        except MemoryError:
            if result is None:  # This ends the reading thread just as well.
                self.reader.close()

    def get(self) -> Any:
        while True:
            try:
                ticket, result, error = self._inbox.take()
            except MemoryError as shortage:  # This process can't even map the queue.
                if self.awaited:
                    return *self.awaited.popitem()[1], (False, shortage)
                time.sleep(_RETRY_SECONDS)
                continue
            if not ticket:
                return None
            # The last task of a worker that died may have been finished after all.
            if (place := self.awaited.pop(ticket, None)) is not None:
                return *place, result[2] if error is None else (False, error)


class _Tasks:
    def __init__(self, awaited: dict[int, tuple[int, int]]) -> None:
        self.reader, self.writer = one_way_pipe(most_bytes=_BYTES_AHEAD, least_items=_TASKS_AHEAD)
        self._awaited = awaited
        self._tickets = itertools.count(1)
        self._is_abandoned = False

    def put(self, task: tuple[Any, ...] | None) -> None:
        port = self.writer._for_writing()
        if task is None:
            items.put(port, None, 0 if self._is_abandoned else None)
        elif not self._is_abandoned:
            ticket = next(self._tickets)
            self._awaited[ticket] = task[:2]
            try:
                items.put(port, task, None, ticket)
            except BaseException:
                self._awaited.pop(ticket, None)
                raise

    def abandon(self) -> None:
        """Make room for a `put` that is waiting, and let no other wait."""
        self._is_abandoned = True
        port = self.reader._for_reading()
        with contextlib.suppress(MemoryError):
            while port.get(0, False, items.Landing, MAX_SIZE) is not None:
                continue


class _Roster:
    """Makes the workers. The pool asks for a new one whenever one has exited."""

    def __init__(self, make: Callable[..., BaseProcess], tasks: _Tasks, results: _Results) -> None:
        self._make, self._tasks, self._results = make, tasks, results
        self._workers: dict[int, BaseProcess] = {}

    def __call__(self, context: object, target: object, args: tuple[Any, ...]) -> BaseProcess:
        for number, worker in list(self._workers.items()):
            if (code := worker.exitcode) is not None:
                del self._workers[number]
                self._fail_last_task(number, code)
        number = next(each for each in itertools.count() if each not in self._workers)
        link = _WorkerLink(number, self._tasks, self._results)
        self._workers[number] = self._make(context, target=target, args=(link, link, *args[2:]))
        return self._workers[number]

    def _fail_last_task(self, number: int, code: int) -> None:
        ticket = self._tasks.reader._for_reading().memory.receipt(number)
        if ticket in self._results.awaited:
            # Through the queue, so that it comes after any result that the worker did put.
            error = ProcessError(f"the worker that had this task {_fate_of(code)}")
            self._results.put(_failure(error), ticket)


def _fate_of(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    hint = ", as happens when memory runs out" if -exit_code == signal.SIGKILL else ""
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


class Pool(pool.Pool):
    _change_notifier: Any

    def _setup_queues(self) -> None:
        self._outqueue = _Results()
        self._inqueue = _Tasks(self._outqueue.awaited)
        self._quick_put, self._quick_get = self._inqueue.put, self._outqueue.get
        self.Process = _Roster(self.Process, self._inqueue, self._outqueue)  # type: ignore[method-assign, assignment]

    def _get_sentinels(self) -> list[object]:
        """The standard list has the results too, which wakes the workers' keeper for nothing."""
        return [self._change_notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: _Tasks, task_handler: object, size: int) -> None:
        inqueue.abandon()
