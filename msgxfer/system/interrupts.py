"""Keeps Ctrl-C out of work that must not be left half done."""

import _signal  # type: ignore[import-not-found]
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Within `with`, Ctrl-C takes effect only between `admit` and `hold`, or at the end.

    A second one isn't held back. `_signal` is `signal` without its enums, which take 10 us.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_holding = True
        self._is_pending = False
        self._early_error: BaseException | None = None

    def __enter__(self) -> Self:
        try:
            is_main = threading.get_ident() == threading.main_thread().ident
            if is_main and callable(handler := _signal.getsignal(_signal.SIGINT)):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self)
        except BaseException as error:  # A signal came before it could be held.
            self._early_error = error
        return self

    def __exit__(self, *details: object) -> None:
        try:
            # The handler of some signal may have installed another.
            if self._handler is not None and _signal.getsignal(_signal.SIGINT) is self:
                _signal.signal(_signal.SIGINT, self._handler)
        finally:
            self.admit()

    def admit(self) -> None:
        self._is_holding = False
        if self._early_error is not None:
            error, self._early_error = self._early_error, None
            raise error
        if self._is_pending:
            self(_signal.SIGINT, None)

    def hold(self) -> None:
        self._is_holding = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = self._is_holding and not self._is_pending
        if not self._is_pending:
            self._handler(number, frame)
