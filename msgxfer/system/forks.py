"""Keeps a forked child from holding, or disturbing, its parent's connections."""

import os
import socket
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")

_cleanups: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def in_child(owner: _T, cleanup: Callable[[_T], None]) -> None:
    """Call `cleanup(owner)` in any forked child. It must not touch the loop: epoll is shared."""
    _install_hook()
    _cleanups[owner] = cleanup


def private(sock: socket.socket) -> socket.socket:
    """Make the socket non-blocking, and have forked children close their copy."""
    sock.setblocking(False)
    in_child(sock, socket.socket.close)
    return sock


class Descriptors:
    """Closing them can be repeated, and happens by itself in a forked child."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self.numbers = list(numbers)
        in_child(self, Descriptors.close)

    def close(self) -> None:
        while self.numbers:
            os.close(self.numbers.pop())


@cache
def _install_hook() -> None:
    os.register_at_fork(after_in_child=_clean_up)


def _clean_up() -> None:
    cleanups = list(_cleanups.items())
    _cleanups.clear()
    for owner, cleanup in cleanups:
        cleanup(owner)
