"""Reading a streamed answer, on either face: its items, its limit and its end."""

import copy
from typing import Any

from msgxfer.errors import Error
from msgxfer.protocol import records
from msgxfer.protocol.call_tags import ITEM, RESULT, answer_tag
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.requests import FIRST_LIMIT, weight_of
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.requester import Requester
from msgxfer.sink import Target
from msgxfer.system.intrinsics import monotonic

# How far a generator may be ahead of its reader: 4 MiB, or 256 small items.
_MOST_AHEAD = 4 * 2**20
# How long a reader takes queued items before the loop turns. Equal slices give equal shares.
_SLICE_SECONDS = 50e-6
# For a reader by itself. Each turn queues more, and once it has caught up, items skip the queue.
_EXTRA_SECONDS = 1e-3


class Items:
    """An item is `take_now`, or failing that `take`, and then `unpack`, which needs no lock."""

    def __init__(
        self,
        driver: Driver,
        receiver: Receiver,
        requester: Requester,
        number: int,
        request: Outgoing | None,
        target: Target,
    ) -> None:
        self.is_closed = False
        self._driver = driver
        self._receiver = receiver
        self._requester = requester
        self._number = number
        self._tag = answer_tag(number)
        self._request = request
        self._target = target
        self._taken, self._limit = 0, FIRST_LIMIT
        self._slice_ends = 0.0
        self._waiting: Operation | None = None
        # The label and the value of the answer that ended it.
        self._last: tuple[int, Any] | None = None
        self._failure: Error | None = None

    def take_now(self, deadline: float) -> Delivery | None:
        if self._waiting is not None:
            raise RuntimeError("another call is waiting for this stream's next item")
        if self._is_over() or self._request is not None:
            return None
        driver = self._driver
        if driver.session.inbox.first_of(self._tag) is None:
            delivery = self._receiver.take_now(self._tag, self._target, deadline)
        elif monotonic() < self._slice_ends + (0.0 if driver.has_other_work() else _EXTRA_SECONDS):
            delivery = self._receiver.take_queued(self._tag, self._target)
        else:
            return None
        return None if delivery is None else self._count(delivery)

    async def take(self, deadline: float) -> Delivery | None:
        """None means that it is closed. Whatever this raises, no item is lost."""
        try:
            if self._request is not None:
                await self._finish_request(self._request, deadline)
            if self._driver.session.inbox.first_of(self._tag) is not None:
                self._waiting = Operation()
                await self._driver.reactor.turn()
            if not self._is_over():
                delivery = self._receiver.take_queued(self._tag, self._target)
                if delivery is None:
                    receive = self._receiver.new_receive(self._tag, self._target, deadline)
                    self._waiting = receive
                    delivery = await self._receiver.take(receive)
                self._slice_ends = monotonic() + _SLICE_SECONDS
                return self._count(delivery)
        except TimedOut:
            if not self.is_closed:
                raise
            self._driver.session.inbox.forget_all(self._tag)
        finally:
            self._waiting = None
        return None

    def unpack(self, delivery: Delivery | None) -> Delivery | None:
        """The item, for the caller to commit, or None at the end."""
        if delivery is not None:
            try:
                self._requester.build(delivery)
            except Error as error:
                self._failure = error  # At once, since the copying can be interrupted.
                self._failure = copy.copy(error)
                self._driver.reactor.call_locked(self.close)
                raise
            if delivery.label == ITEM:
                return delivery
            self._last = delivery.label, delivery.committed
        # A loop that tries again, after the error or after Ctrl-C, must come to the same end.
        self._driver.reactor.call_locked(self.close)
        if self._failure is not None:
            raise copy.copy(self._failure)
        if self._last is not None and self._last[0] != RESULT:
            raise self._requester.error_of(*self._last)
        return None

    def close(self) -> None:
        driver, request = self._driver, self._request
        if self.is_closed or driver.is_inherited:
            return
        self.is_closed, self._request = True, None
        if request is not None:
            driver.session.writer.cancel(request)
        is_running = self._last is None and (request is None or request.has_left)
        if is_running:  # First, since dropping the unread items takes a while.
            driver.session.controls.add_one_of_many(records.ABANDON, self._number)
            self._driver.flush_controls()
        driver.session.requests.abandon(self._number, self._tag, False)
        if self._waiting is not None:
            self._waiting.deadline = 0.0
            self._waiting.wake()
        self._driver.flush_controls()

    def _is_over(self) -> bool:
        return self.is_closed or self._last is not None or self._failure is not None

    async def _finish_request(self, request: Outgoing, deadline: float) -> None:
        """Unlike a send's, this wait can be interrupted and taken up again."""
        self._waiting, request.deadline, request.late_turns = request, deadline, 0
        try:
            while not request.done:
                if not self._driver.work_for(request):
                    await self._driver.pause(request)
        finally:
            request.deadline = NEVER
        if request.error is not None:
            raise copy.copy(request.error)
        self._request = None

    def _count(self, delivery: Delivery) -> Delivery:
        sink, session = delivery.sink, self._driver.session
        if sink is None or delivery.label != ITEM:
            return delivery
        self._taken += weight_of(len(sink.plan.header) + sink.plan.nbytes)
        # A stream earns its room by being read, and stalled ones must leave credit for the rest.
        ahead = min(max(self._taken, FIRST_LIMIT), _MOST_AHEAD)
        if session.inbox.window.buffered > session.inbox.window.size // 4:
            ahead = FIRST_LIMIT
        if self._limit - self._taken <= ahead // 2:
            self._limit = self._taken + ahead
            session.controls.add(records.ALLOW, self._tag, self._limit)
            self._driver.flush_controls()
        return delivery
