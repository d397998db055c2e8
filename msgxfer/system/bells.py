"""Waking the threads that wait for a change."""

import contextlib
import threading
from typing import Protocol


class Bell(Protocol):
    """Note `rings`, look for what is wanted, and then `wait`: no ring in between is missed."""

    def rings(self) -> int: ...

    def ring(self) -> None: ...

    def wait(self, rings: int, seconds: float) -> None: ...


class ThreadBell:
    """Rung by one thread at a time. A signal handler that raises can break a `Condition`."""

    def __init__(self) -> None:
        self._rings = 0
        self._sleepers: set[threading.Lock] = set()

    def rings(self) -> int:
        return self._rings

    def ring(self) -> None:
        self._rings += 1
        for sleeper in self._sleepers.copy():
            with contextlib.suppress(RuntimeError):  # It has been woken already.
                sleeper.release()

    def wait(self, rings: int, seconds: float) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            self._sleepers.add(sleeper)
            if self._rings == rings:
                sleeper.acquire(timeout=seconds)
        finally:
            self._sleepers.discard(sleeper)
