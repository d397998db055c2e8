"""`request` and `serve`, from a thread that blocks."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from types import CoroutineType
from typing import Any

from msgxfer.errors import (
    DeviceError,
    EndpointClosed,
    Error,
    SerializationError,
    call_name,
    name_call,
)
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.answerer import Answerer, fixed
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.requester import Requester
from msgxfer.runtime.sender import Sender
from msgxfer.sync.background import has_other_threads
from msgxfer.sync.calls import Calls, deadline_of, timed_out
from msgxfer.system.intrinsics import monotonic

_NOT_PLAIN = "a blocking serve needs a plain function, not an async one"
# How long `serve` goes on past its deadline with requests that are already there.
_LATE_SECONDS = 0.05


class Requests:
    def __init__(self, calls: Calls, driver: Driver, sender: Sender, requester: Requester) -> None:
        self._calls = calls
        self._driver = driver
        self._sender = sender
        self._requester = requester

    def request(self, obj: object, tag: object, device: str | None, timeout: float | None) -> Any:
        deadline, calls = deadline_of(timeout), self._calls
        calls.enter()
        try:
            calls.turn_if_overdue()
            if calls.always_runs:
                return calls.see_through(self._requester.request(obj, tag, device, deadline))
            return self._request(obj, tag, device, deadline)
        except TimedOut:
            why = f"no answer came from {self._driver.session.peer}"
            raise timed_out(call_name("request", tag), timeout, why) from None
        except Error as error:
            name_call(error, "request", tag)
            raise
        finally:
            calls.leave()

    def serve(
        self,
        answerer: Answerer,
        function: Callable[[Any], Any],
        device: str | None,
        timeout: float | None,
    ) -> None:
        if inspect.iscoroutinefunction(function):
            raise TypeError(_NOT_PLAIN)
        deadline = deadline_of(timeout)
        try:
            while monotonic() < deadline + _LATE_SECONDS:
                self._serve_one(answerer, function, device, deadline)
            raise TimedOut
        except TimedOut:
            why = f"the connection to {self._driver.session.peer} is still open"
            raise timed_out(answerer.name, timeout, why) from None
        except EndpointClosed:
            pass
        except Error as error:
            name_call(error, answerer.name)
            raise

    def _request(self, obj: object, tag: object, device: str | None, deadline: float) -> Any:
        request = self._requester.begin(obj, tag, device)
        try:
            if request.outgoing is not None:
                request.outgoing.deadline = deadline
                self._calls.see_through(self._sender.finish(request.outgoing))
            answer = self._calls.take(request.answer, None, device, deadline)
        except BaseException as error:
            try:
                self._requester.abandon(request, error)
            finally:
                self._calls.flush()
            raise
        return self._requester.finish(request, answer)

    def _serve_one(
        self, answerer: Answerer, function: Callable[[Any], Any], device: Any, deadline: float
    ) -> None:
        """The function runs without the lock, so that it can make calls of its own."""
        self._calls.enter()
        try:
            try:
                request = self._calls.take(answerer.key, None, device, deadline)
            except (SerializationError, DeviceError) as error:
                number, outgoing = answerer.refuse(error)
                self._finish(answerer, number, outgoing)
                return
            number = answerer.accept()
            if not answerer.is_wanted(number):
                return
        finally:
            self._calls.leave()
        try:
            result = copy_context().run(function, request)
            if type(result) is CoroutineType:
                result.close()
                raise TypeError(_NOT_PLAIN)
        except BaseException as error:
            self._answer(answerer, number, None, False, error)
            if not isinstance(error, Exception):
                raise
            return
        try:
            encoded = answerer.encode(result)
            request = result = None
            # Other threads of the program run while this one waits for the lock, or writes.
            if is_fixed := has_other_threads():
                encoded = fixed(encoded)
        except BaseException as error:
            self._answer(answerer, number, None, False, error)
            raise
        self._answer(answerer, number, encoded, is_fixed, None)

    def _answer(
        self, answerer: Answerer, number: int, encoded: Any, is_fixed: bool, error: Any
    ) -> None:
        self._calls.enter()
        try:
            self._calls.turn_if_overdue()
            if error is None and not self._calls.always_runs:
                outgoing = answerer.answer(number, encoded, is_fixed)
            else:
                begin = self._begin(answerer, number, encoded, is_fixed, error)
                outgoing = self._calls.see_through(begin)
            self._finish(answerer, number, outgoing)
        except BaseException:
            answerer.cancel(number)
            self._calls.flush()
            raise
        finally:
            self._calls.leave()

    async def _begin(
        self, answerer: Answerer, number: int, encoded: Any, is_fixed: bool, error: Any
    ) -> Outgoing | None:
        if error is not None:
            return answerer.fail(number, error)
        return answerer.answer(number, encoded, is_fixed)

    def _finish(self, answerer: Answerer, number: int, outgoing: Outgoing | None) -> None:
        if outgoing is not None:
            self._calls.see_through(answerer.finish(number, outgoing))
