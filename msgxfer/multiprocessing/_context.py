"""Contexts that make our queues, pipes and pools, and are otherwise the standard ones."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import Any

from msgxfer.multiprocessing import _pool, _queues
from msgxfer.queues import pipe


class Context(context.BaseContext):
    Process: type[multiprocessing.process.BaseProcess]

    def Pipe(self, duplex: bool = True, **options: Any) -> tuple[pipe.PipeEnd, pipe.PipeEnd]:
        """Return two connected ends. Unless `duplex`, the first receives and the second sends."""
        return pipe.Pipe(duplex, **options)

    def Queue(self, maxsize: int = 0) -> _queues.Queue[Any]:
        """Return a queue. Only `maxsize` makes its `put` wait."""
        return _queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> _queues.JoinableQueue[Any]:
        """Return a queue that also has `task_done` and `join`."""
        return _queues.JoinableQueue(maxsize)

    def SimpleQueue(self) -> _queues.SimpleQueue[Any]:
        """Return a queue that has only `put`, `get`, `empty` and `close`."""
        return _queues.SimpleQueue()

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> _pool.Pool:
        """Return a pool of workers. The task of one that dies raises `ProcessError`."""
        return _pool.Pool(processes, initializer, initargs, maxtasksperchild, self.get_context())

    def get_context(self, method: str | None = None) -> "Context":  # type: ignore[override]
        return self if method is None else get_context(method)


class ForkContext(Context, context.ForkContext):  # type: ignore[misc]
    pass


class SpawnContext(Context, context.SpawnContext):  # type: ignore[misc]
    pass


class ForkServerContext(Context, context.ForkServerContext):  # type: ignore[misc]
    pass


class DefaultContext(Context):
    """The module's own functions. They follow the standard module's start method."""

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        return get_context(method)


_BY_METHOD = {"fork": ForkContext(), "spawn": SpawnContext(), "forkserver": ForkServerContext()}


def get_context(method: str | None = None) -> Context:
    """Like `multiprocessing.get_context`, but its queues, pipes and pools are msgxfer's."""
    return _BY_METHOD[multiprocessing.get_context(method).get_start_method()]
