"""Wires in memory, on which a test decides where the bytes are split."""

import math

from msgxfer.codec.plans import PlanReader
from msgxfer.protocol.channel import ChannelContext
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.session import Session
from msgxfer.protocol.wire import READ_LIMIT, StreamEnded


class Pipe:
    """One direction. Bytes are `in_flight` until `deliver` makes them `readable`."""

    def __init__(self, capacity=math.inf):
        self.capacity = capacity
        self.allowance = math.inf
        """The most that one write may take."""
        self.in_flight = bytearray()
        self.readable = bytearray()
        self.ended = False

    def room(self):
        return min(self.allowance, self.capacity - len(self.in_flight) - len(self.readable))

    def deliver(self, count=math.inf):
        count = min(count, len(self.in_flight))
        self.readable += self.in_flight[:count]
        del self.in_flight[:count]
        return count > 0


class MemoryWire:
    def __init__(self, outward=None, inward=None):
        self.outward = outward or Pipe()
        self.inward = inward or Pipe()
        self.written = 0

    def write(self, buffers):
        room = 0 if self.inward.ended else self.outward.room()
        count = 0
        for buffer in buffers:
            piece = buffer[: min(len(buffer), room - count)]
            self.outward.in_flight += piece
            count += len(piece)
        self.written += count
        return count

    def read(self, count):
        assert count <= READ_LIMIT
        return self._take(count) if self._has(count) else None

    def read_into(self, place, start, stop):
        assert 0 <= start < stop <= len(place)
        data = self._take(stop - start) if self._has(1) else b""
        place[start : start + len(data)] = data
        return len(data)

    def spin(self, reading, writing, seconds):
        return self.inward.deliver(1000) if reading else self.outward.room() > 0

    def _has(self, count):
        if len(self.inward.readable) >= count:
            return True
        if self.inward.ended and not self.inward.in_flight:
            raise StreamEnded("the other end is gone")
        return False

    def _take(self, count):
        data = bytes(self.inward.readable[:count])
        del self.inward.readable[:count]
        return data


def make_session(wire, window, peer_window, retry=lambda: None, channels=lambda _: [], **options):
    context = ChannelContext("the peer", frozenset(), None, Controls(), retry)
    return Session(
        wire,
        PlanReader(),
        context,
        channels(context),
        max_buffered=window,
        peer_max_buffered=peer_window,
        **{"max_message_size": 2**30} | options,
    )
