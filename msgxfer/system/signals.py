"""Keeps Python's signal handlers from running while the main thread holds a connection's lock.

Python runs a handler only in uncompiled code, and a small message meets none under the lock. Before
any other work, the handlers are intercepted: swapped for one that puts them off until the lock is
next released. That takes microseconds, which is why it isn't done for every call.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys
import threading
from types import FrameType
from typing import Any

from msgxfer.system.intrinsics import check_signals, get_ident, swap_handler

IS_COMPILED = not __file__.endswith(".py")

# `_signal` is `signal` without its enums, which take 5 us a call.
_get_handler = _signal.getsignal
_NUMBERS = sorted(_signal.valid_signals())
_SIGNAL_CHECK_SECONDS = 0.1

# Only the main thread runs handlers, so only it touches these.
_main_thread = threading.main_thread().ident or 0
_locks_held = 0
_is_intercepting = False
# Counts the times that `_is_intercepting` was cleared.
_lapses = 0
_installed: dict[int, "_Interceptor"] = {}
_put_off: dict[int, FrameType | None] = {}


class _Interceptor:
    """A program may get hold of one from `signal.signal`, so it stays as good as its handler."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _locks_held:
            _put_off[number] = frame
            return
        try:
            self.handler(number, frame)
        finally:
            _lapse()  # It may have installed another.


class Guard:
    """A lock under which no handler runs, so that a handler may make calls of its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may close its owner at any moment.

    def __enter__(self) -> None:
        intercept()
        note_locked()
        self._lock.acquire()

    def __exit__(self, *details: object) -> None:
        self._lock.release()
        note_unlocked(True)


def are_exposed() -> bool:
    """Whether a handler could run in this thread at any moment."""
    return not _is_intercepting and get_ident() == _main_thread


def longest_lock_wait() -> float:
    """As a timeout. Without a GIL, a lock spins before it sleeps, and misses a signal meanwhile."""
    return _SIGNAL_CHECK_SECONDS if "t" in sys.abiflags and get_ident() == _main_thread else -1


def intercept() -> None:
    """Call with no lock held, since changing a handler runs those that are due."""
    global _is_intercepting
    while are_exposed():
        lapses = _lapses
        for number in _NUMBERS:
            handler = _get_handler(number)
            if callable(handler) and type(handler) is not _Interceptor:
                interceptor = _Interceptor(handler)
                try:
                    _replace(number, handler, interceptor)
                finally:
                    _installed[number] = interceptor
        _is_intercepting = lapses == _lapses


def note_locked() -> None:
    global _locks_held
    if get_ident() == _main_thread:
        _locks_held += 1


def note_unlocked(is_done: bool) -> None:
    """Runs the handlers that were put off. Unless the call `is_done`, they stay intercepted."""
    global _locks_held
    if get_ident() != _main_thread:
        return
    _locks_held -= 1
    if not _locks_held and (_is_intercepting or _installed or _put_off):
        try:
            _run_put_off()
        finally:
            if is_done:
                _restore()


def _lapse() -> None:
    global _is_intercepting, _lapses
    _is_intercepting = False
    _lapses += 1


def _replace(number: int, old: object, replacement: object) -> None:
    check_signals()
    if _get_handler(number) is old:
        swap_handler(number, replacement)
    else:
        _lapse()


def _run_put_off() -> None:
    if _put_off:
        number, frame = _put_off.popitem()
        try:
            if callable(handler := _get_handler(number)):
                handler(number, frame)
        finally:
            _run_put_off()


def _restore() -> None:
    _lapse()
    try:
        for number, interceptor in list(_installed.items()):
            _replace(number, interceptor, interceptor.handler)
            _installed.pop(number, None)
    except BaseException:
        _restore()
        raise


def _after_fork() -> None:
    global _main_thread, _locks_held
    if get_ident() != _main_thread:
        _main_thread, _locks_held = get_ident(), 0
        _put_off.clear()
        _restore()


os.register_at_fork(after_in_child=_after_fork)
