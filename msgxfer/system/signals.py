"""Keeps Python's signal handlers from running while the main thread holds a connection's lock.

Python runs a handler only in uncompiled code, and a small message meets none under the lock. Before
any other work, the handlers are intercepted: swapped for one that puts them off until the lock is
next released. That takes microseconds, which is why it isn't done for every call.
"""

import _signal  # type: ignore[import-not-found]
import os
import threading
from types import FrameType
from typing import Any

from msgxfer.system.intrinsics import get_ident, swap_handler

IS_COMPILED = not __file__.endswith(".py")

# `_signal` is `signal` without its enums, which take 5 us a call.
_get_handler = _signal.getsignal
_NUMBERS = sorted(_signal.valid_signals())

# Only the main thread runs handlers, so only it touches these.
_main_thread = threading.main_thread().ident or 0
_locks_held = 0
_is_intercepting = False
_handlers: dict[int, Any] = {}
_put_off: dict[int, FrameType | None] = {}


def are_exposed() -> bool:
    """Whether a handler could run in this thread at any moment."""
    return not _is_intercepting and get_ident() == _main_thread


def intercept() -> None:
    """Call with no lock held, since changing a handler runs those that are due."""
    global _is_intercepting
    if are_exposed():
        for number in _NUMBERS:
            handler = _get_handler(number)
            if callable(handler) and handler is not _INTERCEPTOR:
                _handlers[number] = handler
                swap_handler(number, _INTERCEPTOR)
        _is_intercepting = True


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
    if _handlers and not _locks_held:
        try:
            _run_put_off()
        finally:
            if is_done:
                _restore()


def _on_signal(number: int, frame: FrameType | None) -> None:
    if _locks_held:
        _put_off[number] = frame
    else:
        _handlers[number](number, frame)


_INTERCEPTOR = _on_signal


def _run_put_off() -> None:
    if _put_off:
        number, frame = _put_off.popitem()
        try:
            # A call that an earlier handler made has restored them.
            (_handlers.get(number) or _get_handler(number))(number, frame)
        finally:
            _run_put_off()


def _restore() -> None:
    global _is_intercepting
    _is_intercepting = False
    try:
        for number in list(_handlers):
            # A handler may have installed another.
            if _get_handler(number) is _INTERCEPTOR:
                swap_handler(number, _handlers[number])
            _handlers.pop(number, None)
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
