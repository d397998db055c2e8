"""Lets the kernel pack a burst of small messages into few TCP segments.

A segment costs several times what the rest of a send does. Bytes can't wait in this process, since
a send that returns has left it. So Nagle's algorithm is switched on for the length of a burst.
The end of a burst can then be a round trip late, so that is done only where one is short.
"""

import socket

from msgxfer.transports.tcp import IS_LINUX, TCP_QUICKACK

_BURST_WRITES = 16
# Right after another. A loop that has many senders gives each too short a turn for more. With
# fewer, a reply in the middle could keep the reader from seeing a burst on either side of it.
_NEXT_BURST_WRITES = 5
_SMALL_BYTES = 8192
_LONGEST_ROUND_TRIP = 1e-3
# About three messages.
_BURST_READS = 6


class Bursts:
    def __init__(self, sock: socket.socket, round_trip: float) -> None:
        self._is_near = round_trip < _LONGEST_ROUND_TRIP
        self._socket = sock
        self._writes = 0
        self._enough = _BURST_WRITES
        self._reads = 0
        self._owes_ack = self._has_written_in_burst = False

    def wrote(self, count: int) -> None:
        if self._reads:
            self._has_written_in_burst = self._reads >= _BURST_READS
        self._reads = 0
        self._owes_ack = False
        if count > _SMALL_BYTES or not self._is_near:
            self.end()
            return
        self._writes += 1
        if self._writes == self._enough:
            self._set(socket.TCP_NODELAY, 0)

    def read(self) -> None:
        # An exchange is no burst, even if each reply is there before it is looked for.
        self.end()
        self._reads += 1
        self._owes_ack = self._has_written_in_burst or self._reads >= _BURST_READS

    def starved(self) -> None:
        """There is nothing to read, so this side is about to wait for the other."""
        self.end()
        if self._owes_ack and IS_LINUX:
            # A peer that has gone on to compute holds the end of its burst until this arrives.
            self._owes_ack = False
            self._set(TCP_QUICKACK, 1)

    def end(self) -> None:
        """Send what the kernel is holding back."""
        if self._writes >= self._enough:
            self._set(socket.TCP_NODELAY, 1)
            self._enough = _NEXT_BURST_WRITES
        elif self._writes:
            self._enough = _BURST_WRITES
        self._writes = 0

    def _set(self, option: int, value: int) -> None:
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
        except OSError:
            return
