"""What the copies of a pipe's ends know of each other without reading the ring.

An end's descriptor has to be readable just while a message waits or the other end has gone. The
ring's doorbell won't do, since it also rings for credit and for room. So there is a second socket,
and a count of the messages that are pending. The sender writes a byte when it raises the count
from 0, and the receiver removes one when it brings the count back to 0. The receiver puts that off
until somebody looks, so a pipe that nobody polls costs no system calls.
"""

import os
import socket

from msgxfer.transports.shm import stream

if stream.UNAVAILABLE is None:
    from msgxfer.transports.shm._counters import Counters

# Each end has these counters. The first two are of the messages that are on their way to it.
_PENDING = 0
_WITHDRAWN = 1
_OWNER = 2
_CLOSES = 3
_PER_END = 4


class Status:
    def __init__(self, sock: socket.socket, memory: int | None, side: int) -> None:
        """A copy of an end that already has an owner comes without `memory`."""
        self.socket = sock
        self._counters = None if memory is None else Counters(memory)
        self._ours, self._theirs = side * _PER_END, (1 - side) * _PER_END
        self._announced = self._settled = self._closes_seen = 0

    def claim(self) -> bool:
        counters = self._counters
        return counters is not None and not counters.claim(self._ours + _OWNER, os.getpid())

    def give_up_claim(self) -> None:
        assert self._counters is not None
        self._counters.add(self._ours + _OWNER, -os.getpid())

    def is_claimed(self) -> bool:
        return self._counters is None or self._counters.load(self._ours + _OWNER) != 0

    def announce(self) -> None:
        """Call before any of the message is written."""
        if self._counters is None:
            return
        self._announced += 1
        if not self._counters.add(self._theirs + _PENDING, 1):
            try:  # noqa: SIM105, since Python code here would be a place for Ctrl-C to land
                self.socket.send(b"\0", socket.MSG_NOSIGNAL)
            except OSError:
                pass

    def withdraw_all_but(self, sent: int) -> None:
        if self._counters is not None and self._announced > sent:
            self._counters.add(self._theirs + _WITHDRAWN, self._announced - sent)
            self._announced = sent

    def settle(self, taken: int) -> bool:
        """Account for all the messages taken so far, and return whether more are pending."""
        if self._counters is None:
            return False
        gone = taken + self._counters.load(self._ours + _WITHDRAWN) - self._settled
        if gone <= 0:
            return self._counters.load(self._ours + _PENDING) > 0
        self._settled += gone
        if self._counters.add(self._ours + _PENDING, -gone) > gone:
            return True
        try:  # noqa: SIM105
            self.socket.recv(1)
        except OSError:
            pass
        return False

    def has_seen_close(self) -> bool:
        """Whether a copy of the other end has been closed since this was last asked."""
        if self._counters is None:
            return False
        before, self._closes_seen = self._closes_seen, self._counters.load(self._theirs + _CLOSES)
        return before != self._closes_seen

    def close(self) -> None:
        self.socket.close()
        if self._counters is not None:
            self._counters.add(self._ours + _CLOSES, 1)
        self._counters = None
