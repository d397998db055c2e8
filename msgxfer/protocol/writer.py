"""Turns messages into records, and puts them on the wire."""

import sys
from collections.abc import Callable
from typing import Any

from msgxfer.protocol import records
from msgxfer.protocol.call_tags import NO_LABEL, as_large, is_free, is_request, labelled
from msgxfer.protocol.channel import Channel
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.outbox import Outbox
from msgxfer.protocol.outgoing import SMALL_BYTES, Outgoing
from msgxfer.protocol.wire import CHUNK_BYTES, MAX_BUFFERS, Contiguous, Wire
from msgxfer.sink import SharedFrames
from msgxfer.system.packing import Packer

_pack_prefix = records.PREFIX.pack
# A wire that says it has room takes a record of about this size whole.
_SURE_BYTES = 2048
# Nested messages get a chunk's worth between two chunks, and each counts for at least this.
_LEAST_NESTED_BYTES = 16384


class Writer:
    """Control records go between a message's chunks, and so do small messages, one at a time.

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
        # Begun inside `current`, which it outlasts if that is withdrawn. It has no channel's help.
        self.nested: Outgoing | None = None
        # What the wire has yet to take of the record being written.
        self.backlog: list[Contiguous] = []
        self.messages_sent = 0
        self.bytes_sent = 0
        # Where the last whole message ends, in the wire's count.
        self.promised = 0
        # Whose record the backlog is.
        self._owner: Outgoing | None = None
        self._holds_last_record = False
        self._nested_bytes = 0
        self._wire = wire
        self._write = wire.write
        self._channels = channels
        self.channels_from = min([Channel.takes_from] + [each.takes_from for each in channels])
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
        label: int = NO_LABEL,
    ) -> Outgoing | None:
        """Start a send, and return it unless it has left already."""
        size = len(header) + nbytes
        cost = records.cost_of(size)
        outbox = self._outbox
        if is_free(tag, label):
            cost = 0
        elif size > SMALL_BYTES and is_request(tag):
            tag = as_large(tag)
        is_next = cost <= outbox.credit and not outbox.queues.by_tag and self.idle()
        if is_next and is_revocable:
            is_next = size <= _SURE_BYTES and self._has_room()
        if not (is_next and shared is None and self._fits_a_record(parts, size, nbytes)):
            outgoing = Outgoing(tag, label, header, parts, nbytes, shared)
            outgoing.is_revocable = is_revocable
            return self._queue(outgoing)
        outbox.credit -= cost
        full_tag = tag if label < 0 else labelled(tag, label)
        lead = records.message_start(self._packer, full_tag, header, nbytes)
        buffers: list[Contiguous] = [lead, *parts]
        count = self._write(buffers)
        if count == len(lead) + nbytes:
            self._count_whole(nbytes)
            self.promised = self._wire.written
            return None
        self.backlog = _after(buffers, count)
        outgoing = self.current = self._owner = Outgoing(tag, label, header, [], nbytes, None)
        outgoing.left, outgoing.is_revocable = 0, is_revocable
        return outgoing

    def cancel(self, outgoing: Outgoing) -> None:
        if outgoing is self.current or outgoing is self.nested:
            self.give_up(outgoing, None)
        elif not outgoing.done:
            self._outbox.drop(outgoing, None)

    def replace_unsent(self, outgoing: Outgoing, replacement: Callable[[Any], Any]) -> None:
        """Swap each piece of the message that is yet to be written. No channel may have any."""
        outgoing.parts.replace(replacement)
        if outgoing is self._owner:
            self.backlog = [replacement(piece) for piece in self.backlog]

    def is_committed(self, outgoing: Outgoing) -> bool:
        """Whether it is under way, and would arrive whole even if it were given up."""
        return self._owner is outgoing and outgoing.is_all_queued() and not self._holds_last_record

    def under_way(self) -> list[Outgoing]:
        return [each for each in (self.current, self.nested) if each is not None]

    def progress(self) -> int:
        """A number that grows as messages go out, and not for control records alone."""
        queued = sum([each.nbytes - each.left + 1 for each in self.under_way()])
        queued += sum([channel.progress() for channel in self._channels])
        return self.messages_sent + self.bytes_sent + queued

    def idle(self) -> bool:
        is_between = self.current is None and self.nested is None
        return is_between and not self.backlog and not self._controls.pending

    def has_work(self) -> bool:
        """Whether `step` could do something that isn't waiting for room on the wire."""
        if self.backlog:
            return False
        if self._controls.pending:
            return True
        if self.nested is not None:
            return not self.nested.stalled
        if self.current is None:
            return bool(self._outbox.small_candidates or self._outbox.large_candidates)
        return not self.current.stalled or bool(self._outbox.small_candidates)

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
        outgoing = self._owner
        if outgoing is not None and not self.backlog and outgoing.is_all_queued():
            self._count_outgoing(outgoing)
            self.promised = self._wire.written
            self._vacate(outgoing)
            outgoing.finish(None)
        return fresh or count > 0

    def give_up(self, outgoing: Outgoing, error: BaseException | None) -> None:
        """Stop reading the memory of a message under way: it arrives whole, or is withdrawn."""
        if self.is_committed(outgoing):
            self._count_outgoing(outgoing)
        else:
            is_nested = outgoing is self.nested
            self._controls.add(records.WITHDRAW_NESTED if is_nested else records.WITHDRAW)
        if outgoing is self._owner:
            if self._holds_last_record:
                self.backlog, self._holds_last_record = [], False
            if self.backlog:
                self.backlog = [b"".join(self.backlog)]
        self._forget(outgoing, error)

    def end(self, make_error: Callable[[], BaseException]) -> None:
        self.backlog, self._holds_last_record = [], False
        self._controls.take()
        for outgoing in self.under_way():
            self._forget(outgoing, make_error())

    def _has_room(self) -> bool:
        return self._wire.spin(False, True, 0.0)

    def _fits_a_record(self, parts: list[Any], size: int, nbytes: int) -> bool:
        if size > self._chunk_bytes or nbytes >= self.channels_from or len(parts) > MAX_BUFFERS:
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
        if outgoing is self.current:
            for channel in self._channels:
                channel.stop_send(outgoing)
        self._vacate(outgoing)
        outgoing.finish(error)

    def _vacate(self, outgoing: Outgoing) -> None:
        if outgoing is self._owner:
            self._owner = None
        if outgoing is self.nested:
            self.nested = None
        else:
            self.current = None
            self._outbox.resume()

    def _count_outgoing(self, outgoing: Outgoing) -> None:
        outgoing.has_left = True
        self._count_whole(outgoing.nbytes)
        if outgoing.on_whole is not None:
            outgoing.on_whole()
        if outgoing.shared is not None:
            outgoing.shared.channel.nbytes += outgoing.shared.nbytes

    def _count_whole(self, nbytes: int) -> None:
        self.messages_sent += 1
        self.bytes_sent += nbytes

    def _queue_record(self) -> None:
        self._owner = None
        outer = self.current
        if self._controls.pending:
            if data := self._controls.take():
                self.backlog = [data]
        elif self.nested is not None:
            self._queue_next_record(self.nested)
        elif outer is not None and not self._is_nesting_due(outer):
            self._nested_bytes = 0
            self._queue_next_record(outer)
        elif (outgoing := self._outbox.begin_next(outer)) is not None:
            self._queue_first_record(outgoing)

    def _is_nesting_due(self, outer: Outgoing) -> bool:
        if not self._outbox.small_candidates:
            return False
        return outer.stalled or self._nested_bytes < self._chunk_bytes

    def _queue_first_record(self, outgoing: Outgoing) -> None:
        self._owner = outgoing
        if self.current is None:
            self.current, self._nested_bytes = outgoing, 0
        else:
            self.nested = outgoing
            self._nested_bytes += max(outgoing.left, _LEAST_NESTED_BYTES)
        if outgoing is self.current or outgoing.shared is not None:
            charged = outgoing.cost
            for channel in self._channels:
                channel.begin_send(outgoing, self.backlog)
            self._outbox.credit += charged - outgoing.cost
        pieces, size = self._take(outgoing, self._chunk_bytes - sum(map(len, self.backlog)))
        tag = labelled(outgoing.tag, outgoing.label)
        sizes = len(tag), size, len(outgoing.header), outgoing.payload_size
        self.backlog += [_pack_prefix(records.MESSAGE, *sizes) + tag, *pieces]

    def _queue_next_record(self, outgoing: Outgoing) -> None:
        self._owner = outgoing
        try:
            if outgoing.check_memory is not None:
                outgoing.check_memory()
        except Exception as error:
            self._owner = None
            self.give_up(outgoing, error)
            return
        if not self._leave_to_channel(outgoing):
            pieces, size = self._take(outgoing, self._chunk_bytes)
            if size:
                self.backlog = [_pack_prefix(records.CHUNK, 0, size, 0, 0), *pieces]
        if outgoing.failure is not None:
            self.give_up(outgoing, outgoing.failure)
        else:
            self._holds_last_record = outgoing.is_revocable and outgoing.is_all_queued()

    def _leave_to_channel(self, outgoing: Outgoing) -> bool:
        if outgoing is self.current and not outgoing.header_left():
            for channel in self._channels:
                if channel.send_next(outgoing, self.backlog):
                    return True
        return False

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
