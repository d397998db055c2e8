"""Turns messages into records, and puts them on the wire."""

import sys
from collections.abc import Callable
from typing import Any

from msgxfer.payload import SharedFrames
from msgxfer.protocol import records
from msgxfer.protocol.channel import Channel
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.outbox import Outbox
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.wire import CHUNK_BYTES, MAX_BUFFERS, Contiguous, Wire
from msgxfer.system.packing import Packer

_pack_prefix = records.PREFIX.pack
# A wire that says it has room takes a record of about this size whole.
_SURE_BYTES = 2048


class Writer:
    """One message is under way at a time. Control records go between its chunks.

    A message can't be withdrawn once its last record has begun. So the last record of a revocable
    one is tiny, and is held back until the wire has room for it.
    """

    def __init__(
        self,
        wire: Wire,
        channels: list[Channel],
        outbox: Outbox,
        controls: Controls,
        retry: Callable[[], None],
        chunk_bytes: int,
    ) -> None:
        self.current: Outgoing | None = None
        # What the wire has yet to take of the record being written.
        self.backlog: list[Contiguous] = []
        self.messages_sent = 0
        self.bytes_sent = 0
        # Where the last whole message ends, in the wire's count.
        self.promised = 0
        self._holds_last_record = False
        self._wire = wire
        self._write = wire.write
        self._channels = channels
        self._channels_from = min([Channel.takes_from] + [each.takes_from for each in channels])
        self._packer = Packer(sys.maxsize)
        self._outbox = outbox
        self._controls = controls
        self._retry = retry
        self._chunk_bytes = chunk_bytes

    def send(
        self,
        tag: bytes,
        header: bytes,
        parts: list[Any],
        nbytes: int,
        shared: SharedFrames | None,
        is_revocable: bool = False,
    ) -> Outgoing | None:
        """Start a send, and return it unless it has left already."""
        size = len(header) + nbytes
        cost = records.cost_of(size)
        outbox = self._outbox
        is_next = cost <= outbox.credit and not outbox.queues.by_tag and self.idle()
        if is_next and is_revocable:
            is_next = size <= _SURE_BYTES and self._has_room()
        if not (is_next and shared is None and self._fits_a_record(parts, size, nbytes)):
            outgoing = Outgoing(tag, header, parts, nbytes, shared)
            outgoing.is_revocable = is_revocable
            return self._queue(outgoing)
        outbox.credit -= cost
        lead = records.message_start(self._packer, tag, header, nbytes)
        buffers: list[Contiguous] = [lead, *parts]
        count = self._write(buffers)
        if count == len(lead) + nbytes:
            self._count_whole(nbytes)
            self.promised = self._wire.written
            return None
        self.backlog = _after(buffers, count)
        outgoing = self.current = Outgoing(tag, header, [], nbytes, None)
        outgoing.left = 0
        return outgoing

    def cancel(self, outgoing: Outgoing) -> None:
        if self.current is outgoing:
            self.give_up(outgoing, None)
        elif not outgoing.done:
            self._outbox.drop(outgoing, None)

    def is_committed(self, outgoing: Outgoing) -> bool:
        """Whether it is under way, and would arrive whole even if it were given up."""
        return self.current is outgoing and outgoing.is_all_queued() and not self._holds_last_record

    def progress(self) -> int:
        """A number that grows as messages go out, and not for control records alone."""
        queued = 0 if self.current is None else self.current.nbytes - self.current.left + 1
        queued += sum([channel.progress() for channel in self._channels])
        return self.messages_sent + self.bytes_sent + queued

    def idle(self) -> bool:
        return self.current is None and not self.backlog and not self._controls.pending

    def has_work(self) -> bool:
        """Whether `step` could do something that isn't waiting for room on the wire."""
        if self.backlog:
            return False
        if self._controls.pending:
            return True
        return bool(self._outbox.candidates) if self.current is None else not self.current.stalled

    def step(self) -> bool:
        """Write up to one record, and return whether anything changed."""
        fresh = not self.backlog
        if fresh:
            if not self.has_work():
                return False
            self._queue_record()
        if self._holds_last_record:
            if not self._has_room():
                return fresh
            self._holds_last_record = False
        count = self._wire.write(self.backlog) if self.backlog else 0
        if count:
            self.backlog = _after(self.backlog, count)
        outgoing = self.current
        if outgoing is not None and not self.backlog and outgoing.is_all_queued():
            self.current = None
            self._count_outgoing(outgoing)
            self.promised = self._wire.written
            outgoing.finish(None)
        return fresh or count > 0

    def give_up(self, outgoing: Outgoing, error: BaseException | None) -> None:
        """Stop reading the current message's memory: it arrives whole, or is withdrawn."""
        is_committed = self.is_committed(outgoing)
        if self._holds_last_record:
            self.backlog, self._holds_last_record = [], False
        if self.backlog:
            self.backlog = [b"".join(self.backlog)]
        if is_committed:
            self._count_outgoing(outgoing)
        else:
            self._controls.add(records.WITHDRAW)
        self._forget(outgoing, error)

    def end(self, error: BaseException) -> None:
        self.backlog, self._holds_last_record = [], False
        self._controls.take()
        if self.current is not None:
            self._forget(self.current, error)

    def _has_room(self) -> bool:
        return self._wire.spin(False, True, 0.0)

    def _fits_a_record(self, parts: list[Any], size: int, nbytes: int) -> bool:
        if size > self._chunk_bytes or nbytes >= self._channels_from or len(parts) > MAX_BUFFERS:
            return False
        for part in parts:  # noqa: SIM110, since a generator costs as much as the write
            if type(part) is not bytes and type(part) is not memoryview:
                return False
        return True

    def _queue(self, outgoing: Outgoing) -> Outgoing | None:
        self._outbox.add(outgoing)
        if outgoing.shared is None:
            return outgoing
        # Waiting for a receive saves a copy, and here there is none to save.
        outgoing.may_overdraw = outgoing.payload_size <= CHUNK_BYTES
        self.step()
        return None if outgoing.done and outgoing.error is None else outgoing

    def _forget(self, outgoing: Outgoing, error: BaseException | None) -> None:
        for channel in self._channels:
            channel.stop_send(outgoing)
        self.current = None
        outgoing.finish(error)

    def _count_outgoing(self, outgoing: Outgoing) -> None:
        self._count_whole(outgoing.nbytes)
        if outgoing.shared is not None:
            outgoing.shared.channel.nbytes += outgoing.shared.nbytes

    def _count_whole(self, nbytes: int) -> None:
        self.messages_sent += 1
        self.bytes_sent += nbytes

    def _queue_record(self) -> None:
        outgoing = self.current
        if self._controls.pending:
            if data := self._controls.take():
                self.backlog = [data]
        elif outgoing is not None:
            self._queue_next_record(outgoing)
            if outgoing.failure is not None:
                self.give_up(outgoing, outgoing.failure)
            else:
                self._holds_last_record = outgoing.is_revocable and outgoing.is_all_queued()
        elif (outgoing := self._outbox.begin_next()) is not None:
            self._queue_first_record(outgoing)

    def _queue_first_record(self, outgoing: Outgoing) -> None:
        self.current = outgoing
        charged = outgoing.cost
        for channel in self._channels:
            channel.begin_send(outgoing, self.backlog)
        self._outbox.credit += charged - outgoing.cost
        pieces, size = self._take(outgoing, self._chunk_bytes - sum(map(len, self.backlog)))
        sizes = len(outgoing.tag), size, len(outgoing.header), outgoing.payload_size
        self.backlog += [_pack_prefix(records.MESSAGE, *sizes) + outgoing.tag, *pieces]

    def _queue_next_record(self, outgoing: Outgoing) -> None:
        if not outgoing.header_left():
            for channel in self._channels:
                if channel.send_next(outgoing, self.backlog):
                    return
        pieces, size = self._take(outgoing, self._chunk_bytes)
        if size:
            self.backlog = [_pack_prefix(records.CHUNK, 0, size, 0, 0), *pieces]

    def _take(self, outgoing: Outgoing, limit: int) -> tuple[list[Contiguous], int]:
        before = outgoing.left
        room = min(limit, outgoing.header_left()) if outgoing.is_in_channel else limit
        if outgoing.is_revocable and before > 1:
            room = min(room, before - 1)
        return outgoing.take(room, self._retry), before - outgoing.left


def _after(buffers: list[Contiguous], count: int) -> list[Contiguous]:
    """What is left of `buffers` without their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [memoryview(buffer)[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []
