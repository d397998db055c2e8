"""Which message goes next: order within a tag, credit, and offers of what is blocked."""

import heapq
from collections import deque
from collections.abc import Callable

from msgxfer.errors import ProtocolError
from msgxfer.header import is_single
from msgxfer.payload import Part, sliceable
from msgxfer.protocol import records
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.moves import Move
from msgxfer.protocol.operation import Operation


class Outgoing(Operation):
    """One send, from its start until its last byte has left."""

    def __init__(
        self, tag: bytes, header: bytes, parts: list[Part], nbytes: int, move: Move | None = None
    ) -> None:
        Operation.__init__(self)
        self.tag = tag
        self.header = header
        self.set_parts(parts)
        self.nbytes = nbytes
        self.move = move
        self.cost = records.cost_of(len(header) + nbytes + (move.surcharge if move else 0))
        self.number = 0
        self.pulled = False
        self.may_overdraw = False
        self.done = False
        self.error: BaseException | None = None

    def set_parts(self, parts: list[Part]) -> None:
        self.parts = sliceable(parts)
        self.sources = [part for part in self.parts if not isinstance(part, memoryview)]

    def take_error(self) -> BaseException:
        error, self.error = self.error, None
        assert error is not None
        return error

    def finish(self, error: BaseException | None) -> None:
        self.done = True
        self.error = error
        self.parts = []
        self.move = None
        for source in self.sources:
            source.close()
        self.wake()


class Outbox:
    """Sends that haven't begun. Only the first of each tag is a candidate."""

    def __init__(self, window: int, controls: Controls, retry: Callable[[], None]) -> None:
        self.credit = window
        self.queues: dict[bytes, deque[Outgoing]] = {}
        self.candidates: list[tuple[int, Outgoing]] = []
        self._window = window
        self._controls = controls
        self._retry = retry
        self._count = 0
        self._blocked: dict[bytes, Outgoing] = {}
        self._offered: dict[bytes, Outgoing] = {}
        self._unready: list[Outgoing] = []

    def add(self, outgoing: Outgoing) -> None:
        self._count += 1
        outgoing.number = self._count
        queue = self.queues.setdefault(outgoing.tag, deque())
        queue.append(outgoing)
        if len(queue) == 1:
            self._nominate(outgoing)

    def begin_next(self) -> Outgoing | None:
        """Charge for the oldest message that may go now, and offer those that may not."""
        while self.candidates:
            outgoing = heapq.heappop(self.candidates)[1]
            if outgoing.done or not self._has_data(outgoing):
                continue
            needed = 0 if outgoing.may_overdraw else outgoing.cost
            if outgoing.pulled or self.credit >= needed:
                self.credit -= outgoing.cost
                self._leave_queue(outgoing)
                return outgoing
            self._blocked[outgoing.tag] = outgoing
            if outgoing.tag not in self._offered:
                self._offer(outgoing)
        return None

    def drop(self, outgoing: Outgoing, error: BaseException | None) -> None:
        if self._offered.get(outgoing.tag) is outgoing:
            self._controls.discard(records.OFFER, outgoing.tag)
            self._controls.add(records.RETRACT, outgoing.tag)
        self._leave_queue(outgoing)
        outgoing.finish(error)

    def drop_all(self, make_error: Callable[[], BaseException]) -> None:
        for outgoing in self.waiting():
            self.drop(outgoing, make_error())
        self.candidates.clear()
        self._unready.clear()

    def waiting(self) -> list[Outgoing]:
        return [outgoing for queue in self.queues.values() for outgoing in queue]

    def overdraft_candidate(self) -> Outgoing | None:
        """The blocked message that may go unasked, if the credit isn't overdrawn already."""
        if not self._blocked or self.credit < 0:
            return None
        return next(iter(self._blocked.values()))

    def overdraw(self, outgoing: Outgoing) -> None:
        outgoing.may_overdraw = True
        self._unblock(outgoing.tag)

    def resume(self) -> None:
        """Look again at the messages whose data wasn't ready."""
        while self._unready:
            self._nominate(self._unready.pop())

    def on_credit(self, credit: int) -> None:
        self.credit += credit
        if self.credit > self._window:
            raise ProtocolError("a CREDIT record returns more than was spent")
        left = self.credit
        for outgoing in list(self._blocked.values()):
            if left < 0:
                break
            if outgoing.cost <= left or outgoing.may_overdraw:
                left -= outgoing.cost
                self._unblock(outgoing.tag)

    def on_pull(self, tag: bytes, number: int) -> None:
        outgoing = self._offered.get(tag)
        # Otherwise the message has gone or was cancelled since it was offered.
        if outgoing is not None and outgoing.number == number:
            outgoing.pulled = True
            self._unblock(tag)

    def on_ask(self, tag: bytes) -> None:
        outgoing = self._offered.get(tag)
        if outgoing is not None:
            self._offer(outgoing)

    def on_ask_any(self) -> None:
        if self._offered:
            self._offer(next(iter(self._offered.values())))

    def _has_data(self, outgoing: Outgoing) -> bool:
        """Keeps an array that a kernel is still filling from holding up the other tags."""
        if not outgoing.sources:
            return True
        try:
            if outgoing.sources[0].ready():
                return True
            outgoing.sources[0].notify(self._retry)
            self._unready.append(outgoing)
        except Exception as error:
            self.drop(outgoing, error)
        return False

    def _nominate(self, outgoing: Outgoing) -> None:
        heapq.heappush(self.candidates, (outgoing.number, outgoing))

    def _unblock(self, tag: bytes) -> None:
        outgoing = self._blocked.pop(tag, None)
        if outgoing is not None:
            self._nominate(outgoing)

    def _offer(self, outgoing: Outgoing) -> None:
        header = outgoing.header
        if not is_single(header):
            header = b""
        self._offered[outgoing.tag] = outgoing
        body = records.offer_body(outgoing.number, header)
        self._controls.add(records.OFFER, outgoing.tag, outgoing.nbytes, body)

    def _leave_queue(self, outgoing: Outgoing) -> None:
        tag = outgoing.tag
        queue = self.queues[tag]
        if queue[0] is not outgoing:
            queue.remove(outgoing)
            return
        queue.popleft()
        self._blocked.pop(tag, None)
        if self._offered.pop(tag, None) is not None:
            # Sent after its message, an offer would announce one that doesn't exist.
            self._controls.discard(records.OFFER, tag)
            if not self._offered:
                self._controls.add(records.CLEAR)
        if queue:
            self._nominate(queue[0])
        else:
            del self.queues[tag]
