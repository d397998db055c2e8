"""`Queue`, `JoinableQueue` and `SimpleQueue`. Each holds both ends of a one-way pipe.

They derive from the standard classes only for `isinstance` and annotations.
"""

import operator
from functools import partial
from multiprocessing import context, queues
from queue import Empty, Full
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgxfer.options import MAX_SIZE, Options
from msgxfer.queues import items, ports
from msgxfer.queues.pipe import PipeEnd

if TYPE_CHECKING:  # As with the standard ones, `Queue()` then needs no annotation.
    import typing_extensions

    _T = typing_extensions.TypeVar("_T", default=Any)
else:
    _T = TypeVar("_T")


def one_way_pipe(**limits: int) -> tuple[PipeEnd, PipeEnd]:
    reading, writing = ports.port_pair(Options.spin, **limits)
    return PipeEnd(reading, True, False), PipeEnd(writing, False, True)


class _Ends:
    """The ends have the standard queues' names for them, which many programs wait on."""

    _reader: PipeEnd
    _writer: PipeEnd

    def close(self) -> None:
        """Close this process's handle. What it put stays for the others."""
        self._reader.close()
        self._writer.close()

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        return vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


class SimpleQueue(_Ends, queues.SimpleQueue, Generic[_T]):  # type: ignore[type-arg]
    def __init__(self, *, ctx: object = None) -> None:
        self._reader, self._writer = one_way_pipe()
        self._source = self._reader

    @property
    def _rlock(self) -> Any:
        """A standard `Pool` takes this as it ends, and then empties `_reader` to unblock `put`.

        No lock keeps its workers from racing it for an item, so it is shown none.
        """
        nothing = SimpleNamespace(poll=bool, close=self._source.close)
        return SimpleNamespace(acquire=partial(setattr, self, "_reader", nothing))

    def put(self, obj: _T) -> None:
        items.put(self._writer._for_writing(), obj, None)

    def empty(self) -> bool:
        return not self._source._for_reading().ready()

    def get(self) -> _T:
        item: Any = self._source._for_reading().get(None, False, items.Landing, MAX_SIZE)
        return items.rebuild(item)  # type: ignore[no-any-return]


class Queue(_Ends, queues.Queue, Generic[_T]):  # type: ignore[type-arg]
    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._maxsize = operator.index(maxsize) if maxsize > 0 else MAX_SIZE
        self._reader, self._writer = one_way_pipe(most_items=self._maxsize)
        # Counting and joining work after `close` too.
        self._counts = self._reader._for_reading()

    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Copy `obj` into the queue. Only `maxsize` makes it wait."""
        port = self._writer._port
        if port is None:
            raise self._closed_error()
        if not items.put(port, obj, timeout if block else 0):
            raise Full

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        port = self._reader._port
        if port is None:
            raise self._closed_error()
        item = port.get(timeout if block else 0, False, items.Landing, MAX_SIZE)
        if item is None:
            raise Empty
        return items.rebuild(item)  # type: ignore[no-any-return]

    def put_nowait(self, obj: _T) -> None:
        self.put(obj, False)

    def get_nowait(self) -> _T:
        return self.get(False)

    def qsize(self) -> int:
        return self._counts.ready()

    def empty(self) -> bool:
        return not self._counts.ready()

    def full(self) -> bool:
        return self._counts.is_full()

    def join_thread(self) -> None:
        """There is no thread to wait for."""

    def cancel_join_thread(self) -> None:
        """There is no thread to wait for."""

    def _closed_error(self) -> ValueError:
        return ValueError(f"Queue {self!r} is closed")


class JoinableQueue(Queue[_T], queues.JoinableQueue):  # type: ignore[type-arg]
    def task_done(self) -> None:
        if not self._counts.finish_task():
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        self._counts.wait_for_tasks()
