"""The loop of `serve`, on either face: take a request, call the function, and send its answer."""

import inspect
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

from msgxfer.codec.targets import target_on
from msgxfer.errors import DeviceError, SerializationError
from msgxfer.protocol.call_tags import request_tag
from msgxfer.protocol.operation import Operation
from msgxfer.runtime.answerer import Answer, Answerer, failure
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.system.intrinsics import monotonic
from msgxfer.tags import encode_tag

NOT_PLAIN = "a blocking serve needs a plain function, not an async one"
# How long it goes on past its deadline with requests that are already there.
_LATE_SECONDS = 0.05


class Server:
    """By itself it takes plain functions. A face adds what only it can do."""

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
    ) -> None:
        if not callable(function):
            raise TypeError(f"serve needs a function, not {type(function).__name__}")
        target_on(device)
        self.answerer = Answerer(driver, sender, tag, self._on_done)
        # The requests that have been taken, and whose answers haven't left.
        self.calls: set[int] = set()
        self._driver = driver
        self._receiver = receiver
        self._allow_pickle = allow_pickle
        self._function = function
        self._key = request_tag(encode_tag(tag))
        self._device = device
        self._concurrency = concurrency
        self._waiter = Operation()

    async def run(self, deadline: float) -> None:
        """Raises what ended the connection, or TimedOut."""
        driver, receiver, key = self._driver, self._receiver, self._key
        session = driver.session
        driver.check_caller()
        driver.end_waiters[self._waiter] = None
        try:
            while session.send_ending is None:
                if len(self.calls) >= self._concurrency:
                    await self._wait_for_change()
                    continue
                if monotonic() > deadline + _LATE_SECONDS:
                    raise TimedOut
                if driver.is_long_overdue():
                    # Behind a slow function, word of who has given up must pass their requests.
                    driver.take_in()
                if self._device is not None:
                    driver.reactor.hold_signals()
                target = target_on(self._device)
                try:
                    delivery = receiver.take_now(key, target, deadline)
                    if delivery is None:
                        delivery = await receiver.take(receiver.new_receive(key, target, deadline))
                except ConnectionError:
                    break
                self._begin(delivery)
            # A close still finishes the answers that have begun.
            while not session.over:
                await driver.sleep(self._waiter)
            raise session.send_ending.error()  # type: ignore[union-attr]
        except BaseException as error:
            while self.calls:
                self.answerer.cancel(self.calls.pop(), error)
            raise
        finally:
            del driver.end_waiters[self._waiter]

    def await_result(self, number: int, running: Any, context: Context) -> Answer | None:
        """For a function that returned an awaitable. None means that it is answered later."""
        if inspect.iscoroutine(running):
            running.close()
        return failure(TypeError(NOT_PLAIN), "the function")

    def is_alone(self) -> bool:
        """Whether none of the program's code can run between a return and its answer's sending."""
        return True

    async def _wait_for_change(self) -> None:
        driver = self._driver
        if not driver.session.is_sending():
            await driver.sleep(self._waiter)
        elif not driver.work_for(self._waiter):
            await driver.pause(self._waiter)

    def _begin(self, delivery: Delivery) -> None:
        number, open_calls = delivery.label, self._driver.session.requests.open
        if not self.answerer.is_wanted(number):
            delivery.sink = None
            return
        open_calls[number] = None
        self.calls.add(number)
        try:
            answer = self._driver.reactor.call_unlocked(self._call, delivery)
        except BaseException:
            # A request that was interrupted before it reached its function waits for the next one.
            delivery.put_back()
            if open_calls.get(number) is not None:
                self.calls.discard(number)
            raise
        if answer is not None:
            self.answerer.send(number, answer)

    def _call(self, delivery: Delivery) -> Answer | None:
        try:
            request = delivery.build(self._allow_pickle, False).committed
        except (SerializationError, DeviceError) as error:
            return failure(error, "a request")
        context = copy_context()
        try:
            result = context.run(self._function, request)
        except (Exception, self._driver.reactor.cancellation) as error:
            return failure(error, "the function")
        if hasattr(type(result), "__await__"):
            return self.await_result(delivery.label, result, context)
        answer = self.answerer.encode(result)
        del request, result
        if not (answer.is_fixed or self.is_alone()):
            answer.fix()
        return answer

    def _on_done(self, number: int) -> None:
        if len(self.calls) >= self._concurrency:
            self._waiter.wake()
        self.calls.discard(number)
