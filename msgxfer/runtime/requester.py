"""A request from start to end: sending it, and taking its answer or giving it up."""

from functools import partial
from typing import Any

from msgxfer.errors import MessageTooLarge, ProtocolError, RemoteError, SerializationError
from msgxfer.frames import Encoded
from msgxfer.protocol.call_tags import RESULT, answer_tag
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.sink import Target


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
        try:
            outgoing = self._sender.post(encoded, key, number, None, False)
        except MessageTooLarge as error:
            raise _refused_here(error) from None
        del encoded
        requests.awaited.add(answer)
        try:
            if outgoing is not None:
                outgoing.deadline = deadline
                await self._sender.finish(outgoing)
            # In a crowd, one read serves many, and requests that follow each other share packets.
            is_in_crowd = len(requests.awaited) > 1 and driver.has_other_work()
            delivery = None if is_in_crowd else self._receiver.take_now(answer, target, deadline)
            if delivery is None:
                receive = self._receiver.new_receive(answer, target, deadline)
                delivery = await self._receiver.take(receive, is_in_crowd)
        except BaseException:
            requests.abandon(number, answer, outgoing is None or outgoing.has_left)
            driver.schedule()
            raise
        requests.awaited.discard(answer)
        return delivery

    def result_of(self, delivery: Delivery) -> Any:
        try:
            answer = delivery.build(self._allow_pickle, False).committed
        except SerializationError as error:
            raise _refused_here(error) from error
        if delivery.label == RESULT:
            return answer
        if type(answer) is not tuple or list(map(type, answer)) != [str, str]:
            broken = ProtocolError("an answer tells of an error in the wrong form")
            self._driver.reactor.call_locked(partial(self._driver.fail, broken))
            raise broken
        raise _remote(RemoteError, answer[0], answer[1])


def _refused_here(error: Exception) -> RemoteError:
    if not isinstance(error, SerializationError):
        return _remote(OversizedCall, "MessageTooLarge", str(error))
    refusal: Any = _remote(UnserializableCall, "SerializationError", str(error))
    refusal.serialized = error.serialized
    return refusal  # type: ignore[no-any-return]


def _remote(kind: type[RemoteError], type_name: str, message: str) -> RemoteError:
    # The text may end up in a terminal, and it is the peer's.
    text = f"{type_name}: {message}" if message else type_name
    if not text.isprintable():
        text = "".join([c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text])
    error = kind(text)
    error.type_name, error.message = type_name, message
    return error
