"""Answering the requests of one `serve`, however its function is run."""

import contextlib
import logging

from msgxfer.errors import ConnectionLost, EndpointClosed, Error, MessageTooLarge, call_name
from msgxfer.frames import Encoded
from msgxfer.payload import Part, PartQueue
from msgxfer.protocol.call_tags import FAILURE, RESULT, answer_tag, request_tag
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.snapshots import Snapshot, without_live_sources
from msgxfer.tags import encode_tag

logger = logging.getLogger("msgxfer")

_LONGEST_MESSAGE = 4000
# Of a larger answer, too little could leave at once to be worth the try.
_MOST_AT_ONCE = 32 * 2**20


class Answerer:
    """A method that returns an Outgoing has an answer under way, which `finish` sees through."""

    def __init__(self, driver: Driver, sender: Sender, receiver: Receiver, tag: object) -> None:
        self.key = request_tag(encode_tag(tag))
        self.name = call_name("serve", tag)
        self._driver = driver
        self._session = driver.session
        self._open = driver.session.requests.open
        self._sender = sender
        self._receiver = receiver

    def accept(self) -> int:
        """Return the number of the request that the receiver has just been given."""
        number = self._receiver.label
        if number in self._open:
            self._open[number] = None
        return number

    def refuse(self, error: Error) -> tuple[int, Outgoing | None]:
        """Answer the request that the receiver has just failed to rebuild."""
        message = self._open.get(self._receiver.label)
        if isinstance(message, Incoming):
            self._session.inbox.forget(message)
        number = self.accept()
        return number, self.fail(number, error, "a request")

    def is_wanted(self, number: int) -> bool:
        return number in self._open and self._session.send_ending is None

    def encode(self, result: object) -> Encoded | Exception:
        """Call as the function returns. Then let go of the result and the request, and `answer`."""
        try:
            header, parts, nbytes = encoded = self._sender.encode(result)
            return (header, without_live_sources(parts), nbytes) if _may_change(parts) else encoded
        except Exception as error:
            return error

    def answer(self, number: int, encoded: Encoded | Exception, is_fixed: bool) -> Outgoing | None:
        """Unless it `is_fixed` already, what can't leave now is copied, if it could change."""
        if isinstance(encoded, Exception):
            return self.fail(number, encoded, "an answer")
        try:
            writer, parts = self._session.writer, encoded[1]
            outgoing = self._send(number, encoded, RESULT)
            if outgoing is None or is_fixed or not _may_change(parts):
                return outgoing
            if encoded[2] < min(writer.channels_from, _MOST_AT_ONCE):
                self._driver.work_for(outgoing)
            if not outgoing.done:
                writer.replace_unsent(outgoing, Snapshot(parts))
            return outgoing
        except Exception as error:
            self._withdraw(number)
            return self.fail(number, error, "an answer")

    def fail(
        self, number: int, error: BaseException, what: str = "the function"
    ) -> Outgoing | None:
        """Log the error here, and tell the caller its type and its message."""
        if isinstance(error, (EndpointClosed, ConnectionLost)) and not self.is_wanted(number):
            self._open.pop(number, None)
            return None
        logger.error("%s for %s: %s failed", self.name, self._session.peer, what, exc_info=error)
        try:
            message = str(error)[:_LONGEST_MESSAGE]
        except Exception:
            message = ""
        return self._send_failure(number, type(error).__name__, message)

    def cancel(self, number: int) -> None:
        """Tell the caller that no answer will come. That goes by itself if it can't go at once."""
        self._withdraw(number)
        self._send_failure(number, "CancelledError", f"the peer's {self.name} was cancelled")
        self._open.pop(number, None)
        self._driver.nudge()

    async def finish(self, number: int, outgoing: Outgoing) -> None:
        try:
            await self._sender.finish(outgoing)
        except (ConnectionError, Error) as error:
            if (failure := self.fail(number, error, "an answer")) is not None:
                with contextlib.suppress(Error):
                    await self._sender.finish(failure)
        self._open.pop(number, None)

    def _withdraw(self, number: int) -> None:
        outgoing = self._open.get(number)
        if isinstance(outgoing, Outgoing):
            self._session.writer.cancel(outgoing)

    def _send_failure(self, number: int, type_name: str, message: str) -> Outgoing | None:
        for shorter in (message, message[:100], ""):
            with contextlib.suppress(MessageTooLarge):
                return self._send(number, self._sender.encode((type_name, shorter)), FAILURE)
        return None

    def _send(self, number: int, encoded: Encoded, label: int) -> Outgoing | None:
        outgoing = None
        if self.is_wanted(number):
            try:
                outgoing = self._sender.post(encoded, answer_tag(number), label, None, False)
            except (EndpointClosed, ConnectionLost):
                outgoing = None  # `serve` finds that out by itself.
        else:
            PartQueue(encoded[1]).close()
        if outgoing is None:
            self._open.pop(number, None)
        else:
            self._open[number] = outgoing
        return outgoing


def fixed(encoded: Encoded | Exception) -> Encoded | Exception:
    """The same answer, with a copy of all that could change."""
    if isinstance(encoded, Exception) or not _may_change(encoded[1]):
        return encoded
    header, parts, nbytes = encoded
    try:
        return header, list(map(Snapshot(parts), parts)), nbytes
    except MemoryError as error:
        return error


def _may_change(parts: list[Part]) -> bool:
    return len(parts) > 1 or (len(parts) == 1 and type(parts[0]) is not bytes)
