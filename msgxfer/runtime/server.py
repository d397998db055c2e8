"""The loop of `serve`, on either face: take a request, call the function, and send its answers.

A plain generator has no task or thread of its own. The loop steps those that may go on, in turn.
"""

import inspect
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import Context, copy_context
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from numpy import ndarray

from msgxfer.codec.targets import target_on
from msgxfer.errors import DeviceError, SerializationError
from msgxfer.protocol.call_tags import RESULT, STREAM_BIT, request_tag
from msgxfer.protocol.inbox import Receive
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.requests import Running
from msgxfer.runtime.answerer import Answer, Answerer, failure
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.sink import Target
from msgxfer.system.intrinsics import monotonic
from msgxfer.tags import encode_tag

logger = logging.getLogger("msgxfer")

NOT_PLAIN = "a blocking serve needs a plain function, not an async one"
SLICE_ITEMS, SLICE_SECONDS = 16, 300e-6
"""How far one generator runs while others could. By time alone, the first in a turn would get
less, since on TCP its writes cost the most."""
# How long it goes on past its deadline with requests that are already there.
_LATE_SECONDS = 0.05
# Each holds a generator and an item, so those beyond this keep their place in `concurrency`.
_MOST_PAUSED = 4096
# A type that lacks an attribute takes a microsecond to say so.
_NEVER_AWAITED = frozenset({dict, list, tuple, str, bytes, int, float, type(None), ndarray})


class Generating(Running):
    """A call whose answer comes from a plain iterator."""

    def __init__(self, number: int, items: Any, context: Context) -> None:
        Running.__init__(self, number)
        self.items = items
        self.context = context
        self.is_exhausted = False


class Server:
    """By itself it takes plain functions and generators. A face adds what only it can do."""

    def __init__(
        self,
        driver: Driver,
        sender: Sender,
        receiver: Receiver,
        allow_pickle: bool,
        function: Callable[[Any], Any],
        tag: object,
        device: str | None,
        concurrency: int,
        tracebacks: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"serve needs a function, not {type(function).__name__}")
        target_on(device)
        self.answerer = Answerer(driver, sender, tag, tracebacks, self._on_done)
        # The requests that have been taken, and whose last answers haven't left.
        self.calls: set[int] = set()
        self.driver = driver
        self.requests = driver.session.requests
        self._receiver = receiver
        self._allow_pickle = allow_pickle
        self._function = function
        self._key = request_tag(encode_tag(tag))
        self._device = device
        self._concurrency = concurrency
        # A blocking serve has one place, which an endless stream would keep from all other calls.
        self._keeps_places = not self.is_blocking()
        self._paused: set[int] = set()
        # Paused async generators that could go on, and wait for a place.
        self.resuming: OrderedDict[Operation, None] = OrderedDict()
        self._generating: set[Generating] = set()
        self._ready: OrderedDict[Generating, None] = OrderedDict()
        # For the next request. It stays posted while generators run.
        self._receive: Receive | None = None
        self._waiter = Operation()

    async def run(self, deadline: float) -> None:
        """Raises what ended the connection, or TimedOut."""
        driver, receiver, key = self.driver, self._receiver, self._key
        session = driver.session
        driver.check_caller()
        driver.end_waiters[self._waiter] = None
        try:
            while session.send_ending is None:
                if self._generating and not self._has_request(deadline):
                    await self._generate(deadline)
                    continue
                receive, self._receive = self._receive, None
                if receive is None:
                    if self._is_full():
                        await self._wait_for(self._waiter, NEVER)
                        continue
                    if monotonic() > deadline + _LATE_SECONDS:
                        raise TimedOut
                    target = self._target()
                    self._catch_up()
                    delivery = receiver.take_now(key, target, deadline)
                    if delivery is not None:
                        self._begin(delivery)
                        continue
                    receive = receiver.new_receive(key, target, deadline)
                try:
                    delivery = await receiver.take(receive)
                except ConnectionError:
                    break
                if self._is_full() and delivery.sink is not None:  # A stream has resumed.
                    delivery.put_back()
                else:
                    self._begin(delivery)
            # A close still finishes the answers that have begun, but waits for no stream's reader.
            for number in [number for number in self.calls if number & STREAM_BIT]:
                self.answerer.cancel(number, "EndpointClosed", "")
            while not session.over:
                await driver.sleep(self._waiter)
            raise session.send_ending.error()  # type: ignore[union-attr]
        except BaseException as error:
            self._stop(type(error).__name__)
            raise
        finally:
            del driver.end_waiters[self._waiter]

    def outcome_of(self, number: int, result: Any, context: Context) -> Answer | Generating | None:
        """Call as the function returns, with no lock. None means that it is answered later."""
        kind = type(result)
        if kind not in _NEVER_AWAITED and hasattr(kind, "__await__"):
            return self.start_async(number, result, context)
        if number < STREAM_BIT:
            if kind is GeneratorType or kind is AsyncGeneratorType:
                why = "the served function is a generator: call stream instead of request"
                return failure(TypeError(why), "a request")
            return self.answerer.encode(result)
        if isinstance(result, AsyncIterator):
            return self.start_async(number, result, context)
        if isinstance(result, Iterator):
            return Generating(number, result, context)
        why = "the served function is no generator: call request instead of stream"
        return failure(TypeError(why), "a request")

    def act_on(self, number: int, outcome: Any) -> None:
        if type(outcome) is Answer:
            self.answerer.send(number, outcome, RESULT)
        elif outcome is not None:
            self._generating.add(outcome)
            self.requests.running[number] = outcome
            outcome.on_wake = partial(self._on_ready, outcome)
            self._on_ready(outcome)

    def note_paused(self, number: int, is_paused: bool) -> None:
        """A stream that waits for its reader gives its place to another call."""
        if is_paused:
            self._paused.add(number)
            self._wake_resuming()
            self._wake()
        else:
            self._paused.discard(number)

    def has_place_for(self, number: int) -> bool:
        return number not in self._paused or len(self.calls) - len(self._paused) < self._concurrency

    def is_shared(self) -> bool:
        """Whether several calls are running."""
        return len(self.calls) - len(self._paused) > 1

    def start_async(self, number: int, running: Any, context: Context) -> Answer | None:
        """For a function that returned an awaitable, or an async iterator."""
        if inspect.iscoroutine(running):
            running.close()
        return failure(TypeError(NOT_PLAIN), "the function")

    def is_alone(self) -> bool:
        """Whether none of the program's code can run between a return and its answer's sending."""
        return True

    def is_blocking(self) -> bool:
        return False

    # Requests.

    def _is_full(self) -> bool:
        return len(self.calls) - min(len(self._paused), _MOST_PAUSED) >= self._concurrency

    def _target(self) -> Target:
        if self._device is None:
            return target_on(None)
        self.driver.reactor.hold_signals()
        target = self.requests.targets[self._key] = target_on(self._device)
        return target

    def _catch_up(self) -> None:
        """Behind a slow function, word of who has given up must pass their requests."""
        if self.driver.is_long_overdue():
            self.driver.take_in()

    def _has_request(self, deadline: float) -> bool:
        inbox = self.driver.session.inbox
        self._catch_up()
        if self._receive is None:
            if self._is_full() or monotonic() > deadline + _LATE_SECONDS:
                return False
            self._receive = self._receiver.new_receive(self._key, self._target(), deadline)
            self.driver.activate()
            inbox.post(self._receive)
        return inbox.is_ready(self._receive)

    async def _wait_for(self, operation: Operation, deadline: float) -> None:
        driver = self.driver
        operation.deadline = deadline
        try:
            if not (self._generating or driver.session.is_sending()):
                await driver.sleep(operation)
            elif not driver.work_for(operation):
                await driver.pause(operation)
        finally:
            self._waiter.deadline = NEVER

    def _wake(self) -> None:
        (self._waiter if self._receive is None else self._receive).wake()

    def _wake_resuming(self) -> None:
        if self.resuming:
            self.resuming.popitem(False)[0].wake()

    def _begin(self, delivery: Delivery) -> None:
        number, open_calls = delivery.label, self.requests.open
        if self.requests.is_draining:
            self.answerer.refuse(number)
        if not self.answerer.is_wanted(number):
            delivery.sink = None
            return
        open_calls[number] = None
        self.calls.add(number)
        try:
            outcome = self.driver.reactor.call_unlocked(self._call, delivery)
        except BaseException:
            # A request that was interrupted before it reached its function waits for the next one.
            delivery.put_back()
            if open_calls.get(number) is not None:
                self.calls.discard(number)
            raise
        self.act_on(number, outcome)

    def _call(self, delivery: Delivery) -> Answer | Generating | None:
        try:
            request = delivery.build(self._allow_pickle, False).committed
        except (SerializationError, DeviceError) as error:
            return failure(error, "a request")
        context = copy_context()
        try:
            result = context.run(self._function, request)
        except (Exception, self.driver.reactor.cancellation) as error:
            return failure(error, "the function")
        outcome = self.outcome_of(delivery.label, result, context)
        del request, result
        return self._fixed(outcome) if type(outcome) is Answer else outcome

    def _fixed(self, answer: Answer) -> Answer:
        if not (answer.is_fixed or self.is_alone()):
            answer.fix()
        return answer

    def _on_done(self, number: int) -> None:
        if self._is_full():
            self._wake()
        self.calls.discard(number)
        self._paused.discard(number)
        self._wake_resuming()

    def _stop(self, type_name: str) -> None:
        self.driver.reactor.hold_signals()
        self.requests.targets.pop(self._key, None)
        if self._receive is not None:
            self.driver.session.cancel_receive(self._receive)
        while self.calls:
            why = f"the peer's {self.answerer.name} has ended"
            self.answerer.cancel(self.calls.pop(), type_name, why)
        self.driver.flush()
        for call in list(self._generating):
            self._close(call)

    # Plain generators.

    def _on_ready(self, call: Generating) -> None:
        self._ready[call] = None
        self._wake()

    async def _generate(self, deadline: float) -> None:
        driver = self.driver
        if driver.session.send_ending is not None:  # Looking for a request has found that out.
            return
        if not self._ready:
            await self._wait_for(self._waiter if self._receive is None else self._receive, deadline)
            return
        if monotonic() > deadline + _LATE_SECONDS:
            raise TimedOut
        self._advance(self._ready.popitem(False)[0])
        if driver.is_overdue():
            await driver.reactor.turn()

    def _advance(self, call: Generating) -> None:
        answerer, number, end = self.answerer, call.number, monotonic() + SLICE_SECONDS
        may_go_on = answerer.may_send_item(call)
        for _ in range(SLICE_ITEMS):
            if not may_go_on or monotonic() > end:
                break
            answer = self.driver.reactor.call_unlocked(self._next, call)
            if call.is_exhausted:
                self._close(call)
                answerer.send(number, answer, RESULT)
                return
            may_go_on = answerer.send_item(call, answer)
        if not answerer.is_wanted(number):
            self._close(call)
            self._on_done(number)
            return
        self.note_paused(number, not (may_go_on and self._keeps_places))
        if may_go_on:
            self._ready[call] = None

    def _next(self, call: Generating) -> Answer:
        try:
            answer = self.answerer.encode(call.context.run(next, call.items))
        except StopIteration:
            call.is_exhausted = True
            return self.answerer.encode(None)
        except (Exception, self.driver.reactor.cancellation) as error:
            call.is_exhausted = True
            return failure(error, "the function")
        return self._fixed(answer)

    def _close(self, call: Generating) -> None:
        call.on_wake = None
        self._generating.discard(call)
        self._ready.pop(call, None)
        self.requests.running.pop(call.number, None)
        self.driver.reactor.call_unlocked(_close_items, call)


def _close_items(call: Generating) -> None:
    try:
        if hasattr(call.items, "close"):
            call.context.run(call.items.close)
    except Exception:
        logger.exception("closing a served generator failed")
