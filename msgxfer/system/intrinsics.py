"""Calls that cost more through Python than they do themselves. See `intrinsics.pyx`."""

import _signal  # type: ignore[import-not-found]
import os
import sys
from contextvars import Context
from threading import get_ident
from time import monotonic
from typing import Any

__all__ = [
    "check_signals",
    "get_ident",
    "has_at",
    "has_exact_count",
    "identity",
    "monotonic",
    "plain_tuple",
    "run_in",
    "swap_handler",
    "yield_core",
]


def has_at(data: bytes, part: bytes, start: int) -> bool:
    return data.startswith(part, start)


def plain_tuple(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """The items of a subclass of tuple."""
    return tuple(items)


def identity(obj: object) -> int:
    return id(obj)


# A function's frame would hold its arguments for as long as a traceback leads back to it.
run_in = Context.run


def check_signals() -> None:
    """Run the handlers of signals that have come. Compiled code doesn't by itself."""


def swap_handler(number: int, handler: object) -> None:
    """Replace one Python handler by another. Compiled, it leaves the kernel's action as it is."""
    _signal.signal(number, handler)


def yield_core() -> None:
    """Let other threads run, of this process too."""
    os.sched_yield()


def has_exact_count(obj: object) -> bool:
    """Whether `sys.getrefcount` can be trusted. Ask this first.

    Without a GIL it adds up two counts, one of which the thread that made the object may be
    changing. Compiled, this is also true in that thread, and once that has let go of the object.
    """
    return "t" not in sys.abiflags
