"""Which message goes next: order within a tag, credit, and offers of what is blocked."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable

from msgxfer.errors import ProtocolError
from msgxfer.protocol import records
from msgxfer.protocol.call_tags import is_call
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.queues import Queues
from msgxfer.sink import Codec


class Outbox:
    """Sends that haven't begun. Only the first of each tag is a candidate, so tags take turns."""

    def __init__(
        self, window: int, codec: Codec, controls: Controls, retry: Callable[[], None]
    ) -> None:
        self.credit = window
        self.queues = Queues()
        self.small_candidates: deque[Outgoing] = deque()
        self.large_candidates: deque[Outgoing] = deque()
        self._window = window
        self._codec = codec
        self._controls = controls
        self._retry = retry
        self._count = self._turns = 0
        self._blocked: OrderedDict[bytes, Outgoing] = OrderedDict()
        # A heap of the credit needed, number and tag of each blocked message, and of past ones.
        self._by_need: list[tuple[int, int, bytes]] = []
        self._offered: OrderedDict[bytes, Outgoing] = OrderedDict()
        self._unready: dict[Outgoing, None] = {}

    def add(self, outgoing: Outgoing) -> None:
        self._count += 1
        outgoing.number = self._count
        self.queues.append(outgoing.tag, outgoing)
        if self.queues.first(outgoing.tag) is outgoing:
            self._nominate(outgoing)

    def begin_next(self, outer: Outgoing | None) -> Outgoing | None:
        """Charge for the next message that may go now, and offer those that may not.

        Inside `outer`, only a small one with another tag may. Call `resume` when that is over.
        """
        small, large = self.small_candidates, self.large_candidates
        while small or (large and outer is None):
            is_large = outer is None and large and (not small or large[0].turn < small[0].turn)
            outgoing = large.popleft() if is_large else small.popleft()
            if outer is not None and outgoing.tag == outer.tag:
                self._unready[outgoing] = None
                continue
            if outgoing.done or not self._has_data(outgoing):
                continue
            if outgoing.pulled or self.credit >= _need(outgoing):
                self.credit -= outgoing.cost
                self._leave_queue(outgoing)
                return outgoing
            self._block(outgoing)
            if outgoing.tag not in self._offered:
                self._offer(outgoing)
        return None

    def drop(self, outgoing: Outgoing, error: BaseException | None) -> None:
        if self._offered.get(outgoing.tag) is outgoing:
            self._controls.discard(records.OFFER, outgoing.tag)
            self._controls.add(records.RETRACT, outgoing.tag)
        self._leave_queue(outgoing)
        if outgoing in self._unready:
            del self._unready[outgoing]
        outgoing.finish(error)

    def drop_all(self, make_error: Callable[[], BaseException]) -> None:
        for outgoing in self.queues.entries():
            self.drop(outgoing, make_error())
        self.small_candidates.clear()
        self.large_candidates.clear()
        self._unready.clear()

    def overdraft_candidate(self) -> Outgoing | None:
        """The blocked message that may go unasked, if the credit isn't overdrawn already."""
        if not self._blocked or self.credit < 0:
            return None
        return next(iter(self._blocked.values()))

    def overdraw(self, outgoing: Outgoing) -> None:
        outgoing.may_overdraw = True
        self._unblock(outgoing.tag)

    def resume(self) -> None:
        """Look again at the messages whose data wasn't ready, or whose tag was busy."""
        while self._unready:
            self._nominate(self._unready.popitem()[0])

    def on_credit(self, credit: int) -> None:
        self.credit += credit
        if self.credit > self._window:
            raise ProtocolError("a CREDIT record returns more than was spent")
        left = self.credit
        while self._blocked:
            # The oldest go first, and then any that still fit.
            outgoing = next(iter(self._blocked.values()))
            if _need(outgoing) > left and _need(outgoing := self._least_needy()) > left:
                break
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
        for tag, outgoing in self._offered.items():
            if not is_call(tag):
                self._offer(outgoing)
                break

    def _has_data(self, outgoing: Outgoing) -> bool:
        """Keeps an array that a kernel is still filling from holding up the other tags."""
        if outgoing.first_source is None:
            return True
        try:
            if outgoing.first_source.ready():
                return True
            outgoing.first_source.notify(self._retry)
            self._unready[outgoing] = None
        except Exception as error:
            self.drop(outgoing, error)
        return False

    def _nominate(self, outgoing: Outgoing) -> None:
        self._turns += 1
        outgoing.turn = self._turns
        candidates = self.small_candidates if outgoing.is_small else self.large_candidates
        # Sends that are cancelled while the wire is full would pile up here.
        if len(candidates) > 2 * len(self.queues.by_tag):
            alive = [each for each in candidates if not each.done]
            candidates.clear()
            candidates += alive
        candidates.append(outgoing)

    def _block(self, outgoing: Outgoing) -> None:
        self._blocked[outgoing.tag] = outgoing
        if len(self._by_need) > 2 * len(self._blocked):
            self._by_need = sorted(map(_entry, self._blocked.values()))
        else:
            heapq.heappush(self._by_need, _entry(outgoing))

    def _least_needy(self) -> Outgoing:
        while True:
            _, number, tag = self._by_need[0]
            outgoing = self._blocked.get(tag)
            if outgoing is not None and outgoing.number == number:
                return outgoing
            heapq.heappop(self._by_need)

    def _unblock(self, tag: bytes) -> None:
        outgoing = self._blocked.pop(tag, None)
        if outgoing is not None:
            self._nominate(outgoing)

    def _offer(self, outgoing: Outgoing) -> None:
        header = outgoing.header if self._codec.is_single(outgoing.header) else b""
        self._offered[outgoing.tag] = outgoing
        body = records.OFFER_ID.pack(outgoing.number) + header
        self._controls.add(records.OFFER, outgoing.tag, outgoing.nbytes, body)

    def _leave_queue(self, outgoing: Outgoing) -> None:
        tag = outgoing.tag
        was_first = self.queues.first(tag) is outgoing
        self.queues.discard(tag, outgoing)
        if not was_first:
            return
        self._blocked.pop(tag, None)
        if self._offered.pop(tag, None) is not None:
            # Sent after its message, an offer would announce one that doesn't exist.
            self._controls.discard(records.OFFER, tag)
            if not self._offered:
                self._controls.add(records.CLEAR)
        if (following := self.queues.first(tag)) is not None:
            self._nominate(following)


def _need(outgoing: Outgoing) -> int:
    return 0 if outgoing.may_overdraw else outgoing.cost


def _entry(outgoing: Outgoing) -> tuple[int, int, bytes]:
    return _need(outgoing), outgoing.number, outgoing.tag
