"""The standard `ProcessPoolExecutor` on our queues.

It asks its context only for the queue of results, so both are replaced once it is made.
"""

import contextlib
from concurrent.futures import process
from traceback import format_exception
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from msgxfer.multiprocessing._queues import Queue
from msgxfer.options import MAX_SIZE
from msgxfer.queues import items


def _fields_of(item: Any) -> Any:
    """A call's or a result's own class would keep even a plain one from skipping pickle."""
    return getattr(item, "__dict__", item)


def _item_from(fields: Any) -> Any:
    return SimpleNamespace(**fields) if type(fields) is dict else fields


class _Results(Queue[Any]):
    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(_fields_of(obj))


class _NotSent(Exception):
    """Its arguments are a call's id, and the error that kept it out of the queue."""


class _Calls(Queue[Any]):
    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if obj is None:
            with contextlib.suppress(BrokenPipeError):  # No worker is left to be told to stop.
                super().put(None, block, timeout)
            return
        try:
            super().put(vars(obj), block, timeout)
        except BaseException as error:
            raise _NotSent(obj.work_id, error) from None

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """A worker also stops if the executor's process has died."""
        self._writer.close()
        try:
            item: Any = self._reader._for_reading().get(None, False, items.Landing, MAX_SIZE)
        except EOFError:
            return None
        return _item_from(items.rebuild(item))

    def _terminate_broken(self) -> None:
        """There is no feeder thread to release."""


class _Wakeup(process._ThreadWakeup):
    """Writes to its pipe once for any number of calls, which a busy manager doesn't read."""

    _is_pending = False

    def wakeup(self) -> None:
        if not self._is_pending:
            self._is_pending = True
            try:
                super().wakeup()
            except BaseException:  # Such as Ctrl-C, before the write.
                self._is_pending = False
                raise

    def clear(self) -> None:
        super().clear()
        self._is_pending = False


class _Manager(process._ExecutorManagerThread):
    def add_call_item_to_queue(self) -> None:
        while True:
            try:
                return super().add_call_item_to_queue()
            except _NotSent as failure:
                work_id, error = failure.args
            self.pending_work_items.pop(work_id).future.set_exception(error)
            self.thread_wakeup.wakeup()  # A shutdown may have been waiting for just that call.

    def wait_result_broken_or_wakeup(self) -> Any:
        """A result that is there already needs no selector, which costs more than a small task."""
        results: Any = self.result_queue
        try:
            item = results._reader._for_reading().get(0, False, items.Landing, MAX_SIZE)
            if item is not None:
                return _item_from(items.rebuild(item)), False, None
            fields, is_broken, cause = super().wait_result_broken_or_wakeup()
        except BaseException as error:
            return None, True, format_exception(error)
        return _item_from(fields), is_broken, cause


class ProcessPoolExecutor(process.ProcessPoolExecutor):
    """`concurrent.futures.ProcessPoolExecutor`, with its arguments and results in shared memory."""

    if not TYPE_CHECKING:  # The arguments are the standard class's, which vary with Python.

        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self._replace_queues()

    def _replace_queues(self: Any) -> None:
        capacity = self._call_queue._maxsize
        calls = self._call_queue
        for unused in (calls._reader, calls._writer, self._result_queue):
            unused.close()
        self._executor_manager_thread_wakeup.close()
        self._executor_manager_thread_wakeup = _Wakeup()
        self._result_queue = _Results()
        self._call_queue = _Calls(capacity)

    def _start_executor_manager_thread(self: Any) -> None:
        if self._executor_manager_thread is not None:
            return
        if not self._safe_to_dynamically_spawn_children:
            self._launch_processes()  # A fork has to come before the thread.
        manager = self._executor_manager_thread = _Manager(self)
        manager.start()
        # This is how the interpreter's exit ends it.
        process._threads_wakeups[manager] = self._executor_manager_thread_wakeup
