"""Matching messages with receives, and the receiving half of flow control.

Each message is paired with the earliest receive that matches it. A pairing is provisional until
the receive's own coroutine takes the message, and only the first message of a tag can be taken.
So a receive that is cancelled at the last moment passes its message on without reordering any.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from msgxfer.errors import ProtocolError
from msgxfer.payload import Plan, Target
from msgxfer.protocol import records
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import Operation
from msgxfer.tags import Tag, decode_tag


@dataclass(frozen=True)
class MessageInfo:
    """What `probe` tells of a message. The last three are None unless it is a single array."""

    tag: Tag
    nbytes: int
    shape: tuple[int, ...] | None
    dtype: Any
    device: str | None


class Receive(Operation):
    def __init__(self, number: int, tag: bytes | None, target: Target) -> None:
        Operation.__init__(self)
        self.number = number
        # None matches every tag.
        self.tag = tag
        self.target = target
        self.message: Incoming | None = None
        # Why `target` can't take `message`.
        self.refusal: Exception | None = None
        self.committed = False


class Probe(Operation):
    def __init__(self, tag: bytes) -> None:
        Operation.__init__(self)
        self.tag = tag
        self.info: MessageInfo | None = None


class Inbox:
    def __init__(self, window: int, controls: Controls) -> None:
        self.buffered = 0
        self.messages_received = 0
        self.bytes_received = 0
        self.peer_blocked = False
        self.ended = False
        self._controls = controls
        self._credit = window
        self._owed = 0
        self._grant_from = window // 4
        self._count = 0
        self._messages: dict[bytes, deque[Incoming]] = {}
        self._unclaimed: OrderedDict[Incoming, None] = OrderedDict()
        self._is_in_order = True
        # Whether a cancellation has freed a message that isn't yet paired or listed again.
        self._is_stale = False
        self._unclaimed_by_tag: dict[bytes, deque[Incoming]] = {}
        self._unpaired: dict[bytes | None, deque[Receive]] = {}
        self._pairs: dict[Incoming, Receive] = {}
        self._probes: dict[bytes, list[Probe]] = {}
        # Woken by something that was just read, and yet to run.
        self._roused: set[Operation] = set()
        self._pulled: set[bytes] = set()
        self._pulled_for_any: bytes | None = None

    # What the callers do.

    def post(self, tag: bytes | None, target: Target) -> Receive:
        self._repair()
        self._count += 1
        receive = Receive(self._count, tag, target)
        message = self._claim(tag)
        if message is not None:
            self._pair(receive, message)
        else:
            _enqueue(self._unpaired, tag, receive)
            self._ask(tag)
        return receive

    def is_ready(self, receive: Receive) -> bool:
        """Whether the receive can go on: to its message, to its refusal, or to the end."""
        self._repair()
        self._roused.discard(receive)
        message = receive.message
        if message is None:
            return self.ended
        is_first = self._messages[message.tag][0] is message
        return is_first and (message.complete or receive.refusal is not None)

    def take(self, receive: Receive) -> None:
        self._repair()
        message = receive.message
        assert message is not None
        del self._pairs[message]
        self._remove(message)
        queue = self._messages.get(message.tag)
        if queue is not None:
            self._wake_if_ready(queue[0])

    def cancel(self, receive: Receive) -> None:
        self._roused.discard(receive)
        message = receive.message
        if message is None:
            _dequeue(self._unpaired, receive.tag, receive)
            if not self._is_stale:
                return
        else:
            del self._pairs[message]
            message.leave_out()
        survivor = self._any_open_receive()
        if survivor is not None:
            # Cancellations come in crowds, so the first receive that runs repairs for all.
            self._is_stale = True
            survivor.wake()
        elif message is None or self._is_stale:
            self._pair_again()
        else:
            self._put_back(message)

    def probe(self, tag: bytes) -> Probe:
        self._repair()
        probe = Probe(tag)
        queue = self._unclaimed_by_tag.get(tag)
        if queue is not None:
            probe.info = _describe(tag, queue[0].plan.nbytes, queue[0].plan)
        else:
            self._probes.setdefault(tag, []).append(probe)
            self._ask(tag)
        return probe

    def end_probe(self, probe: Probe) -> None:
        self._roused.discard(probe)
        waiting = self._probes.get(probe.tag)
        if waiting is not None and probe in waiting:
            waiting.remove(probe)
            if not waiting:
                del self._probes[probe.tag]

    def is_first_in_line(self, tag: bytes | None) -> bool:
        """Whether nothing that is queued could match a new receive, or come before it."""
        if self.peer_blocked or self.ended or self._is_stale:
            return False
        if not (self._unpaired or self._messages or self._probes):
            return True
        if None in self._unpaired:
            return False
        if tag is None:
            return not self._unclaimed
        return not (tag in self._unpaired or tag in self._messages or tag in self._probes)

    def is_sated(self) -> bool:
        """Whether to read no further until the woken callers have run.

        Their next receive is then posted before its message is read, and saves a copy.
        """
        return bool(self._roused) and not (self._unpaired or self._probes)

    # What the reader does.

    def admit(self, tag: bytes, cost: int) -> None:
        if self._pulled and tag in self._pulled:
            self._forget_pull(tag)
        elif self._credit < 0:
            raise ProtocolError("a message was sent with no credit left")
        self._credit -= cost
        self.buffered += cost

    def release(self, cost: int) -> None:
        self.buffered -= cost
        self._owed += cost
        unblocks = self.peer_blocked and self._credit < 0 <= self._credit + self._owed
        if self._owed >= self._grant_from or unblocks:
            self._grant()

    def count_received(self, nbytes: int) -> None:
        self.messages_received += 1
        self.bytes_received += nbytes

    def arrive(self, message: Incoming) -> None:
        self._repair()
        tag = message.tag
        _enqueue(self._messages, tag, message)
        receive = self._earliest_unpaired(tag)
        if receive is None:
            self._unclaimed[message] = None
            _enqueue(self._unclaimed_by_tag, tag, message)
        else:
            _dequeue(self._unpaired, receive.tag, receive)
            self._pair(receive, message)
            self._wake_if_ready(message)
        if self._probes:
            self._answer_probes(tag, message.plan.nbytes, message.plan)
        if None in self._unpaired:
            self._ask(None)

    def complete(self, message: Incoming) -> None:
        self._repair()
        message.complete = True
        self.count_received(message.plan.nbytes)
        self._wake_if_ready(message)

    def withdraw(self, message: Incoming | None, cost: int) -> None:
        """Forget the message under way. It is None while its header is incomplete."""
        # An interrupt can come between reading a header and queueing its message.
        if message is None or message not in self._messages.get(message.tag, ()):
            self.release(cost)
        else:
            message.discard()
            self._remove(message)
            receive = self._pairs.pop(message, None)
            if receive is not None:
                _enqueue(self._unpaired, receive.tag, receive)
        self._pair_again()

    def on_offer(self, tag: bytes, number: int, nbytes: int, plan: Plan | None) -> None:
        self.peer_blocked = True
        self._grant()
        self._repair()
        self._answer_probes(tag, nbytes, plan)
        if tag in self._pulled:
            return
        if tag not in self._unpaired:
            if None not in self._unpaired or self._pulled_for_any is not None:
                return
            self._pulled_for_any = tag
        self._pulled.add(tag)
        self._controls.add(records.PULL, tag, number)

    def on_retract(self, tag: bytes) -> None:
        self._forget_pull(tag)
        if None in self._unpaired:
            self._ask(None)

    def end(self) -> None:
        """No more messages will come."""
        self.ended = True
        self.peer_blocked = False
        for receives in self._unpaired.values():
            for receive in receives:
                receive.wake()
        for probes in self._probes.values():
            for probe in probes:
                probe.wake()

    def drop_unread(self) -> None:
        self._messages.clear()
        self._unclaimed.clear()
        self._unclaimed_by_tag.clear()

    # Pairing.

    def _claim(self, tag: bytes | None) -> Incoming | None:
        if tag is None and self._unclaimed:
            if not self._is_in_order:
                self._list_unclaimed()
            tag = next(iter(self._unclaimed)).tag
        if tag is None or tag not in self._unclaimed_by_tag:
            return None
        message = self._unclaimed_by_tag[tag][0]
        _dequeue(self._unclaimed_by_tag, tag, message)
        del self._unclaimed[message]
        return message

    def _earliest_unpaired(self, tag: bytes) -> Receive | None:
        tagged = self._unpaired.get(tag)
        wild = self._unpaired.get(None)
        if wild is not None and (tagged is None or wild[0].number < tagged[0].number):
            return wild[0]
        return None if tagged is None else tagged[0]

    def _pair(self, receive: Receive, message: Incoming) -> None:
        receive.message = message
        self._pairs[message] = receive
        receive.refusal = message.land_for(receive.target)

    def _any_open_receive(self) -> Receive | None:
        for queue in self._unpaired.values():
            return queue[0]
        for receive in self._pairs.values():
            if not receive.committed:
                return receive
        return None

    def _put_back(self, message: Incoming) -> None:
        """Return a message that no other receive can want, which is the first of its tag's."""
        if self._unclaimed and next(iter(self._unclaimed)).number < message.number:
            self._is_in_order = False
        self._unclaimed[message] = None
        self._unclaimed.move_to_end(message, last=False)
        self._unclaimed_by_tag.setdefault(message.tag, deque()).appendleft(message)
        self._answer_probes(message.tag, message.plan.nbytes, message.plan)

    def _repair(self) -> None:
        if self._is_stale:
            self._pair_again()

    def _pair_again(self) -> None:
        """Redo the pairings from scratch. Only cancellations and withdrawals need this."""
        self._is_stale = False
        before = self._pairs
        self._pairs = {message: owner for message, owner in before.items() if owner.committed}
        receives = [receive for receive in before.values() if not receive.committed]
        for queue in self._unpaired.values():
            receives.extend(queue)
        self._unpaired = {}
        self._list_unclaimed()
        chosen = [(receive, self._claim(receive.tag)) for receive in sorted(receives, key=_age)]
        # Every `out` is vacated before any is filled again.
        for receive, message in chosen:
            if receive.message is not None and receive.message is not message:
                receive.message.leave_out()
        for receive, message in chosen:
            if message is not None:
                self._pair(receive, message)
                self._wake_if_ready(message)
                continue
            receive.message = receive.refusal = None
            _enqueue(self._unpaired, receive.tag, receive)
            self._ask(receive.tag)
            if self.ended:
                receive.wake()
        for tag in self._probes.keys() & self._unclaimed_by_tag.keys():
            plan = self._unclaimed_by_tag[tag][0].plan
            self._answer_probes(tag, plan.nbytes, plan)

    def _list_unclaimed(self) -> None:
        free = [m for queue in self._messages.values() for m in queue if m not in self._pairs]
        free.sort(key=_age)
        self._unclaimed = OrderedDict.fromkeys(free)
        self._is_in_order = True
        self._unclaimed_by_tag = {}
        for message in free:
            _enqueue(self._unclaimed_by_tag, message.tag, message)

    def _wake_if_ready(self, message: Incoming) -> None:
        receive = self._pairs.get(message)
        if receive is not None and not receive.committed and self.is_ready(receive):
            self._roused.add(receive)
            receive.wake()

    def _remove(self, message: Incoming) -> None:
        _dequeue(self._messages, message.tag, message)
        self.release(message.cost)

    def _answer_probes(self, tag: bytes, nbytes: int, plan: Plan | None) -> None:
        for probe in self._probes.pop(tag, ()):
            probe.info = _describe(tag, nbytes, plan)
            self._roused.add(probe)
            probe.wake()

    # Credit and rendezvous.

    def _grant(self) -> None:
        if self._owed and not self.ended:
            self._controls.grant(self._owed)
            self._credit += self._owed
            self._owed = 0

    def _ask(self, tag: bytes | None) -> None:
        """Offers aren't remembered, since they have no bound. Have the peer repeat one."""
        if not self.peer_blocked:
            return
        if tag is not None:
            self._controls.add(records.ASK, tag)
        elif self._pulled_for_any is None:
            self._controls.add(records.ASK_ANY)

    def _forget_pull(self, tag: bytes) -> None:
        self._pulled.discard(tag)
        self._controls.discard(records.PULL, tag)
        if self._pulled_for_any == tag:
            self._pulled_for_any = None


def _describe(tag: bytes, nbytes: int, plan: Plan | None) -> MessageInfo:
    if plan is None:
        return MessageInfo(decode_tag(tag), nbytes, None, None, None)
    return MessageInfo(decode_tag(tag), nbytes, *plan.describe())


def _age(entry: Receive | Incoming) -> int:
    return entry.number


def _enqueue(queues: dict[Any, deque[Any]], tag: bytes | None, entry: object) -> None:
    queue = queues.get(tag)
    if queue is None:
        queue = queues[tag] = deque()
    queue.append(entry)


def _dequeue(queues: dict[Any, deque[Any]], tag: bytes | None, entry: object) -> None:
    queue = queues[tag]
    if len(queue) == 1:
        del queues[tag]
    else:
        queue.remove(entry)
