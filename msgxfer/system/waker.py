"""A descriptor by which one thread ends another's poll."""

import socket
from functools import partial

from msgxfer.system import forks


class Waker:
    def __init__(self) -> None:
        self._bell, self._button = map(forks.private, socket.socketpair())
        self.descriptor = self._bell.fileno()
        # Raises OSError. It runs no Python code, and so no signal handler.
        self.press = partial(self._button.send, b"\0", socket.MSG_NOSIGNAL)

    def ring(self) -> None:
        try:
            self.press()
        except OSError:  # It is ringing already, or closed.
            return

    def clear(self) -> None:
        try:
            self._bell.recv(4096)
        except OSError:
            return

    def close(self) -> None:
        self._button.close()
        self._bell.close()
