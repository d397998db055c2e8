"""Reads records off the wire, checks them, and lands their payloads."""

from collections.abc import Callable

from msgxfer.codec.plans import read_plan
from msgxfer.errors import ProtocolError
from msgxfer.header import MAX_HEADER_BYTES
from msgxfer.intrinsics import has_at
from msgxfer.options import MAX_SIZE
from msgxfer.packing import little_endian_at
from msgxfer.payload import Landing, Plan, Target
from msgxfer.protocol import records
from msgxfer.protocol.inbox import Inbox
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.lane_receiver import LaneReceiver
from msgxfer.protocol.loans import Borrower
from msgxfer.protocol.moves import Courier, Moved
from msgxfer.protocol.wire import READ_LIMIT, Wire
from msgxfer.tags import MAX_ENCODED_TAG_BYTES, decode_tag

# Bounds how long a peer that trickles bytes can hold up `read_for`.
_MOST_READS = 64

# Local copies, which the compiled module keeps as C integers.
_PREFIX_BYTES = records.PREFIX_BYTES
_MESSAGE = records.MESSAGE
_MOVED = records.MOVED
_MAX_SIZE = MAX_SIZE
_READ_LIMIT = READ_LIMIT
_MAX_TAG_BYTES = MAX_ENCODED_TAG_BYTES
_MAX_HEADER_BYTES = MAX_HEADER_BYTES
_MAX_BODY_BYTES = records.MAX_BODY_BYTES


class Reader:
    def __init__(
        self,
        wire: Wire,
        inbox: Inbox,
        max_message_size: int,
        on_control: Callable[[int, bytes, int], None],
        retry: Callable[[], None],
    ) -> None:
        self.stalled = False
        self.in_message = False
        self.lane: LaneReceiver | None = None
        self.borrower: Borrower | None = None
        self.courier: Courier | None = None
        self.bytes_moved = 0
        self._wire = wire
        self._read = wire.read
        self._inbox = inbox
        self._max_message_size = max_message_size
        self._on_control = on_control
        self._retry = retry
        self._count = 0
        # The record being read: its prefix, the tag and header bytes after that, its payload.
        self._has_prefix = False
        self._kind = self._tag_size = self._body_size = self._header_size = self._value = 0
        self._gathered = bytearray()
        self._chunk_left = 0
        # The message being read. `_message` is None until its header is whole.
        self.tag = b""
        self._cost = 0
        self._nbytes = 0
        self._header = bytearray()
        self._header_left = 0
        self._message: Incoming | None = None
        # Set from a MOVED record until its message is over.
        self._moved: Moved | None = None

    def step(self) -> bool:
        """Read up to one record, and return whether anything changed."""
        if self.lane is not None and self.lane.awaited and self._read_lane():
            return True
        if self._chunk_left:
            return not self.stalled and self._read_payload()
        if not self.read_prefix():
            return False
        kind, tag_size, body_size = self._kind, self._tag_size, self._body_size
        if kind == records.MESSAGE:
            lead_size = min(body_size, self._header_size)
        elif kind == records.CHUNK:
            lead_size = min(body_size, self._header_left)
        else:
            lead_size = body_size
        lead = self._gather(tag_size + lead_size)
        if lead is None:
            return False
        self._has_prefix = False
        tag = lead[:tag_size]
        if tag_size:
            decode_tag(tag)
        if kind == records.MESSAGE:
            self._begin(tag)
            self._read_body(lead[tag_size:], body_size)
        elif kind == records.CHUNK:
            self._read_body(lead, body_size)
        elif kind == records.WITHDRAW:
            self.withdraw()
        elif kind == records.MOVED:
            self._read_moved(lead)
        elif kind == records.PIPED:
            assert self.borrower is not None and self._message is not None
            self.borrower.begin(self._message, self._value)
        elif kind == records.OFFER:
            self._read_offer(tag, self._value, lead[tag_size:])
        elif kind == records.LANE_CHUNK or kind == records.LANE_COMMIT:
            self._read_lane_record(kind)
        else:
            self._on_control(kind, tag, self._value)
        return True

    def between_messages(self) -> bool:
        return not self.in_message and not self._has_prefix and self._moved is None

    def read_for(self, tag: bytes | None, target: Target, patience: float) -> Landing | None:
        """Read the record whose prefix has come, for a receive that is first in line.

        A whole message for the host needs no place in the inbox's queues then: its full landing is
        returned. Anything else is left as `step` would leave it, with nothing in `target`.
        """
        if self._kind == _MOVED and not (self.step() and self.read_prefix()):
            return None
        tag_size, nbytes = self._tag_size, self._value
        payload_at = tag_size + self._header_size
        if self._kind != _MESSAGE or self._body_size != self._header_size + nbytes:
            return None
        data = None
        if payload_at + nbytes <= _READ_LIMIT and target.out is None and self._moved is None:
            data = self._read(payload_at + nbytes)
        is_whole = data is not None
        if data is None and (data := self._gather(payload_at)) is None:
            return None
        self._has_prefix = False
        if tag is not None and tag_size == len(tag) and has_at(data, tag, 0):
            self._begin(tag)
            is_wanted = True
        else:
            decode_tag(data[:tag_size])
            self._begin(data[:tag_size])
            is_wanted = tag is None and self._inbox.is_first_in_line(self.tag)
        plan = self._plan(data[tag_size:payload_at])
        is_wanted = is_wanted and plan.fits_host(target)
        if is_whole and is_wanted:
            return self._hand_over(plan, plan.land_bytes(data, payload_at))
        message = self._new_message(plan, 0 if is_whole else nbytes)
        if is_whole:
            # A copy, so that a queued message doesn't hold its header twice.
            message.landing, message.filled = plan.land_bytes(data[payload_at:], 0), nbytes
            message.complete = True
        elif is_wanted:
            message.land_for(target)
            if message.is_for(target) and self._fill(message, patience):
                return self._hand_over(plan, message.landing)
            # The inbox knows of no receive yet, so it can't be given the caller's memory.
            message.leave_out()
        self._arrive(message)
        return None

    def _hand_over(self, plan: Plan, landing: Landing | None) -> Landing | None:
        self._end_message()
        self._inbox.count_received(plan.nbytes)
        self._inbox.release(self._cost)
        return landing

    def resume(self) -> None:
        self.stalled = False
        if self.borrower is not None and self._message is not None:
            self.borrower.answer_if_over(self._message)

    def withdraw(self) -> None:
        message = self._message
        self.in_message = self.stalled = False
        self._message = self._moved = None
        self._chunk_left = self._header_left = 0
        self._header.clear()
        if self.lane is not None:
            self.lane.on_withdrawal()
        self._inbox.withdraw(message, self._cost)

    def read_prefix(self) -> bool:
        """Whether the next record's prefix has come."""
        if self._has_prefix:
            return True
        raw = self._read(_PREFIX_BYTES)
        if raw is None:
            return False
        self._parse_prefix(raw)
        if self._kind == _MESSAGE:
            self._check_message()
        else:
            kind, body_size = self._kind, self._body_size
            records.check_prefix(kind, self._tag_size, body_size, self._header_size, self._value)
            if self.lane is None and records.LANE_CHUNK <= kind <= records.LANE_COMMIT:
                raise ProtocolError(f"a record has the kind {kind}, which needs a channel")
            if self.borrower is None and kind >= records.PIPED:
                raise ProtocolError(f"a record has the kind {kind}, which needs pipes")
            if kind == records.CHUNK or kind == records.WITHDRAW:
                self._check_continuation(body_size)
            elif kind == records.PIPED:
                self._check_loan(self._value)
        self._has_prefix = True
        return True

    def _parse_prefix(self, raw: bytes) -> None:
        self._kind, self._tag_size = little_endian_at(raw, 0, 2), little_endian_at(raw, 2, 2)
        self._body_size = little_endian_at(raw, 4, 4)
        self._header_size = little_endian_at(raw, 8, 4)
        value = little_endian_at(raw, 12, 8)
        if value > _MAX_SIZE:
            raise ProtocolError(f"a record has the impossible value {value}")
        self._value = value

    def _check_message(self) -> None:
        size = self._header_size + self._value
        if self.in_message or self._inbox.ended:
            raise ProtocolError("a message begins inside another, or after END")
        if self._tag_size > _MAX_TAG_BYTES:
            raise ProtocolError(f"a message has a tag of {self._tag_size} bytes")
        if not 0 < self._header_size <= _MAX_HEADER_BYTES:
            raise ProtocolError(f"a message has a header of {self._header_size} bytes")
        if size > self._max_message_size:
            raise ProtocolError(f"a message of {size} bytes is over max_message_size")
        if self._body_size > min(size, _MAX_BODY_BYTES):
            raise ProtocolError("a record is longer than its message, or than any record may be")

    def _check_continuation(self, body_size: int) -> None:
        if not self.in_message:
            raise ProtocolError("a record continues a message that hasn't begun")
        if body_size and self.lane is not None and self.lane.announced:
            raise ProtocolError("a record continues a message that has taken the lane")
        if body_size and self._message is not None and self._message.loan is not None:
            raise ProtocolError("a record continues a message before its loan was answered")
        filled = 0 if self._message is None else self._message.filled
        if body_size > self._header_left + self._nbytes - filled:
            raise ProtocolError("a record is longer than the rest of its message")

    def _check_loan(self, size: int) -> None:
        self._check_continuation(size + 1)
        if self._message is None or not size:
            raise ProtocolError("a loan is empty, or comes before its message's header")

    def _gather(self, count: int) -> bytes | None:
        if count <= _READ_LIMIT:
            return self._read(count) if count else b""
        gathered = self._gathered
        while len(gathered) < count:
            piece = self._read(min(count - len(gathered), READ_LIMIT))
            if piece is None:
                return None
            gathered += piece
        self._gathered = bytearray()
        return bytes(gathered)

    def _begin(self, tag: bytes) -> None:
        size = self._header_size + self._value
        if self._moved is not None:
            if self._moved.nbytes > self._max_message_size - size:
                raise ProtocolError("a moved message is over max_message_size")
            size += self._moved.nbytes + self._moved.surcharge
        self._cost = records.cost_of(size)
        self._inbox.admit(tag, self._cost)
        self.in_message = True
        self.tag = tag
        self._nbytes = self._value
        self._header_left = self._header_size

    def _plan(self, header: bytes) -> Plan:
        self._header_left = 0
        plan = read_plan(header)
        nbytes = self._nbytes if self._moved is None else self._nbytes + self._moved.nbytes
        if plan.nbytes != nbytes:
            raise ProtocolError(
                f"a header describes {plan.nbytes} bytes, but its message has {nbytes}"
            )
        return plan

    def _read_body(self, header_part: bytes, body_size: int) -> None:
        payload_size = body_size - len(header_part)
        if self._message is not None:
            self._chunk_left = payload_size
        elif len(header_part) < self._header_left:
            self._header += header_part
            self._header_left -= len(header_part)
        else:
            if self._header:
                header_part = b"".join((self._header, header_part))
                self._header.clear()
            self._arrive(self._new_message(self._plan(header_part), payload_size))
        if self._chunk_left and not self._inbox.is_sated():
            self._read_payload()

    def _new_message(self, plan: Plan, chunk_size: int) -> Incoming:
        self._count += 1
        message = Incoming(self._count, self.tag, plan, self._cost)
        if self._moved is not None:
            message.land_moved(self._moved)
        self._message = message
        self._chunk_left = chunk_size
        return message

    def _arrive(self, message: Incoming) -> None:
        self._inbox.arrive(message)
        if message.filled == self._nbytes:
            message.land_anywhere()
            self._complete(message)

    def _fill(self, message: Incoming, patience: float) -> bool:
        """Read the rest of the record into a host landing, and return whether all of it came."""
        for _ in range(_MOST_READS):
            if not self._chunk_left:
                break
            if not (self._land(message) or (patience and self._wire.spin(True, False, patience))):
                break
        return not self._chunk_left

    def _read_payload(self) -> bool:
        message = self._message
        assert message is not None
        if not self._land(message):
            return False
        if message.filled == self._nbytes:
            self._complete(message)
        return True

    def _land(self, message: Incoming) -> bool:
        window = message.window(self._retry)
        if window is None:
            self.stalled = True
            return False
        count = self._wire.read_into(window, min(len(window), self._chunk_left))
        if not count:
            return False
        message.advance(count, False)
        self._chunk_left -= count
        return True

    def _read_lane_record(self, kind: int) -> None:
        lane, message = self.lane, self._message
        assert lane is not None
        if message is None or message.filled > lane.announced:
            raise ProtocolError("a lane record belongs to no message that can take the lane")
        if kind == records.LANE_CHUNK:
            lane.on_announcement(self._value, self._nbytes)
        else:
            lane.on_commit(message.filled, self._nbytes)
            self._complete(message)

    def _read_lane(self) -> bool:
        lane, message = self.lane, self._message
        assert lane is not None
        if lane.unwanted:
            return lane.drop()
        assert message is not None
        has_moved = None if self.stalled else lane.fill(message)
        self.stalled = has_moved is None
        return bool(has_moved)

    def _complete(self, message: Incoming) -> None:
        self._end_message()
        self._inbox.complete(message)

    def _end_message(self) -> None:
        self.in_message = False
        if self._moved is not None:
            self.bytes_moved += self._moved.nbytes
        self._message = self._moved = None

    def _read_moved(self, body: bytes) -> None:
        if self.in_message or self._moved is not None:
            raise ProtocolError("a MOVED record came inside a message, or twice")
        self._moved = Moved(body, self.courier)

    def _read_offer(self, tag: bytes, nbytes: int, body: bytes) -> None:
        number, header = records.parse_offer_body(body)
        plan = read_plan(header) if header else None
        if nbytes > self._max_message_size or (plan is not None and plan.nbytes != nbytes):
            raise ProtocolError(f"an OFFER record has the impossible size {nbytes}")
        self._inbox.on_offer(tag, number, nbytes, plan)
