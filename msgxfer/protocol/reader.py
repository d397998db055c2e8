"""Reads records off the wire, checks them, and gives each to what it is for."""

from collections.abc import Callable

from msgxfer.errors import ProtocolError
from msgxfer.options import MAX_SIZE
from msgxfer.payload import MAX_HEADER_BYTES
from msgxfer.protocol import records
from msgxfer.protocol.call_tags import (
    LABEL_BYTES,
    MAX_CALL_TAG_BYTES,
    NO_LABEL,
    is_answer,
    is_call,
    is_free,
    is_large_request,
    users_tag,
)
from msgxfer.protocol.channel import Channel
from msgxfer.protocol.inbox import Inbox
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.records import (
    CHUNK,
    MAX_BODY_BYTES,
    MESSAGE,
    OFFER,
    PREFIX_BYTES,
    WITHDRAW,
    WITHDRAW_NESTED,
    check_prefix,
)
from msgxfer.protocol.requests import Requests
from msgxfer.protocol.wire import READ_LIMIT, Wire
from msgxfer.sink import Codec, Plan, SharedFrames, Sink, Target
from msgxfer.system.intrinsics import has_at
from msgxfer.system.packing import little_endian_at

# Bounds how long a peer that trickles bytes can hold up `read_for`.
_MOST_SPINS = 64


class Reader:
    def __init__(
        self,
        wire: Wire,
        channels: list[Channel],
        codec: Codec,
        inbox: Inbox,
        requests: Requests,
        max_message_size: int,
        on_control: Callable[[int, bytes, int], None],
        retry: Callable[[], None],
    ) -> None:
        self.current: Incoming | None = None
        # Begun inside `current`, which it outlasts if that is withdrawn.
        self.nested: Incoming | None = None
        # Of the message that began last, such as what `read_for` has returned.
        self.tag, self.label, self.count = b"", NO_LABEL, 0
        self._wire = wire
        self._read, self._read_into = wire.read, wire.read_into
        self._channels = channels
        self._owners = {kind: channel for channel in channels for kind in channel.kinds}
        kinds = records.KINDS | {kind: own.kinds[kind] for kind, own in self._owners.items()}
        self._fields = {kind: fields.value for kind, fields in kinds.items()}
        self._requests = requests
        self._codec = codec
        self._inbox = inbox
        self._max_message_size = max_message_size
        self._on_control = on_control
        self._retry = retry
        # What the next message leaves out.
        self._shared: SharedFrames | None = None
        # The record being read: its prefix, the tag and header bytes after that, its payload.
        self._has_prefix = False
        self._kind = self._tag_size = self._body_size = self._header_size = self._value = 0
        self._gathered = bytearray()
        self._payload_left = self._spins_left = 0

    def innermost(self) -> Incoming | None:
        """The message that a CHUNK continues."""
        return self.current if self.nested is None else self.nested

    def between_messages(self) -> bool:
        return self.innermost() is None and not self._has_prefix and self._shared is None

    def holds_whole_record(self) -> bool:
        """Whether `read_prefix` has left all of a record, so that no byte need follow it."""
        return self._has_prefix and not (self._tag_size or self._body_size)

    def is_stalled(self) -> bool:
        message = self.innermost()
        return message is not None and message.stalled

    def resume(self) -> None:
        for message in (self.current, self.nested):
            if message is not None:
                message.stalled = False

    def step(self) -> bool:
        """Read up to one record, and return whether anything changed."""
        for channel in self._channels:
            if channel.is_receiving and channel.receive(self.current):
                return True
        message = self.innermost()
        if message is not None and self._payload_left:
            return not message.stalled and self._read_payload(message)
        if not self.read_prefix():
            return False
        kind, tag_size, lead_size = self._kind, self._tag_size, self._body_size
        if kind == MESSAGE:
            if (data := self._read_if_short()) is not None:
                self._read_tag(data[:tag_size])
                self._queue_whole(self._plan_in(data), data)
                return True
            lead_size = min(lead_size, self._header_size)
        elif kind == CHUNK and message is not None:
            lead_size = min(lead_size, message.header_left)
        lead = self._gather(tag_size + lead_size)
        if lead is None:
            return False
        self._has_prefix = False
        tag, lead = lead[:tag_size], lead[tag_size:]
        if kind == MESSAGE:
            self._read_tag(tag)
            self._read_body(self._begin(), lead)
        elif kind == CHUNK and message is not None:
            self._read_body(message, lead)
        elif kind in (WITHDRAW, WITHDRAW_NESTED):
            self._withdraw(self.current if kind == WITHDRAW else self.nested)
        elif kind in self._owners:
            self._read_for_channel(self._owners[kind], lead)
        else:
            users_tag(tag)
            if kind == OFFER:
                self._read_offer(tag, self._value, lead)
            else:
                self._on_control(kind, tag, self._value)
        return True

    def read_for(self, tag: bytes | None, target: Target, patience: float) -> Sink | None:
        """Read the record whose prefix has come, for a receive that is first in line.

        A message that is whole at once needs no place in the inbox's queues then: its full sink is
        returned. A short one is in host memory, or a simple `out`. Anything else is left as `step`
        would leave it, and is no longer in `target`.
        """
        tag_size, nbytes = self._tag_size, self._value
        payload_at = tag_size + self._header_size
        if self._kind != MESSAGE or self._body_size != self._header_size + nbytes:
            return None
        data = self._read_if_short()
        is_whole = data is not None
        if data is None and (data := self._gather(payload_at)) is None:
            return None
        self._has_prefix = False
        inbox = self._inbox
        label_size = LABEL_BYTES if is_call(tag) else 0
        if tag is not None and tag_size == len(tag) + label_size and has_at(data, tag, 0):
            self.tag, is_wanted = tag, True
            self.label = _label_at(data, len(tag)) if label_size else NO_LABEL
        else:
            self._read_tag(data[:tag_size])
            if tag is None:
                is_wanted = self.label < 0 and inbox.is_first_in_line(self.tag)
            else:
                is_wanted = self.tag == tag
        plan = self._plan_in(data)
        has_simple_out = target.out is not None and target.is_simple
        if has_simple_out and not plan.fills_as_it_is(target):
            is_wanted = False  # The caller counts on meeting no uncompiled code here.
        if is_whole:
            if not is_wanted:
                self._queue_whole(plan, data)
                return None
            sink = plan.full_sink(data, payload_at, target if has_simple_out else None)
            self.count += 1
            cost = 0
            if not is_free(self.tag, self.label):
                cost = records.cost_of(self._body_size)
                inbox.admit(self.tag, cost)
            self._pass_through(nbytes, cost)
            return sink
        message = self._begin()
        message.set_plan(plan)
        self._payload_left = nbytes
        if is_wanted and plan.fits_host(target):
            message.direct_to(target)
            if message.is_for(target) and self._fill(message, patience):
                self._end(message)
                self._pass_through(plan.nbytes, message.cost)
                return message.sink
            # The inbox knows of no receive yet, so it can't be given the caller's memory.
            message.leave_out()
        self._arrive(message)
        return None

    def withdraw_all(self) -> None:
        self._payload_left = 0
        self._withdraw(self.nested)
        self._withdraw(self.current)

    def read_prefix(self) -> bool:
        """Whether the next record's prefix has come."""
        if self._has_prefix:
            return True
        raw = self._read(PREFIX_BYTES)
        if raw is None:
            return False
        self._parse_prefix(raw)
        kind, body_size = self._kind, self._body_size
        if self._tag_size > MAX_CALL_TAG_BYTES:
            raise ProtocolError(f"a record of kind {kind} has a tag of {self._tag_size} bytes")
        if kind == MESSAGE:
            self._check_message()
        else:
            fields = self._fields.get(kind, -1)
            check_prefix(kind, fields, self._tag_size, body_size, self._header_size, self._value)
            if kind == CHUNK:
                _under_way(self.innermost()).check_room(body_size)
            elif kind in (WITHDRAW, WITHDRAW_NESTED):
                _under_way(self.current if kind == WITHDRAW else self.nested)
        self._has_prefix = True
        return True

    def _parse_prefix(self, raw: bytes) -> None:
        value = little_endian_at(raw, 0, 8)
        self._kind, self._tag_size, self._body_size = (
            value & 0xFFFF,
            value >> 16 & 0xFFFF,
            value >> 32,
        )
        self._header_size = little_endian_at(raw, 8, 4)
        value = little_endian_at(raw, 12, 8)
        if value > MAX_SIZE:
            raise ProtocolError(f"a record has the impossible value {value}")
        self._value = value

    def _check_message(self) -> None:
        size = self._header_size + self._value
        if self.nested is not None or self._inbox.ended:
            raise ProtocolError("a message begins inside another, or after END")
        if not 0 < self._header_size <= MAX_HEADER_BYTES:
            raise ProtocolError(f"a message has a header of {self._header_size} bytes")
        if size > self._max_message_size:
            raise ProtocolError(f"a message of {size} bytes is over max_message_size")
        if self._shared is not None and self._shared.nbytes > self._max_message_size - size:
            raise ProtocolError("a moved message is over max_message_size")
        if self._body_size > min(size, MAX_BODY_BYTES):
            raise ProtocolError("a record is longer than its message, or than any record may be")

    def _gather(self, count: int) -> bytes | None:
        if count <= READ_LIMIT:
            return self._read(count) if count else b""
        gathered = self._gathered
        while len(gathered) < count:
            piece = self._read(min(count - len(gathered), READ_LIMIT))
            if piece is None:
                return None
            gathered += piece
        self._gathered = bytearray()
        return bytes(gathered)

    def _read_if_short(self) -> bytes | None:
        """The rest of a MESSAGE record in one step, if that is all of a short message."""
        size = self._tag_size + self._body_size
        if size > READ_LIMIT or self._body_size != self._header_size + self._value:
            return None
        data = self._read(size) if self._shared is None else None
        if data is not None:
            self._has_prefix = False
        return data

    def _plan_in(self, data: bytes) -> Plan:
        plan = self._codec.plan_in(data, self._tag_size, self._tag_size + self._header_size)
        return _checked(plan, self._value, self._shared)

    def _queue_whole(self, plan: Plan, data: bytes) -> None:
        message = self._begin()
        # A copy, so that a queued message doesn't hold its header twice.
        message.set_whole(plan.full_sink(data[self._tag_size + self._header_size :], 0, None))
        self._arrive(message)

    def _read_tag(self, tag: bytes) -> None:
        self.label = NO_LABEL
        if is_call(tag):
            end = len(tag) - LABEL_BYTES
            tag, self.label = tag[:end], _label_at(tag, end)
        users_tag(tag)
        self.tag = tag

    def _begin(self) -> Incoming:
        self.count += 1
        tag, outer = self.tag, self.current
        if outer is not None and outer.tag == tag:
            raise ProtocolError("a message begins inside another with the same tag")
        label, shared = self.label, self._shared
        message = Incoming(self.count, tag, label, self._header_size, self._value, shared)
        if is_free(tag, label):
            message.cost = 0
        else:
            message.is_credit_owed = self._inbox.admit(tag, message.cost)
        if outer is None:
            self.current = message
        else:
            self.nested = message
        self._shared = None
        return message

    def _pass_through(self, nbytes: int, cost: int) -> None:
        self._inbox.pass_through(nbytes, cost)
        if self.label >= 0 and not is_answer(self.tag):
            self._requests.open[self.label] = None

    def _arrive(self, message: Incoming) -> None:
        if message.label < 0:
            self._inbox.arrive(message)
        else:
            self._requests.arrive(message)
        self._complete_if_whole(message)

    def _withdraw(self, message: Incoming | None) -> None:
        if message is None:
            return
        if message is self.current:
            for channel in self._channels:
                channel.stop_receive(message)
        self._vacate(message)
        self._requests.withdraw(message)
        self._inbox.withdraw(message)

    def _read_body(self, message: Incoming, header_part: bytes) -> None:
        self._payload_left = self._body_size - len(header_part)
        if header_part and (header := message.add_to_header(header_part)) is not None:
            plan = self._codec.read_plan(header)
            message.set_plan(_checked(plan, message.payload_size, message.shared))
            self._arrive(message)
        if self._payload_left and not self._inbox.is_reading_paused():
            self._read_payload(message)

    def _fill(self, message: Incoming, patience: float) -> bool:
        """Read the rest of the record into a host sink, and return whether all of it came."""
        self._spins_left = _MOST_SPINS if patience else 0
        while self._payload_left and self._copy(message, patience):
            pass
        return not self._payload_left

    def _read_payload(self, message: Incoming) -> bool:
        if has_read := self._copy(message, 0.0):
            self._complete_if_whole(message)
        return has_read

    def _copy(self, message: Incoming, patience: float) -> bool:
        buffer = message.get_buffer(self._retry)
        if buffer is None:
            message.stalled = True
            return False
        stop = min(len(buffer), self._payload_left)
        count = self._read_into(buffer, 0, stop)
        while count < stop and patience and self._spins_left:
            self._spins_left -= 1
            if self._wire.spin(True, False, patience):
                count += self._read_into(buffer, count, stop)
            else:
                self._spins_left = 0
        if not count:
            return False
        message.advance(count)
        self._payload_left -= count
        return True

    def _complete_if_whole(self, message: Incoming) -> None:
        if not message.is_whole():
            return
        message.ensure_sink()
        self._end(message)
        if message.label < 0:
            self._inbox.complete(message)
            return
        if is_large_request(message.tag):
            self.count += 1
            message.number = self.count
        self._requests.complete(message)

    def _vacate(self, message: Incoming) -> None:
        if message is self.nested:
            self.nested = None
        else:
            self.current = None

    def _end(self, message: Incoming) -> None:
        self._vacate(message)
        if message.on_whole is not None:
            message.on_whole()
        if message.shared is not None:
            message.shared.channel.nbytes += message.shared.nbytes
            message.shared = None

    def _read_for_channel(self, channel: Channel, body: bytes) -> None:
        message = self.current
        shared = channel.on_record(self._kind, self._value, body, message)
        if shared is not None:
            if self.nested is not None or self._shared is not None:
                raise ProtocolError("shared frames were named inside a message, or twice")
            self._shared = shared
        elif message is not None:
            self._complete_if_whole(message)

    def _read_offer(self, tag: bytes, nbytes: int, body: bytes) -> None:
        if len(body) < records.OFFER_ID.size:
            raise ProtocolError("an OFFER record has no id")
        [number], header = records.OFFER_ID.unpack_from(body), body[records.OFFER_ID.size :]
        plan = self._codec.read_plan(header) if header else None
        if nbytes > self._max_message_size or (plan is not None and plan.nbytes != nbytes):
            raise ProtocolError(f"an OFFER record has the impossible size {nbytes}")
        self._inbox.on_offer(tag, number, nbytes, plan)


def _label_at(data: bytes, start: int) -> int:
    label = little_endian_at(data, start, LABEL_BYTES) if start >= 2 else 0
    if start < 2 or label > MAX_SIZE:
        raise ProtocolError("a request or an answer has no valid label")
    return label


def _checked(plan: Plan, nbytes: int, shared: SharedFrames | None) -> Plan:
    if shared is not None:
        nbytes += shared.nbytes
    if plan.nbytes != nbytes:
        raise ProtocolError(f"a header describes {plan.nbytes} bytes, but its message has {nbytes}")
    return plan


def _under_way(message: Incoming | None) -> Incoming:
    if message is None:
        raise ProtocolError("a record continues a message that hasn't begun")
    return message
