"""A request from start to end: sending it, and taking its answer or giving it up."""

import re
from functools import partial
from typing import Any

from msgxfer.codec.targets import target_in, target_on
from msgxfer.errors import (
    BufferMismatch,
    MessageTooLarge,
    ProtocolError,
    RemoteError,
    RemoteTraceback,
    SerializationError,
    Unavailable,
)
from msgxfer.frames import Encoded
from msgxfer.protocol.call_tags import FAILURE, RESULT, STREAM_BIT, UNAVAILABLE, answer_tag
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.sink import Target
from msgxfer.snapshots import without_live_sources

# A type's name, a message, and a traceback if the server gives those.
_ERROR_FORMS = [str, str, str], [str, str, type(None)]


class UnserializableCall(RemoteError, SerializationError):
    """What `send` or `recv` would have raised, and also what `request` promises."""


class OversizedCall(RemoteError, MessageTooLarge):
    pass


class Requester:
    """A request is `encode`, `exchange` and `result_of`. Only the second needs the lock."""

    def __init__(
        self, driver: Driver, sender: Sender, receiver: Receiver, allow_pickle: bool
    ) -> None:
        self._driver = driver
        self._requests = driver.session.requests
        self._sender = sender
        self._receiver = receiver
        self._allow_pickle = allow_pickle
        self._count = 0

    def encode(self, obj: object) -> Encoded:
        try:
            return self._sender.encoding.encode(obj)
        except (SerializationError, MessageTooLarge) as error:
            raise _refused_here(error) from error.__cause__

    async def exchange(
        self, encoded: Encoded, key: bytes, target: Target, deadline: float
    ) -> Delivery:
        driver, requests = self._driver, self._requests
        self._count += 1
        number, answer = self._count, answer_tag(self._count)
        outgoing = self._post(encoded, key, number, answer)
        del encoded
        try:
            if outgoing is not None:
                outgoing.deadline = deadline
                await self._sender.finish(outgoing)
            # In a crowd, one read serves many, and requests that follow each other share packets.
            is_in_crowd = len(requests.awaited) > 1 and driver.has_other_work()
            delivery = None if is_in_crowd else self._receiver.take_now(answer, target, deadline)
            if delivery is None:
                receive = self._receiver.new_receive(answer, target, deadline)
                try:
                    delivery = await self._receiver.take(receive, is_in_crowd)
                except BufferMismatch as mismatch:
                    # It may be an error, and a result would otherwise be lost.
                    receive = self._receiver.new_receive(answer, target_on(None), deadline)
                    delivery = await self._receiver.take(receive)
                    delivery.error = delivery.error or mismatch
        except BaseException:
            requests.abandon(number, answer, outgoing is None or outgoing.has_left)
            driver.schedule()
            raise
        requests.awaited.discard(answer)
        return delivery

    def encode_for_stream(self, obj: object) -> Encoded:
        header, parts, nbytes = self.encode(obj)
        return header, without_live_sources(parts), nbytes

    def begin_stream(self, encoded: Encoded, key: bytes) -> tuple[int, Outgoing | None]:
        """Returns its number, and its request if that has yet to leave. It never waits."""
        self._driver.reactor.hold_signals()
        self._count += 1
        number = self._count | STREAM_BIT
        outgoing = self._post(encoded, key, number, answer_tag(number))
        if outgoing is not None:
            try:
                self._sender.detach(outgoing, encoded)
            except BaseException:
                self._driver.session.writer.cancel(outgoing)
                self._requests.abandon(number, answer_tag(number), outgoing.has_left)
                raise
        return number, outgoing

    def build(self, delivery: Delivery) -> Delivery:
        try:
            return delivery.build(self._allow_pickle, False)
        except SerializationError as error:
            raise _refused_here(error) from error

    def result_of(self, delivery: Delivery) -> Any:
        """Of a call's last answer."""
        answer = self.build(delivery).commit()
        if delivery.label != RESULT:
            raise self.error_of(delivery.label, answer)
        if delivery.error is not None:
            raise _with_answer(delivery.error, answer)
        return answer

    def error_of(self, label: int, answer: Any) -> Exception:
        """Of a last answer that is no result."""
        is_error = label in (FAILURE, UNAVAILABLE) and type(answer) is tuple
        if not is_error or list(map(type, answer)) not in _ERROR_FORMS:
            broken = ProtocolError("an answer tells of an error in the wrong form")
            self._driver.reactor.call_locked(partial(self._driver.fail, broken))
            return broken
        return _remote(RemoteError if label == FAILURE else Unavailable, *answer)

    def _post(self, encoded: Encoded, key: bytes, number: int, answer: bytes) -> Outgoing | None:
        try:
            outgoing = self._sender.post(encoded, key, number, None, False)
        except MessageTooLarge as error:
            raise _refused_here(error) from None
        self._requests.awaited.add(answer)
        return outgoing


def target_for(device: str | None, into: object) -> Target:
    if into is None:
        return target_on(device)
    if device is not None:
        raise TypeError("give device or into, and not both: into is filled wherever it is")
    return target_in(into)


def _with_answer(mismatch: Exception, answer: object) -> BufferMismatch:
    reason = re.split(r"\. (?:It|The message) stays queued", str(mismatch))[0]
    error = BufferMismatch(f"{reason}. The message is in this error's `answer`")
    error.answer = answer
    return error


def _refused_here(error: Exception) -> RemoteError:
    if not isinstance(error, SerializationError):
        return _remote(OversizedCall, "MessageTooLarge", str(error))
    refusal: Any = _remote(UnserializableCall, "SerializationError", str(error))
    refusal.serialized = error.serialized
    return refusal  # type: ignore[no-any-return]


def _remote(
    kind: type[RemoteError], type_name: str, message: str, traceback: str | None = ""
) -> RemoteError:
    text = f"{type_name}: {message}" if message else type_name
    if kind is Unavailable:
        text = message or type_name
    if traceback is None:
        text += ". To see where, serve with tracebacks=True"
    error = kind(_printable(text))
    error.type_name, error.message = type_name, message
    if traceback:
        error.__cause__ = RemoteTraceback("\n" + _printable(traceback.rstrip()))
    return error


def _printable(text: str) -> str:
    """It may end up in a terminal, and it is the peer's."""
    if text.isprintable():
        return text
    return "".join([c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text])
