"""Sending the answers of one `serve`, each as it was when it was returned or yielded."""

import contextlib
import logging
import traceback
from collections.abc import Callable
from functools import partial

from msgxfer.errors import ConnectionLost, EndpointClosed, MessageTooLarge, call_name
from msgxfer.frames import Encoded
from msgxfer.payload import Part, PartQueue
from msgxfer.protocol.call_tags import FAILURE, ITEM, UNAVAILABLE, answer_tag
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.requests import Running, weight_of
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.sender import Sender
from msgxfer.snapshots import Snapshot, without_live_sources
from msgxfer.system.intrinsics import monotonic

logger = logging.getLogger("msgxfer")

_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 32_000
# Between two looks for word that a stream's reader has left. One costs a quarter of a small item.
_SOCKET_LOOK_SECONDS = 20e-6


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
    """Requests go by their numbers. `on_done` gets each, once its last answer has left or won't."""

    def __init__(
        self,
        driver: Driver,
        sender: Sender,
        tag: object,
        tracebacks: bool,
        on_done: Callable[[int], None],
    ) -> None:
        self.name = call_name("serve", tag)
        self._driver = driver
        self._session = driver.session
        self._requests = driver.session.requests
        self._open = driver.session.requests.open
        self._sender = sender
        self._tracebacks = tracebacks
        self._on_done = on_done
        self._look = driver.stream.wire.spin
        self._look_seconds = 0.0 if driver.stream.name == "shm" else _SOCKET_LOOK_SECONDS
        self._look_due = 0.0

    def is_wanted(self, number: int) -> bool:
        return number in self._open and self._session.send_ending is None

    def may_send_item(self, call: Running) -> bool:
        """Whether its last item has left, and its reader has room for another."""
        is_between = self._open.get(call.number, call) is None
        return is_between and call.sent < call.limit and self._session.send_ending is None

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

    def send(self, number: int, answer: Answer, label: int) -> None:
        """Call once the result and its request have been let go of, so that they need no copy."""
        encoded, error, answer.encoded, answer.error = answer.encoded, answer.error, None, None
        if encoded is not None:
            try:
                outgoing = self._post(number, encoded, label)
                if outgoing is not None and not (answer.is_fixed or outgoing.done):
                    self._sender.detach(outgoing, encoded)
                elif outgoing is not None and label == ITEM:
                    self._driver.flush()
                if outgoing is not None or label != ITEM:
                    self._watch(number, outgoing)
                return
            except (MessageTooLarge, MemoryError) as raised:
                self._withdraw(number)
                error = raised
        assert error is not None
        self._fail(number, error, answer.culprit)

    def send_item(self, call: Running, answer: Answer) -> bool:
        """Returns whether another may follow at once."""
        if answer.encoded is not None:
            call.sent += weight_of(len(answer.encoded[0]) + answer.encoded[2])
        self.send(call.number, answer, ITEM)
        if (now := monotonic()) > self._look_due and not self._session.over:
            self._look_due = now + self._look_seconds
            # A read that finds nothing would end a TCP burst.
            if self._look(True, False, 0.0):
                self._driver.look_for_close()
        return self.may_send_item(call)

    def cancel(self, number: int, type_name: str, why: str) -> None:
        """Tell the caller that no answer will come. That goes by itself if it can't go at once."""
        self._driver.reactor.hold_signals()
        self._withdraw(number)
        self._post_error(number, UNAVAILABLE, type_name, why, "")
        self._open.pop(number, None)
        self._requests.wake(number)
        self._driver.schedule()

    def refuse(self, number: int) -> None:
        self.cancel(number, "Unavailable", "the peer's listener is closing")

    def _fail(self, number: int, error: BaseException, culprit: str) -> None:
        """Log the error here, and tell the caller."""
        self._driver.reactor.hold_signals()
        endings = EndpointClosed, ConnectionLost, self._driver.reactor.cancellation
        if isinstance(error, endings) and not self.is_wanted(number):
            self._on_left(number, None)
            return
        logger.error("%s for %s: %s failed", self.name, self._session.peer, culprit, exc_info=error)
        try:
            message = str(error)[:_LONGEST_MESSAGE]
        except Exception:
            message = ""
        where = None
        if self._tracebacks:
            where = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
        self._watch(number, self._post_error(number, FAILURE, type(error).__name__, message, where))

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
        if outgoing is None or outgoing.label != ITEM:
            self._open.pop(number, None)
            self._on_done(number)
        elif number in self._open:
            self._open[number] = None
        self._requests.wake(number)

    def _withdraw(self, number: int) -> None:
        stage = self._open.get(number)
        if isinstance(stage, Outgoing):
            stage.on_wake = None
            self._session.writer.cancel(stage)
        elif isinstance(stage, Incoming):
            self._session.inbox.forget(stage)

    def _post_error(
        self, number: int, label: int, type_name: str, message: str, where: str | None
    ) -> Outgoing | None:
        for texts in ((message, where), (message[:100], where and ""), ("", "")):
            with contextlib.suppress(MessageTooLarge):
                return self._post(number, self._sender.encoding.encode((type_name, *texts)), label)
        return None

    def _post(self, number: int, encoded: Encoded, label: int) -> Outgoing | None:
        if not self.is_wanted(number):
            PartQueue(encoded[1]).close()
            return None
        try:
            outgoing = self._sender.post(encoded, answer_tag(number), label, None, False)
        except (EndpointClosed, ConnectionLost):
            return None  # `serve` finds that out by itself.
        if outgoing is not None and number in self._open:
            self._open[number] = outgoing
        elif outgoing is not None:  # Posting reads a little, and found that it was given up.
            self._session.writer.cancel(outgoing)
        return outgoing


def _may_change(parts: list[Part]) -> bool:
    return len(parts) > 1 or (len(parts) == 1 and type(parts[0]) is not bytes)
