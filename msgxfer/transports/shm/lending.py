"""Lending the peer a large stretch of a payload, which it then copies just once.

A LOAN record stands in for the stretch, and the sender waits for the answer. If that is
LOAN_DECLINED the same bytes follow on the wire, so nothing that goes wrong with a loan is an error.
A message's last byte is never lent, which leaves it to the wire to make the message whole.
"""

import contextlib
import logging
import os
from collections.abc import Iterable

from msgxfer.errors import ProtocolError
from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.records import Field, control
from msgxfer.protocol.wire import Contiguous
from msgxfer.transports.shm import loans
from msgxfer.transports.shm.doorbell import Doorbell

logger = logging.getLogger("msgxfer")

LOAN, LOAN_TAKEN, LOAN_DECLINED = 17, 18, 19
_DOORBELL_BYTE = b"\2"

# A loan takes about 1 ms to set up, and catches up with the ring between 64 and 128 MiB.
# It gains most on busy loops: 1 GiB in Dask, on two cores, took 120 ms against the ring's 195 ms.
LEND_FROM_BYTES = 96 * 2**20
_PIPES_PER_LOAN = 4
# Each part costs system calls, so a run of parts may have this many, and one more for each so much.
_FREE_PARTS = 256
_BYTES_PER_PART = 2**18


class LoanChannel(Channel):
    """Its `nbytes` stays 0: what is lent counts as the ring's."""

    name = feature = "loans"
    kinds = dict.fromkeys((LOAN, LOAN_TAKEN, LOAN_DECLINED), Field.VALUE)

    def __init__(self, context: ChannelContext, doorbell: Doorbell) -> None:
        self._context = context
        self._doorbell = doorbell
        # A peer could keep the pages that it is lent, and watch what is put in them later.
        self._is_trusted = doorbell.is_peer_same_user()
        # Whether to try again within the message under way.
        self._is_willing = True
        # Whether to lend across frames, which one strided array at the peer declines.
        self._joins_parts = True
        # How much of that message will be left once what is too short to lend has gone.
        self._look_at = 0
        self._lent: tuple[loans.Lent, Outgoing] | None = None
        self._borrowed: tuple[loans.Borrowed, Incoming] | None = None
        self._lent_count = self._borrowed_count = 0

    @classmethod
    def is_available(cls) -> bool:
        return loans.IS_AVAILABLE

    def begin_send(self, outgoing: Outgoing, records: list[Contiguous]) -> None:
        # A small moved message may be going inside the one that is being lent.
        if outgoing.shared is None or not outgoing.is_small:
            self._is_willing = self._joins_parts = True
            self._look_at = outgoing.payload_size

    def send_next(self, outgoing: Outgoing, records: list[Contiguous]) -> bool:
        is_due = LEND_FROM_BYTES <= outgoing.left <= self._look_at
        if is_due and self._lent is None and self._is_willing:
            run = self._next_run(outgoing)
            size = sum(map(len, run))
            if size < LEND_FROM_BYTES:
                self._look_at = outgoing.left - size
            elif (loan := self._lend(_first_bytes(run, size - 1))) is None:
                self._is_willing = False
            else:
                self._lent = loan, outgoing
                self._lent_count += 1
                records.append(control(LOAN, b"", loan.size))
                logger.debug("lending %s %d bytes", self._context.peer, loan.size)
        outgoing.stalled = self._lent is not None
        return outgoing.stalled

    def stop_send(self, outgoing: Outgoing) -> None:
        lent, self._lent = self._lent, None
        if lent is not None:
            lent[0].close()

    def is_waiting_for_peer(self) -> bool:
        return self._lent is not None

    def progress(self) -> int:
        return 0 if self._lent is None else self._lent[0].moved

    def on_record(self, kind: int, value: int, body: bytes, message: Incoming | None) -> None:
        if kind != LOAN:
            self._on_answer(value, kind == LOAN_TAKEN)
        elif message is None:
            raise ProtocolError("a loan is for a message that hasn't begun")
        else:
            self._on_loan(value, message)

    def resume(self) -> None:
        if self._borrowed is None or not self._borrowed[0].is_over:
            return
        loan, message = self._borrowed
        was_taken = loan.is_whole
        self.stop_receive(message)
        if was_taken:
            for length in loan.lengths:
                message.advance(length)
        self._answer(LOAN_TAKEN if was_taken else LOAN_DECLINED)

    def stop_receive(self, message: Incoming) -> None:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed is not None:
            borrowed[0].close()
            message.is_in_channel, message.stop_writers = False, None

    def _next_run(self, outgoing: Outgoing) -> list[memoryview]:
        run: list[memoryview] = []
        size = 0
        for part in outgoing.parts.leading_flat():
            run.append(part)
            size += len(part)
            if not self._joins_parts or len(run) >= _FREE_PARTS + size // _BYTES_PER_PART:
                break
        return run

    def _lend(self, stretch: list[memoryview]) -> loans.Lent | None:
        count = self._usable_pipes()
        if not (count and loans.can_lend()):
            return None
        loan = loans.Lent(stretch, self._context.reactor)
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            undo.callback(loan.close)
            if self._doorbell.give(_DOORBELL_BYTE, loan.start(count)):
                undo.pop_all()
                return loan
        return None

    def _on_answer(self, number: int, was_taken: bool) -> None:
        if not 0 < number <= self._lent_count:
            raise ProtocolError("a record answers a loan that was never made")
        if self._lent is None or number < self._lent_count:  # Its message was withdrawn.
            return
        loan, outgoing = self._lent
        self.stop_send(outgoing)
        outgoing.stalled = False
        if was_taken:
            for length in loan.lengths:
                outgoing.skip(length)
            logger.debug("%s took the %d bytes that it was lent", self._context.peer, loan.size)
        else:
            self._is_willing, self._joins_parts = len(loan.lengths) > 1, False

    def _on_loan(self, size: int, message: Incoming) -> None:
        message.check_room(size + 1)
        if message.header_left or not size:
            raise ProtocolError("a loan is empty, or comes before its message's header")
        self._borrowed_count += 1
        loan = self._borrow(_first_bytes(message.flat_buffers(), size))
        if loan is None:
            self._answer(LOAN_DECLINED)
            return
        self._borrowed = loan, message
        message.is_in_channel, message.stop_writers = True, loan.close
        logger.debug("borrowing from %s %d bytes", self._context.peer, size)

    def _borrow(self, place: list[memoryview]) -> loans.Borrowed | None:
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            read_ends = self._doorbell.take(_DOORBELL_BYTE, "pipes")
            undo.callback(read_ends.close)
            loans.check_pipes(read_ends.numbers)
            if place and self._usable_pipes():
                loan = loans.Borrowed(place, self._context.reactor, self._context.retry)
                undo.callback(loan.close)
                loan.start(read_ends)
                undo.pop_all()
                return loan
        return None

    def _answer(self, kind: int) -> None:
        self._context.controls.add(kind, b"", self._borrowed_count)

    def _usable_pipes(self) -> int:
        # A process that is pinned to one core does better with the ring, where both sides copy.
        cores = len(os.sched_getaffinity(0))
        return min(cores, _PIPES_PER_LOAN) if self._is_trusted and cores > 1 else 0


def _first_bytes(pieces: Iterable[memoryview], size: int) -> list[memoryview]:
    """Empty if there are fewer."""
    taken = []
    for piece in pieces:
        taken.append(piece[:size])
        size -= len(piece)
        if size <= 0:
            return taken
    return []
