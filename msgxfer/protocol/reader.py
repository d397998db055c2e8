"""Reads records off the wire, checks them, and gives each to what it is for."""

from collections.abc import Callable

from msgxfer.errors import ProtocolError
from msgxfer.options import MAX_SIZE
from msgxfer.payload import MAX_HEADER_BYTES, Codec, Plan, SharedFrames, Sink, Target
from msgxfer.protocol import records
from msgxfer.protocol.channel import Channel
from msgxfer.protocol.inbox import Inbox
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.records import CHUNK, MAX_BODY_BYTES, MESSAGE, PREFIX_BYTES
from msgxfer.protocol.wire import READ_LIMIT, Wire
from msgxfer.system.intrinsics import has_at
from msgxfer.system.packing import little_endian_at
from msgxfer.tags import MAX_ENCODED_TAG_BYTES, decode_tag

# Bounds how long a peer that trickles bytes can hold up `read_for`.
_MOST_SPINS = 64


class Reader:
    def __init__(
        self,
        wire: Wire,
        channels: list[Channel],
        codec: Codec,
        inbox: Inbox,
        max_message_size: int,
        on_control: Callable[[int, bytes, int], None],
        retry: Callable[[], None],
    ) -> None:
        self.current: Incoming | None = None
        # The tag of what `read_for` returned last.
        self.tag = b""
        self._wire = wire
        self._read, self._read_into = wire.read, wire.read_into
        self._channels = channels
        self._owners = {kind: channel for channel in channels for kind in channel.kinds}
        self._kinds = records.KINDS | {kind: own.kinds[kind] for kind, own in self._owners.items()}
        self._read_plan = codec.read_plan
        self._inbox = inbox
        self._max_message_size = max_message_size
        self._on_control = on_control
        self._retry = retry
        self._count = 0
        # What the next message leaves out.
        self._shared: SharedFrames | None = None
        # The record being read: its prefix, the tag and header bytes after that, its payload.
        self._has_prefix = False
        self._kind = self._tag_size = self._body_size = self._header_size = self._value = 0
        self._gathered = bytearray()
        self._payload_left = self._spins_left = 0

    def between_messages(self) -> bool:
        return self.current is None and not self._has_prefix and self._shared is None

    def is_stalled(self) -> bool:
        return self.current is not None and self.current.stalled

    def resume(self) -> None:
        if self.current is not None:
            self.current.stalled = False

    def step(self) -> bool:
        """Read up to one record, and return whether anything changed."""
        message = self.current
        for channel in self._channels:
            if channel.is_receiving and channel.receive(message):
                return True
        if message is not None and self._payload_left:
            return not message.stalled and self._read_payload(message)
        if not self.read_prefix():
            return False
        kind, tag_size, lead_size = self._kind, self._tag_size, self._body_size
        if kind == MESSAGE:
            lead_size = min(lead_size, self._header_size)
        elif kind == CHUNK and message is not None:
            lead_size = min(lead_size, message.header_left)
        lead = self._gather(tag_size + lead_size)
        if lead is None:
            return False
        self._has_prefix = False
        tag, lead = lead[:tag_size], lead[tag_size:]
        if tag_size:
            decode_tag(tag)
        if kind == MESSAGE:
            self._read_body(self._begin(tag), lead)
        elif kind == CHUNK and message is not None:
            self._read_body(message, lead)
        elif kind == records.WITHDRAW:
            self.withdraw()
        elif kind == records.OFFER:
            self._read_offer(tag, self._value, lead)
        elif kind in self._owners:
            self._read_for_channel(self._owners[kind], lead)
        else:
            self._on_control(kind, tag, self._value)
        return True

    def read_for(self, tag: bytes | None, target: Target, patience: float) -> Sink | None:
        """Read the record whose prefix has come, for a receive that is first in line.

        A whole message for the host needs no place in the inbox's queues then: its full sink is
        returned. Anything else is left as `step` would leave it, with nothing in `target`.
        """
        is_channels = self._kind != MESSAGE and self._kind in self._owners
        if is_channels and not (self.step() and self.read_prefix()):
            return None
        tag_size, nbytes = self._tag_size, self._value
        payload_at = tag_size + self._header_size
        if self._kind != MESSAGE or self._body_size != self._header_size + nbytes:
            return None
        data = None
        if payload_at + nbytes <= READ_LIMIT and target.out is None and self._shared is None:
            data = self._read(payload_at + nbytes)
        is_whole = data is not None
        if data is None and (data := self._gather(payload_at)) is None:
            return None
        self._has_prefix = False
        if tag is not None and tag_size == len(tag) and has_at(data, tag, 0):
            self.tag, is_wanted = tag, True
        else:
            self.tag = data[:tag_size]
            if tag_size:
                decode_tag(self.tag)
            is_wanted = tag is None and self._inbox.is_first_in_line(self.tag)
        plan = self._plan(data[tag_size:payload_at], nbytes, self._shared)
        is_wanted = is_wanted and plan.fits_host(target)
        if is_whole and is_wanted:
            cost = records.cost_of(self._body_size)
            self._inbox.admit(self.tag, cost)
            self._inbox.pass_through(nbytes, cost)
            return plan.full_sink(data, payload_at)
        message = self._begin(self.tag)
        message.set_plan(plan)
        self._payload_left = 0 if is_whole else nbytes
        if is_whole:
            # A copy, so that a queued message doesn't hold its header twice.
            message.sink, message.filled = plan.full_sink(data[payload_at:], 0), nbytes
            message.complete = True
        elif is_wanted:
            message.direct_to(target)
            if message.is_for(target) and self._fill(message, patience):
                self._end(message)
                self._inbox.pass_through(plan.nbytes, message.cost)
                return message.sink
            # The inbox knows of no receive yet, so it can't be given the caller's memory.
            message.leave_out()
        self._inbox.arrive(message)
        self._complete_if_whole(message)
        return None

    def withdraw(self) -> None:
        """Forget the message under way, if there is one."""
        message, self.current = self.current, None
        self._payload_left = 0
        if message is not None:
            for channel in self._channels:
                channel.stop_receive(message)
            self._inbox.withdraw(message)

    def read_prefix(self) -> bool:
        """Whether the next record's prefix has come."""
        if self._has_prefix:
            return True
        raw = self._read(PREFIX_BYTES)
        if raw is None:
            return False
        self._parse_prefix(raw)
        kind, body_size = self._kind, self._body_size
        if kind == MESSAGE:
            self._check_message()
        else:
            sizes = self._tag_size, body_size, self._header_size, self._value
            records.check_prefix(kind, self._kinds.get(kind), *sizes)
            if kind == CHUNK or kind == records.WITHDRAW:
                if self.current is None:
                    raise ProtocolError("a record continues a message that hasn't begun")
                self.current.check_room(body_size)
        self._has_prefix = True
        return True

    def _parse_prefix(self, raw: bytes) -> None:
        self._kind, self._tag_size = little_endian_at(raw, 0, 2), little_endian_at(raw, 2, 2)
        self._body_size = little_endian_at(raw, 4, 4)
        self._header_size = little_endian_at(raw, 8, 4)
        value = little_endian_at(raw, 12, 8)
        if value > MAX_SIZE:
            raise ProtocolError(f"a record has the impossible value {value}")
        self._value = value

    def _check_message(self) -> None:
        size = self._header_size + self._value
        if self.current is not None or self._inbox.ended:
            raise ProtocolError("a message begins inside another, or after END")
        if self._tag_size > MAX_ENCODED_TAG_BYTES:
            raise ProtocolError(f"a message has a tag of {self._tag_size} bytes")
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

    def _begin(self, tag: bytes) -> Incoming:
        self._count += 1
        message = Incoming(self._count, tag, self._header_size, self._value, self._shared)
        self._inbox.admit(tag, message.cost)
        self.current, self._shared = message, None
        return message

    def _plan(self, header: bytes, nbytes: int, shared: SharedFrames | None) -> Plan:
        plan = self._read_plan(header)
        if shared is not None:
            nbytes += shared.nbytes
        if plan.nbytes != nbytes:
            raise ProtocolError(
                f"a header describes {plan.nbytes} bytes, but its message has {nbytes}"
            )
        return plan

    def _read_body(self, message: Incoming, header_part: bytes) -> None:
        self._payload_left = self._body_size - len(header_part)
        if header_part and (header := message.add_to_header(header_part)) is not None:
            message.set_plan(self._plan(header, message.payload_size, message.shared))
            self._inbox.arrive(message)
            self._complete_if_whole(message)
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
        window = message.window(self._retry)
        if window is None:
            message.stalled = True
            return False
        stop = min(len(window), self._payload_left)
        count = self._read_into(window, 0, stop)
        while count < stop and patience and self._spins_left:
            self._spins_left -= 1
            if self._wire.spin(True, False, patience):
                count += self._read_into(window, count, stop)
            else:
                self._spins_left = 0
        if not count:
            return False
        message.advance(count)
        self._payload_left -= count
        return True

    def _complete_if_whole(self, message: Incoming) -> None:
        if message.is_whole():
            message.ensure_sink()
            self._end(message)
            self._inbox.complete(message)

    def _end(self, message: Incoming) -> None:
        self.current = None
        if message.shared is not None:
            message.shared.channel.nbytes += message.shared.nbytes
            message.shared = None

    def _read_for_channel(self, channel: Channel, body: bytes) -> None:
        message = self.current
        shared = channel.on_record(self._kind, self._value, body, message)
        if shared is not None:
            if message is not None or self._shared is not None:
                raise ProtocolError("shared frames were named inside a message, or twice")
            self._shared = shared
        elif message is not None:
            self._complete_if_whole(message)

    def _read_offer(self, tag: bytes, nbytes: int, body: bytes) -> None:
        if len(body) < records.OFFER_ID.size:
            raise ProtocolError("an OFFER record has no id")
        [number], header = records.OFFER_ID.unpack_from(body), body[records.OFFER_ID.size :]
        plan = self._read_plan(header) if header else None
        if nbytes > self._max_message_size or (plan is not None and plan.nbytes != nbytes):
            raise ProtocolError(f"an OFFER record has the impossible size {nbytes}")
        self._inbox.on_offer(tag, number, nbytes, plan)
