"""The requests that are under way, in both directions.

A request is a message like any other, except that a large one takes its place in line only when it
is whole. An answer takes no credit, since it was asked for. If nobody waits for it, it is dropped.
"""

from msgxfer.protocol import records
from msgxfer.protocol.call_tags import as_small, is_answer, is_large_request
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.inbox import Inbox
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.writer import Writer


class Requests:
    def __init__(self, inbox: Inbox, writer: Writer, controls: Controls) -> None:
        # The tags of the answers that this side's callers wait for.
        self.awaited: set[bytes] = set()
        # The peer's, by number, for as long as it wants an answer: the request while it waits,
        # then nothing, then the answer while that waits.
        self.open: dict[int, Incoming | Outgoing | None] = {}
        self._inbox = inbox
        self._writer = writer
        self._controls = controls

    def abandon(self, number: int, answer: bytes, has_left: bool) -> None:
        """Give up one of this side's."""
        self.awaited.discard(answer)
        if (message := self._inbox.first_of(answer)) is not None:
            self._inbox.forget(message)
        if has_left:
            self._controls.add_one_of_many(records.ABANDON, number)

    def restore(self, message: Incoming) -> None:
        """Put back a request that was taken, if its caller still waits. An answer's doesn't."""
        if not is_answer(message.tag) and message.label in self.open:
            self.open[message.label] = message
            self._inbox.restore(message)

    def on_abandon(self, number: int) -> None:
        stage = self.open.pop(number, None)
        if isinstance(stage, Incoming):
            self._inbox.forget(stage)
        elif stage is not None:
            self._writer.cancel(stage)

    def arrive(self, message: Incoming) -> None:
        """Its header has come."""
        if is_answer(message.tag):
            if message.tag in self.awaited and self._inbox.first_of(message.tag) is None:
                self._inbox.arrive(message)
            else:
                message.drop()
        elif not is_large_request(message.tag):
            self.open[message.label] = message
            self._inbox.arrive(message)

    def complete(self, message: Incoming) -> None:
        if is_large_request(message.tag):
            message.tag = as_small(message.tag)
            self.arrive(message)
        self._inbox.complete(message)

    def withdraw(self, message: Incoming) -> None:
        if self.open.get(message.label) is message:
            del self.open[message.label]
