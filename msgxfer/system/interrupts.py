"""Keeps Ctrl-C, and Python's other signal handlers, out of work that must not be left half done."""

import _signal  # type: ignore[import-not-found]
import inspect
import threading
import traceback
from types import FrameType
from typing import Any, Self

from msgxfer.system.intrinsics import swap_handler

# Those that programs handle. `_signal` is `signal` without its enums, which take 5 us a call.
_NAMES = "INT", "TERM", "HUP", "QUIT", "ALRM", "VTALRM", "PROF", "USR1", "USR2", "CHLD", "WINCH"
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]


class Interrupts:
    """Within `with`, handlers run only between `admit` and `hold`, or at the end.

    A second Ctrl-C isn't held back, so that it can end a decoder that is stuck.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._is_holding = True
        self._early_error: BaseException | None = None

    def __enter__(self) -> Self:
        try:
            if threading.get_ident() == threading.main_thread().ident:
                for number in _SIGNALS:
                    if callable(handler := _signal.getsignal(number)):
                        self._handlers[number] = handler
                        swap_handler(number, self)
        except BaseException as error:  # A signal came before it could be held.
            self._early_error = error
        return self

    def __exit__(self, *details: object) -> None:
        try:
            for number, handler in self._handlers.items():
                # A handler may have installed another.
                if _signal.getsignal(number) is self:
                    swap_handler(number, handler)
        finally:
            self.admit()

    def admit(self) -> None:
        self._is_holding = False
        if self._early_error is not None:
            error, self._early_error = self._early_error, None
            raise error
        while self._pending:
            self(*self._pending.popitem())

    def hold(self) -> None:
        self._is_holding = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding and not (number == _signal.SIGINT and number in self._pending):
            self._pending[number] = frame
        else:
            self._pending.pop(number, None)
            self._handlers[number](number, frame)


def raise_if_from_handler(error: BaseException) -> None:
    """If `error` only rewords what a signal handler raised, raise that instead."""
    causes: dict[int, BaseException] = {}  # A chain of causes can be a circle.
    while error.__cause__ is not None and id(error.__cause__) not in causes:
        error = error.__cause__
        causes[id(error)] = error
    for cause in reversed(causes.values()):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if _is_handler(frame):
                raise cause from None


def _is_handler(frame: FrameType) -> bool:
    """One that is wrapped, or no longer installed, still has the interrupted frame as argument."""
    for number in _SIGNALS:
        if frame.f_code is getattr(_signal.getsignal(number), "__code__", None):
            return True
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        arguments += values[rest]
    return frame.f_back is not None and any(each is frame.f_back for each in arguments)
