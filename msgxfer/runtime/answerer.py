"""Sending the answers of one `serve`, each as it was when its function returned."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

from msgxfer.errors import ConnectionLost, EndpointClosed, MessageTooLarge, call_name
from msgxfer.frames import Encoded
from msgxfer.payload import Part, PartQueue
from msgxfer.protocol.call_tags import FAILURE, RESULT, answer_tag
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.sender import Sender
from msgxfer.snapshots import Snapshot, without_live_sources

logger = logging.getLogger("msgxfer")

_LONGEST_MESSAGE = 4000
# Of a larger answer, too little could leave at once to be worth the try.
_MOST_AT_ONCE = 32 * 2**20


class Answer:
    """What a call came to: a result that is encoded already, or an error and what raised it."""

    encoded: Encoded | None
    is_fixed: bool
    """Whether nothing that the program does can change the result any more."""
    error: BaseException | None
    culprit: str

    def fix(self) -> None:
        """Copy all that could change. Call once the result and its request have been let go of."""
        if self.encoded is not None and not self.is_fixed:
            header, parts, nbytes = self.encoded
            try:
                self.encoded = header, list(map(Snapshot(parts), parts)), nbytes
            except MemoryError as error:
                self.encoded, self.error = None, error
            self.is_fixed = True


def failure(error: BaseException, culprit: str) -> Answer:
    answer = Answer.__new__(Answer)
    answer.encoded, answer.is_fixed, answer.error, answer.culprit = None, True, error, culprit
    return answer


class Answerer:
    """Requests go by their numbers. `on_done` gets each, once its answer has left or won't."""

    def __init__(
        self, driver: Driver, sender: Sender, tag: object, on_done: Callable[[int], None]
    ) -> None:
        self.name = call_name("serve", tag)
        self._driver = driver
        self._session = driver.session
        self._open = driver.session.requests.open
        self._sender = sender
        self._on_done = on_done

    def is_wanted(self, number: int) -> bool:
        return number in self._open and self._session.send_ending is None

    def encode(self, result: object) -> Answer:
        """Call as the function returns. This needs no lock."""
        try:
            header, parts, nbytes = encoded = self._sender.encoding.encode(result)
            is_fixed = not _may_change(parts)
            if not is_fixed:
                encoded = header, without_live_sources(parts), nbytes
        except Exception as error:
            return failure(error, "an answer")
        answer = Answer.__new__(Answer)  # Compiled, this is much quicker than calling the class.
        answer.encoded, answer.is_fixed, answer.error = encoded, is_fixed, None
        answer.culprit = "an answer"
        return answer

    def send(self, number: int, answer: Answer) -> None:
        """Call once the result and its request have been let go of, so that they need no copy."""
        encoded, error, answer.encoded, answer.error = answer.encoded, answer.error, None, None
        if encoded is not None:
            try:
                outgoing = self._post(number, encoded, RESULT)
                if outgoing is not None and not answer.is_fixed:
                    self._fix_the_rest(outgoing, encoded)
                self._watch(number, outgoing)
                return
            except (MessageTooLarge, MemoryError) as raised:
                self._withdraw(number)
                error = raised
        assert error is not None
        self._fail(number, error, answer.culprit)

    def cancel(self, number: int, cause: BaseException) -> None:
        """Tell the caller that no answer will come. That goes by itself if it can't go at once."""
        self._withdraw(number)
        self._post_error(number, type(cause).__name__, f"the peer's {self.name} was cancelled")
        self._open.pop(number, None)
        self._driver.schedule()

    def _fix_the_rest(self, outgoing: Outgoing, encoded: Encoded) -> None:
        writer = self._session.writer
        self._driver.reactor.hold_signals()
        if encoded[2] < min(writer.channels_from, _MOST_AT_ONCE):
            self._driver.work_for(outgoing)
        if not outgoing.done:
            writer.replace_unsent(outgoing, Snapshot(encoded[1]))

    def _fail(self, number: int, error: BaseException, culprit: str) -> None:
        """Log the error here, and tell the caller its type and its message."""
        self._driver.reactor.hold_signals()
        if self.is_wanted(number) or not isinstance(error, (EndpointClosed, ConnectionLost)):
            peer = self._session.peer
            logger.error("%s for %s: %s failed", self.name, peer, culprit, exc_info=error)
        try:
            message = str(error)[:_LONGEST_MESSAGE]
        except Exception:
            message = ""
        self._watch(number, self._post_error(number, type(error).__name__, message))

    def _watch(self, number: int, outgoing: Outgoing | None) -> None:
        if outgoing is None or outgoing.done:
            self._on_left(number, outgoing)
        else:
            outgoing.on_wake = partial(self._on_left, number, outgoing)

    def _on_left(self, number: int, outgoing: Outgoing | None) -> None:
        if outgoing is not None:
            outgoing.on_wake = None
            if outgoing.error is not None and self.is_wanted(number):
                # Not from within the writer.
                tell = partial(self._fail, number, outgoing.take_error(), "an answer")
                self._driver.reactor.call_soon(tell)
                return
        self._open.pop(number, None)
        self._on_done(number)

    def _withdraw(self, number: int) -> None:
        outgoing = self._open.get(number)
        if isinstance(outgoing, Outgoing):
            outgoing.on_wake = None
            self._session.writer.cancel(outgoing)

    def _post_error(self, number: int, type_name: str, message: str) -> Outgoing | None:
        for shorter in (message, message[:100], ""):
            with contextlib.suppress(MessageTooLarge):
                return self._post(
                    number, self._sender.encoding.encode((type_name, shorter)), FAILURE
                )
        return None

    def _post(self, number: int, encoded: Encoded, label: int) -> Outgoing | None:
        if not self.is_wanted(number):
            PartQueue(encoded[1]).close()
            return None
        try:
            outgoing = self._sender.post(encoded, answer_tag(number), label, None, False)
        except (EndpointClosed, ConnectionLost):
            return None  # `serve` finds that out by itself.
        if outgoing is not None:
            self._open[number] = outgoing
        return outgoing


def _may_change(parts: list[Part]) -> bool:
    return len(parts) > 1 or (len(parts) == 1 and type(parts[0]) is not bytes)
