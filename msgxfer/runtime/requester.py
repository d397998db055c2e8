"""A request from start to end: sending it, and taking its answer or giving it up."""

from typing import Any

from msgxfer.codec.targets import host_target, make_target
from msgxfer.errors import (
    MessageTooLarge,
    ProtocolError,
    RemoteError,
    SerializationError,
)
from msgxfer.protocol.call_tags import RESULT, answer_tag, request_tag
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import NOT_YET, Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.tags import encode_tag


class UnserializableCall(RemoteError, SerializationError):
    """What `send` or `recv` would have raised, and also what `request` promises."""


class OversizedCall(RemoteError, MessageTooLarge):
    pass


class Request:
    number: int
    answer: bytes
    """The tag of its answer."""
    outgoing: Outgoing | None
    """Set unless it left at once."""


class Requester:
    def __init__(self, driver: Driver, sender: Sender, receiver: Receiver) -> None:
        self._driver = driver
        self._requests = driver.session.requests
        self._sender = sender
        self._receiver = receiver
        self._count = 0

    async def request(self, obj: object, tag: object, device: str | None, deadline: float) -> Any:
        request = self.begin(obj, tag, device)
        try:
            if request.outgoing is not None:
                request.outgoing.deadline = deadline
                await self._sender.finish(request.outgoing)
            # In a crowd, one read serves many, and requests that follow each other share packets.
            is_in_crowd = len(self._requests.awaited) > 1 and self._driver.has_other_work()
            answer = NOT_YET
            if not is_in_crowd:
                answer = self._receiver.take_now(request.answer, host_target(device), deadline)
            if answer is NOT_YET:
                target = make_target(None, device)
                answer = await self._receiver.receive(request.answer, target, deadline, is_in_crowd)
        except BaseException as error:
            self.abandon(request, error)
            raise
        return self.finish(request, answer)

    def begin(self, obj: object, tag: object, device: str | None) -> Request:
        """The request must then be finished or abandoned."""
        session = self._driver.session
        self._driver.check_caller_quickly()
        key = request_tag(encode_tag(tag))
        if device is not None:
            make_target(None, device)
        if not session.has_requests:
            reason = f"{session.peer} runs an earlier msgxfer, which has no serve: upgrade it"
            raise _remote(RemoteError, "NotImplementedError", reason)
        request = Request.__new__(Request)
        self._count += 1
        request.number, request.answer = self._count, answer_tag(self._count)
        try:
            request.outgoing = self._sender.begin(obj, key, request.number, False, False)
        except (SerializationError, MessageTooLarge) as error:
            kind = UnserializableCall if isinstance(error, SerializationError) else OversizedCall
            raise _remote(kind, type(error).__name__, str(error)) from error.__cause__
        self._requests.awaited.add(request.answer)
        return request

    def finish(self, request: Request, answer: Any) -> Any:
        """Call straight after the receive that gave `answer`."""
        self._requests.awaited.discard(request.answer)
        if self._receiver.label == RESULT:
            return answer
        if type(answer) is not tuple or list(map(type, answer)) != [str, str]:
            broken = ProtocolError("an answer tells of an error in the wrong form")
            self._driver.fail(broken)
            raise broken
        raise _remote(RemoteError, answer[0], answer[1])

    def abandon(self, request: Request, error: BaseException) -> None:
        """Raises what should take the place of `error`, if anything."""
        outgoing = request.outgoing
        if outgoing is not None:
            self._driver.session.writer.cancel(outgoing)
        self._requests.abandon(request.number, request.answer, not outgoing or outgoing.has_left)
        self._driver.nudge()
        if isinstance(error, SerializationError):
            raise _remote(UnserializableCall, "SerializationError", str(error)) from error


def _remote(kind: type[RemoteError], type_name: str, message: str) -> RemoteError:
    # The text may end up in a terminal, and it is the peer's.
    text = f"{type_name}: {message}" if message else type_name
    if not text.isprintable():
        text = "".join([c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text])
    error = kind(text)
    error.type_name, error.message = type_name, message
    return error
