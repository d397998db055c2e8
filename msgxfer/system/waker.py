"""A descriptor by which one thread ends another's poll."""

import contextlib
import socket

from msgxfer.system import forks


class Waker:
    def __init__(self) -> None:
        self._bell, self._button = map(forks.private, socket.socketpair())
        self.descriptor = self._bell.fileno()

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._button.send(b"\0", socket.MSG_NOSIGNAL)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.recv(4096)

    def close(self) -> None:
        self._button.close()
        self._bell.close()
