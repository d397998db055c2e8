"""Turns messages into records, and puts them on the wire."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from msgxfer.packing import Packer
from msgxfer.payload import Source
from msgxfer.protocol import records
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.lane import LANE_FROM_BYTES, LaneSender, chunk_limit
from msgxfer.protocol.loans import LEND_FROM_BYTES, Lender
from msgxfer.protocol.moves import Courier, Move
from msgxfer.protocol.outbox import Outbox, Outgoing
from msgxfer.protocol.wire import Contiguous, Wire
from msgxfer.transfer import queue_piece

# Well under the kernel's limit on the buffers of one sendmsg.
_CHUNK_BUFFERS = 256

_pack_prefix = records.PREFIX.pack


class Writer:
    """One message is under way at a time. Control records go between its chunks."""

    def __init__(
        self,
        wire: Wire,
        outbox: Outbox,
        controls: Controls,
        retry: Callable[[], None],
        chunk_bytes: int,
    ) -> None:
        self.current: Outgoing | None = None
        self.backlog: list[Contiguous] = []
        self.stalled = False
        self.messages_sent = 0
        self.bytes_sent = 0
        self.bytes_moved = 0
        # Where the last whole message ends, in the wire's count.
        self.promised = 0
        self.lane: LaneSender | None = None
        self.lender: Lender | None = None
        self.courier: Courier | None = None
        self._wire = wire
        self._write = wire.write
        self._packer = Packer(sys.maxsize)
        self._outbox = outbox
        self._controls = controls
        self._retry = retry
        self._chunk_bytes = chunk_bytes
        self._parts: deque[memoryview | Source] = deque()
        self._unqueued = 0
        self._moved = 0
        # Whether the current message's payload takes the lane, and is yet to be committed.
        self._by_lane = False

    def send_at_once(self, tag: bytes, header: bytes, parts: list[Any], nbytes: int) -> int:
        """Write a one-record message if nothing is ahead of it.

        Returns how many of its bytes remain: 0 if it has left, and -1 if it hasn't begun.
        Otherwise the caller must hand the message to `continue_with`.
        """
        outbox = self._outbox
        size = len(header) + nbytes
        cost = records.cost_of(size)
        if size > self._chunk_bytes or cost > outbox.credit or outbox.queues or not self.idle():
            return -1
        if len(parts) > _CHUNK_BUFFERS or (self.lane is not None and nbytes >= LANE_FROM_BYTES):
            return -1
        for part in parts:
            if type(part) is not bytes and type(part) is not memoryview:
                return -1
        outbox.credit -= cost
        lead = records.message_start(self._packer, tag, header, nbytes)
        buffers: list[Contiguous] = [lead, *parts]
        count = self._write(buffers)
        remaining = len(lead) + nbytes - count
        if remaining:
            self.backlog = _after(buffers, count)
        else:
            self._count_sent(nbytes)
        return remaining

    def continue_with(self, outgoing: Outgoing) -> None:
        self.current = outgoing
        self._unqueued = 0

    def progress(self) -> int:
        """A number that grows as messages go out, and not for control records alone."""
        queued = 0 if self.current is None else self.current.nbytes - self._unqueued + 1
        if self.lender is not None and self.lender.loan is not None:
            queued += self.lender.loan.moved
        return self.messages_sent + self.bytes_sent + queued

    def idle(self) -> bool:
        return self.current is None and not self.backlog and not self._controls.pending

    def has_work(self) -> bool:
        """Whether `step` could do something that isn't waiting for room on the wire."""
        if self.backlog:
            return False
        if self._controls.pending:
            return True
        return bool(self._outbox.candidates) if self.current is None else not self.stalled

    def step(self) -> bool:
        """Write up to one record, and return whether anything changed."""
        fresh = not self.backlog
        if fresh:
            if not self.has_work():
                return False
            self._queue_record()
        count = self._wire.write(self.backlog) if self.backlog else 0
        if count:
            self.backlog = _after(self.backlog, count)
        outgoing = self.current
        if outgoing is not None and not self.backlog and self.in_last_record():
            self.current = None
            self._parts.clear()
            self._count_sent(outgoing.nbytes)
            outgoing.finish(None)
        return fresh or count > 0

    def in_last_record(self) -> bool:
        return not (self._unqueued or self._by_lane)

    def on_loan_answer(self, number: int, was_taken: bool) -> None:
        assert self.lender is not None
        self.stalled = False
        if size := self.lender.on_answer(number, was_taken):
            part = self._parts[0]
            assert isinstance(part, memoryview)
            self._parts[0] = part[size:]
            self._unqueued -= size

    def give_up(self, error: BaseException | None) -> None:
        """Stop reading the current message's memory: it arrives whole, or is withdrawn."""
        outgoing = self.current
        assert outgoing is not None
        if self.backlog:
            self.backlog = [b"".join(self.backlog)]
        if not self.in_last_record():
            self._controls.add(records.WITHDRAW)
        else:
            self._count_whole(outgoing.nbytes)
        self._forget(outgoing, error)

    def end(self, error: BaseException) -> None:
        self.backlog = []
        self._controls.take()
        if self.current is not None:
            self._forget(self.current, error)

    def _forget(self, outgoing: Outgoing, error: BaseException | None) -> None:
        if self.lender is not None:
            self.lender.recall()
        self.current = None
        self.stalled = self._by_lane = False
        self._moved = 0
        self._parts.clear()
        outgoing.finish(error)

    def _count_sent(self, nbytes: int) -> None:
        self._count_whole(nbytes)
        self.promised = self._wire.written

    def _count_whole(self, nbytes: int) -> None:
        self.messages_sent += 1
        self.bytes_sent += nbytes
        self.bytes_moved += self._moved
        self._moved = 0

    def _queue_record(self) -> None:
        if self._controls.pending:
            data = self._controls.take()
            if data:
                self.backlog = [data]
        elif self.current is not None:
            if self._by_lane and self._unqueued <= self.current.nbytes:
                self._queue_lane_record(self.current)
                return
            if self.lender is not None and self._waits_for_loan(self.lender):
                self.stalled = True
                return
            size = self._queue_body(self._room_on_wire(self.current))
            if size:
                self.backlog.insert(0, _pack_prefix(records.CHUNK, 0, size, 0, 0))
        else:
            outgoing = self._outbox.begin_next()
            if outgoing is not None:
                self._queue_first_record(outgoing)

    def _queue_first_record(self, outgoing: Outgoing) -> None:
        tag, header = outgoing.tag, outgoing.header
        lead, nbytes = b"", outgoing.nbytes
        if outgoing.move is not None:
            lead, nbytes = self._hand_over(outgoing, outgoing.move)
        if self.lender is not None:
            self.lender.is_willing = True
        self.current = outgoing
        self._parts.append(memoryview(header))
        self._parts.extend(outgoing.parts)
        self._unqueued = len(header) + nbytes
        self._by_lane = self.lane is not None and outgoing.nbytes >= LANE_FROM_BYTES
        size = self._queue_body(self._room_on_wire(outgoing) - len(lead))
        prefix = _pack_prefix(records.MESSAGE, len(tag), size, len(header), nbytes)
        self.backlog.insert(0, lead + prefix + tag)

    def _hand_over(self, outgoing: Outgoing, move: Move) -> tuple[bytes, int]:
        """Return the record that goes before the message, and how much payload is left."""
        assert self.courier is not None
        is_moved = self.courier.give(move.segments)
        outgoing.set_parts(move.parts(is_moved=is_moved))
        if is_moved:
            self._moved = move.nbytes
            return move.record(), outgoing.nbytes - move.nbytes
        size = len(outgoing.header) + outgoing.nbytes
        self._outbox.credit += outgoing.cost - records.cost_of(size)
        return b"", outgoing.nbytes

    def _waits_for_loan(self, lender: Lender) -> bool:
        """Lend the next part if it is worth it, and return whether a loan is out."""
        assert self.current is not None
        part = self._parts[0]
        if (
            lender.loan is None
            and lender.is_willing
            and isinstance(part, memoryview)
            and len(part) >= LEND_FROM_BYTES
            and self._unqueued <= self.current.nbytes  # The header has gone.
            and (record := lender.lend(part[:-1]))
        ):
            self.backlog = [record]
        return lender.loan is not None

    def _room_on_wire(self, outgoing: Outgoing) -> int:
        if self._by_lane:
            return min(self._chunk_bytes, self._unqueued - outgoing.nbytes)
        return self._chunk_bytes

    def _queue_lane_record(self, outgoing: Outgoing) -> None:
        lane = self.lane
        assert lane is not None
        if self._unqueued and lane.has_room():
            size = self._send_by_lane(lane, chunk_limit(outgoing.nbytes))
            if size:
                self.backlog = [records.control(records.LANE_CHUNK, b"", size)]
        elif not self._unqueued and lane.is_drained():
            self.backlog = [records.control(records.LANE_COMMIT)]
            self._by_lane = False
            lane.nbytes += outgoing.nbytes
        else:
            self.stalled = True

    def _send_by_lane(self, lane: LaneSender, limit: int) -> int:
        """Return the size of the chunk that went, or 0 if a source had to be seen to first."""
        part = self._parts[0]
        size = 0
        if isinstance(part, memoryview):
            size = self._queue_body(limit)
            lane.send(self.backlog, size)
        elif lane.takes_from_device(part):
            try:
                size = lane.send_from_device(part)
                self._unqueued -= size
                self.stalled = not size
            except Exception as error:
                self.give_up(error)
        else:
            self._read_source()
        return size

    def _queue_body(self, limit: int) -> int:
        parts = self._parts
        size = 0
        while self._unqueued and size < limit and len(self.backlog) < _CHUNK_BUFFERS:
            part = parts[0]
            if not isinstance(part, memoryview):
                # Reading a source again may overwrite the piece that this record holds.
                if size or not self._read_source():
                    break
                continue
            room = limit - size
            if len(part) > room:
                parts[0] = part[room:]
                part = part[:room]
            else:
                parts.popleft()
            self.backlog.append(part)
            size += len(part)
            self._unqueued -= len(part)
        return size

    def _read_source(self) -> bool:
        source = self._parts[0]
        assert not isinstance(source, memoryview)
        try:
            piece = source.read()
            if piece is None:
                source.notify(self._retry)
                self.stalled = True
                return False
        except Exception as error:
            self.give_up(error)
            return False
        queue_piece(self._parts, source, piece)
        return True


def _after(buffers: list[Contiguous], count: int) -> list[Contiguous]:
    """What is left of `buffers` without their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [memoryview(buffer)[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []
