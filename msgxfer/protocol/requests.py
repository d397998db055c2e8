"""The requests that are under way, in both directions.

A request is a message like any other, except that a large one takes its place in line only when it
is whole. So are a stream's items, but each stream also has a limit of its own, which its reader
moves on. An answer that nobody waits for is dropped.
"""

from msgxfer.protocol import records
from msgxfer.protocol.call_tags import ITEM, as_small, is_answer, is_large_request, number_of
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.inbox import Inbox
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import Operation
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.writer import Writer
from msgxfer.sink import Target

FIRST_LIMIT = 512 * 2**10
_LEAST_WEIGHT = 16 * 2**10


def weight_of(size: int) -> int:
    """What an item counts for in its stream's limit, which so bounds both bytes and items."""
    return max(size, _LEAST_WEIGHT)


class Running(Operation):
    """One of the peer's calls that takes a while. It is woken if it is given up, or may go on."""

    def __init__(self, number: int) -> None:
        Operation.__init__(self)
        self.number = number
        # The weight of its items so far. Another may follow while that is under the limit.
        self.sent = 0
        self.limit = FIRST_LIMIT


class Requests:
    def __init__(self, inbox: Inbox, writer: Writer, controls: Controls) -> None:
        # The tags of the answers that this side's callers wait for.
        self.awaited: set[bytes] = set()
        # The peer's, by number, for as long as it wants an answer: the request while it waits,
        # then nothing, then the answer while that waits.
        self.open: dict[int, Incoming | Outgoing | None] = {}
        self.running: dict[int, Running] = {}
        # By request tag, where a `serve` with a device wants them, even while it is busy.
        self.targets: dict[bytes, Target] = {}
        # Set once no further call may begin.
        self.is_draining = False
        self._inbox = inbox
        self._writer = writer
        self._controls = controls

    def abandon(self, number: int, answer: bytes, has_left: bool) -> None:
        """Give up one of this side's."""
        self.awaited.discard(answer)
        self._inbox.forget_all(answer)
        if has_left:
            self._controls.add_one_of_many(records.ABANDON, number)

    def restore(self, message: Incoming) -> None:
        """Put back a request or an answer that was taken, if its caller still waits."""
        if is_answer(message.tag):
            if message.tag in self.awaited:
                self._inbox.restore(message)
        elif message.label in self.open:
            self.open[message.label] = message
            self._inbox.restore(message)

    def on_abandon(self, number: int) -> None:
        stage = self.open.pop(number, None)
        if isinstance(stage, Incoming):
            self._inbox.forget(stage)
        elif stage is not None:
            self._writer.cancel(stage)
        self.wake(number)

    def on_allow(self, tag: bytes, limit: int) -> None:
        call = self.running.get(number_of(tag)) if is_answer(tag) else None
        if call is not None:
            call.limit = limit
            call.wake()

    def wake(self, number: int) -> None:
        if self.running and (call := self.running.get(number)) is not None:
            call.wake()

    def arrive(self, message: Incoming) -> None:
        """Its header has come."""
        inbox = self._inbox
        if is_answer(message.tag):
            last = inbox.last_of(message.tag)
            if message.tag in self.awaited and (last is None or last.label == ITEM):
                inbox.arrive(message)
            else:
                inbox.forget(message)
        elif not is_large_request(message.tag):
            self.open[message.label] = message
            inbox.arrive(message)
        elif (receive := inbox.next_receive(as_small(message.tag))) is not None:
            # Another request may get that receive, but the next is likely to want the same.
            message.direct_to(receive.target)
        elif (target := self.targets.get(as_small(message.tag))) is not None:
            message.direct_to(target)

    def complete(self, message: Incoming) -> None:
        if is_large_request(message.tag):
            message.tag = as_small(message.tag)
            self.arrive(message)
        self._inbox.complete(message)

    def withdraw(self, message: Incoming) -> None:
        if self.open.get(message.label) is message:
            del self.open[message.label]
