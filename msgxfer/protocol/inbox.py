"""Matching messages with receives, and asking for those that are out of credit.

Each message is paired with the earliest receive that matches it. A pairing is provisional until
the receive's own coroutine takes the message, and only the first message of a tag can be taken.
So a receive that is cancelled at the last moment passes its message on without reordering any.
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from msgxfer.protocol import records
from msgxfer.protocol.call_tags import (
    STREAM_BIT,
    as_large,
    as_small,
    is_answer,
    is_call,
    is_large_request,
    is_request,
    number_of,
)
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.queues import Queues
from msgxfer.protocol.window import Window
from msgxfer.sink import Copy, Plan, Target
from msgxfer.tags import Tag, decode_tag

_EARLY_CREDIT_FROM = 8 * 2**20

_age = attrgetter("number")


@dataclass(frozen=True)
class MessageInfo:
    """What `probe` and `pending` tell. The last three are None unless it is a single array."""

    tag: Tag
    nbytes: int
    shape: tuple[int, ...] | None
    dtype: Any
    device: str | None


class Receive(Operation):
    number: int
    tag: bytes | None
    """None matches every tag."""
    target: Target
    """None throws the message away."""
    message: Incoming | None
    refusal: Exception | None
    """Why `target` can't take `message`."""
    copy: Copy | None
    """Of a whole message to `target`, once that has begun."""
    is_posted: bool
    committed: bool


def new_receive(tag: bytes | None, target: Any, deadline: float) -> Receive:
    made = Receive.__new__(Receive)  # Compiled, this is much quicker than calling the class.
    made.tag, made.target, made.deadline = tag, target, deadline
    made.number = made.late_turns = 0
    made.on_wake = made.message = made.refusal = made.copy = None
    made.woken = made.is_posted = made.committed = False
    return made


class Probe(Operation):
    def __init__(self, tag: bytes) -> None:
        Operation.__init__(self)
        self.tag = tag
        self.info: MessageInfo | None = None


class Inbox:
    def __init__(self, window: int, controls: Controls) -> None:
        self.window = Window(window, controls)
        self.messages_received = 0
        self.bytes_received = 0
        self.peer_blocked = False
        self.ended = False
        # False while a caller that is woken might not run, since a signal handler is in its thread.
        self.may_pause = True
        self._controls = controls
        self._count = 0
        self._messages = Queues()
        # Without requests and answers, which no wildcard matches.
        self._unclaimed: OrderedDict[Incoming, None] = OrderedDict()
        self._is_in_order = True
        self._unclaimed_by_tag = Queues()
        self._unpaired = Queues()
        self._pairs: OrderedDict[Incoming, Receive] = OrderedDict()
        # What cancellations have freed, and isn't yet paired or listed again.
        self._freed: dict[Incoming, None] = {}
        self._probes = Queues()
        # Woken by something that was just read, and yet to run.
        self._runnable: set[Operation] = set()
        self._pulled: set[bytes] = set()
        self._pulled_for_any: bytes | None = None
        # Discards that have been woken. Having no caller, they are run from here.
        self._due: list[Receive] = []
        self._is_sweeping = False

    # What the callers do.

    def post(self, receive: Receive) -> None:
        """If this is interrupted, `cancel` puts everything right."""
        self._repair()
        self._count += 1
        receive.number = self._count
        if not self._claim_for(receive):
            self._unpaired.append(receive.tag, receive)
        receive.is_posted = True

    def discard(self, tag: bytes) -> None:
        if not self.ended or tag in self._messages.by_tag:
            receive = new_receive(tag, None, NEVER)
            receive.on_wake = partial(self._due.append, receive)
            self.post(receive)
            self._due.append(receive)
            self._sweep()

    def forget(self, message: Incoming) -> None:
        """Drop a request or an answer that nobody wants any more, unless a receive has it."""
        if message in self._freed:
            self._repair()
        if message not in self._pairs:
            self._unlist(message)
            self._remove(message)
            message.drop()
            self._wake_first_of(message.tag)

    def forget_all(self, tag: bytes) -> None:
        for message in self._messages.all_of(tag):
            self.forget(message)

    def restore(self, message: Incoming) -> None:
        """Put a message that was taken, and no longer counts for credit, back at the front."""
        self._repair()
        message.cost = 0
        self._messages.prepend(message.tag, message)
        message.leave_out()
        self._freed[message] = None
        self._pair_again()

    def needs_repair(self) -> bool:
        return bool(self._freed)

    def first_of(self, tag: bytes) -> Incoming | None:
        return self._messages.first(tag)  # type: ignore[no-any-return]

    def last_of(self, tag: bytes) -> Incoming | None:
        return self._messages.last(tag)  # type: ignore[no-any-return]

    def next_receive(self, tag: bytes) -> Receive | None:
        """The one that a message with this tag would get now."""
        return self._earliest_unpaired(tag)

    def is_ready(self, receive: Receive) -> bool:
        """Whether the receive can go on: to its message, to its refusal, or to the end."""
        self._repair()
        self._runnable.discard(receive)
        return self.ended if receive.message is None else self._can_take(receive, receive.message)

    def take(self, receive: Receive) -> None:
        self._repair()
        message = receive.message
        assert message is not None
        del self._pairs[message]
        self._remove(message)
        self._wake_first_of(message.tag)
        self._sweep()

    def take_whole(self, tag: bytes, target: Target) -> Incoming | None:
        """The tag's first message, if it is all in host memory and nobody else waits for it."""
        message = None if self._freed else self.first_of(tag)
        if message is None or not message.complete or message in self._pairs:
            return None
        if message.sink is None or message.sink.target is not None or not message.is_for(target):
            return None
        self._unlist(message)
        self._remove(message)
        return message

    def cancel(self, receive: Receive) -> None:
        self._runnable.discard(receive)
        self._unpaired.discard(receive.tag, receive)
        message = receive.message
        if message is not None:
            self._pairs.pop(message, None)
            self._freed[message] = None
            message.leave_out()
        if not receive.is_posted:
            self._free_unclaimed()
        if not self._freed:
            return
        # Cancellations come in crowds, so the first receive that runs repairs for all.
        loose = (each for each in self._pairs.values() if not each.committed)
        survivor = self._earliest_unpaired(next(iter(self._freed)).tag) or next(loose, None)
        if survivor is None:
            self._pair_again()
        else:
            survivor.wake()
            self._sweep()

    def probe(self, probe: Probe) -> None:
        self._repair()
        message = self._unclaimed_by_tag.first(probe.tag)
        if message is not None:
            probe.info = _describe(probe.tag, message.plan.nbytes, message.plan)
        else:
            self._probes.append(probe.tag, probe)
            self._ask(probe.tag)

    def end_probe(self, probe: Probe) -> None:
        self._runnable.discard(probe)
        self._probes.discard(probe.tag, probe)

    def is_first_in_line(self, tag: bytes | None) -> bool:
        """Whether nothing that is queued could match a new receive, or come before it."""
        if self.peer_blocked or self.ended or self._freed:
            return False
        receives, messages, probes = (
            self._unpaired.by_tag,
            self._messages.by_tag,
            self._probes.by_tag,
        )
        if not (receives or messages or probes):
            return True
        if None in receives and not is_call(tag):
            return False
        if tag is None:
            return not self._unclaimed
        return not (tag in receives or (messages and tag in messages) or (probes and tag in probes))

    def has_unclaimed(self) -> bool:
        """Whether there is a whole message or request that no receive has."""
        self._repair()
        queues = self._unclaimed_by_tag
        return any(queues.first(tag).complete for tag in queues.by_tag)

    def is_holding_any(self) -> bool:
        return bool(self._unclaimed_by_tag.by_tag)

    def unclaimed(self) -> list[Incoming]:
        """Oldest first, with requests and with those that aren't whole."""
        self._repair()
        return sorted(self._unclaimed_by_tag.entries(), key=_age)

    def pending(self) -> list[MessageInfo]:
        whole = [each for each in self.unclaimed() if each.complete and each.label < 0]
        return [_describe(each.tag, each.plan.nbytes, each.plan) for each in whole]

    def waiting_receives(self) -> list[Receive]:
        return [*self._unpaired.entries(), *self._pairs.values()]

    def is_reading_paused(self) -> bool:
        """Whether to read no further until the woken callers have run.

        Their next receive is then posted before its message is read, and saves a copy.
        """
        is_due = self.may_pause and bool(self._runnable)
        return is_due and not (self._unpaired.by_tag or self._probes.by_tag)

    # What the reader does.

    def admit(self, tag: bytes, cost: int) -> bool:
        """Returns whether the cost is still owed."""
        was_pulled = bool(self._pulled) and tag in self._pulled
        if was_pulled:
            self._forget_pull(tag)
        self.window.charge(cost, was_pulled)
        if was_pulled and cost > self.window.size and cost > _EARLY_CREDIT_FROM:
            # Otherwise each small message would need an offer and a pull until this one is taken.
            self.window.return_early(cost)
            return False
        return True

    def pass_through(self, nbytes: int, cost: int) -> None:
        """Account for an admitted message that went straight to its receive, in one record."""
        self._count_received(nbytes)
        self.window.release(cost, True, self.peer_blocked)

    def arrive(self, message: Incoming) -> None:
        self._repair()
        tag = message.tag
        self._messages.append(tag, message)
        receive = self._earliest_unpaired(tag)
        if receive is None:
            if message.label < 0:
                self._unclaimed[message] = None
            self._unclaimed_by_tag.append(tag, message)
        else:
            self._pair(receive, message)
            self._direct(receive, message)
        if self._probes.by_tag:
            self._answer_probes(tag, message.plan.nbytes, message.plan)
        self._ask_for_any()

    def complete(self, message: Incoming) -> None:
        self._repair()
        message.complete = True
        self._count_received(message.plan.nbytes)
        self._wake_if_ready(message)
        self._sweep()

    def withdraw(self, message: Incoming) -> None:
        """Forget an admitted message that isn't whole. It needn't have arrived."""
        self._repair()
        message.discard()
        self._remove(message)
        self._unlist(message)
        receive = self._pairs.pop(message, None)
        if receive is not None:
            receive.message = receive.refusal = None
            receive.committed = False
            if not self._claim_for(receive):
                self._unpaired.prepend(receive.tag, receive)
        self._ask_for_any()
        self._sweep()

    def on_offer(self, tag: bytes, number: int, nbytes: int, plan: Plan | None) -> None:
        self.peer_blocked = True
        self.window.grant()
        self._repair()
        self._answer_probes(tag, nbytes, plan)
        if tag in self._pulled:
            return
        if (as_small(tag) if is_large_request(tag) else tag) not in self._unpaired.by_tag:
            if (
                is_call(tag)
                or None not in self._unpaired.by_tag
                or self._pulled_for_any is not None
            ):
                return
            self._pulled_for_any = tag
        self._pulled.add(tag)
        self._controls.add(records.PULL, tag, number)

    def on_retract(self, tag: bytes) -> None:
        self._forget_pull(tag)
        self._ask_for_any()

    def end(self) -> None:
        """No more messages will come."""
        self.ended = self.window.is_closed = True
        self.peer_blocked = False
        for operation in self._unpaired.entries() + self._probes.entries():
            operation.wake()
        self._sweep()

    def drop_unread(self) -> None:
        self._messages.by_tag.clear()
        self._unclaimed.clear()
        self._unclaimed_by_tag.by_tag.clear()

    # Pairing.

    def _claim_for(self, receive: Receive) -> bool:
        """Pair it with the earliest unclaimed message that matches, or else ask for one."""
        tag = receive.tag
        if tag is None and self._unclaimed:
            if not self._is_in_order:
                self._unclaimed = OrderedDict.fromkeys(sorted(self._unclaimed, key=_age))
                self._is_in_order = True
            tag = next(iter(self._unclaimed)).tag
        message = self._unclaimed_by_tag.first(tag)
        if message is None:
            self._ask(receive.tag)
            return False
        self._pair(receive, message)
        self._unlist(message)
        self._point(receive, message)
        if receive.is_posted:
            self._wake_if_ready(message)
        return True

    def _earliest_unpaired(self, tag: bytes) -> Receive | None:
        tagged: Receive | None = self._unpaired.first(tag)
        wild: Receive | None = None if is_call(tag) else self._unpaired.first(None)
        if wild is not None and (tagged is None or wild.number < tagged.number):
            return wild
        return tagged

    def _pair(self, receive: Receive, message: Incoming) -> None:
        receive.message = message
        self._pairs[message] = receive
        self._unpaired.discard(receive.tag, receive)

    def _direct(self, receive: Receive, message: Incoming) -> None:
        self._point(receive, message)
        self._wake_if_ready(message)

    def _point(self, receive: Receive, message: Incoming) -> None:
        if receive.target is not None:
            receive.refusal = message.direct_to(receive.target)
        elif not message.complete and self._messages.first(message.tag) is message:
            # No cancellation can pass it on to another receive now.
            receive.committed = True
            message.drop()

    def _sweep(self) -> None:
        if not self._due or self._is_sweeping:
            return
        self._is_sweeping = True
        try:
            while self._due:
                receive = self._due.pop()
                if not self.is_ready(receive):
                    continue
                if (message := receive.message) is None:
                    self._unpaired.discard(receive.tag, receive)
                else:
                    self.take(receive)
                    receive.message = receive.on_wake = None
                    message.discard()
        finally:
            self._is_sweeping = False

    def _unlist(self, message: Incoming) -> None:
        self._unclaimed.pop(message, None)
        self._unclaimed_by_tag.discard(message.tag, message)

    def _put_back(self, message: Incoming) -> None:
        """List a message that no receive wants, which is the earliest such of its tag."""
        if message.label < 0:
            if self._unclaimed and next(iter(self._unclaimed)).number < message.number:
                self._is_in_order = False
            self._unclaimed[message] = None
            self._unclaimed.move_to_end(message, last=False)
        self._unclaimed_by_tag.prepend(message.tag, message)

    def _free_unclaimed(self) -> None:
        """Have the lists made afresh, since an interrupt may have left them half changed."""
        for message in self._messages.entries():
            if message not in self._pairs:
                self._freed[message] = None
                self._unlist(message)

    def _repair(self) -> None:
        if self._freed:
            self._pair_again()

    def _pair_again(self) -> None:
        """Pass the freed messages on. If this is interrupted, it can start over.

        Taking a receive away leaves every other with the same message or an earlier one. So only
        the messages that were paired are dealt out again, however many receives wait.
        """
        before = {message: owner for message, owner in self._pairs.items() if not owner.committed}
        if all(owner.tag is not None for owner in before.values()):
            tags = {message.tag for message in self._freed}
            before = {message: owner for message, owner in before.items() if message.tag in tags}
        for message, receive in sorted(before.items(), key=lambda pair: -pair[1].number):
            self._freed[message] = None
            self._unpaired.prepend(receive.tag, receive)
            del self._pairs[message]
        messages = sorted(self._freed, key=_age)
        # Every `out` is vacated before any is filled again.
        for message in messages:
            heir = self._earliest_unpaired(message.tag)
            if heir is None or heir is not before.get(message):
                message.leave_out()
            if heir is not None:
                self._pair(heir, message)
        for message in reversed(messages):
            if message not in self._pairs:
                self._put_back(message)
        for message in messages:
            if message in self._pairs:
                self._direct(self._pairs[message], message)
            else:
                self._answer_probes(message.tag, message.plan.nbytes, message.plan)
        self._freed = {}
        self._sweep()

    def _can_take(self, receive: Receive, message: Incoming) -> bool:
        is_over = message.complete or receive.refusal is not None
        return is_over and self._messages.first(message.tag) is message

    def _wake_if_ready(self, message: Incoming) -> None:
        receive = self._pairs.get(message)
        if receive is None or not self._can_take(receive, message):
            return
        if receive.target is None:
            receive.wake()
        elif not receive.committed:
            self._runnable.add(receive)
            receive.wake()

    def _wake_first_of(self, tag: bytes) -> None:
        if (first := self._messages.first(tag)) is not None:
            self._wake_if_ready(first)

    def _remove(self, message: Incoming) -> None:
        self._messages.discard(message.tag, message)
        cost, message.cost = message.cost, 0
        self.window.release(cost, message.is_credit_owed, self.peer_blocked)

    def _answer_probes(self, tag: bytes, nbytes: int, plan: Plan | None) -> None:
        while (probe := self._probes.first(tag)) is not None:
            probe.info = _describe(tag, nbytes, plan)
            self._runnable.add(probe)
            probe.wake()
            self._probes.discard(tag, probe)

    def _count_received(self, nbytes: int) -> None:
        self.messages_received += 1
        self.bytes_received += nbytes

    # Rendezvous.

    def _ask(self, tag: bytes | None) -> None:
        """Offers aren't remembered, since they have no bound. Have the peer repeat one."""
        if not self.peer_blocked:
            return
        if tag is not None:
            if not is_answer(tag) or number_of(tag) & STREAM_BIT:
                self._controls.add(records.ASK, tag)
            if is_request(tag):
                self._controls.add(records.ASK, as_large(tag))
        elif self._pulled_for_any is None:
            self._controls.add(records.ASK_ANY)

    def _ask_for_any(self) -> None:
        if None in self._unpaired.by_tag:
            self._ask(None)

    def _forget_pull(self, tag: bytes) -> None:
        self._pulled.discard(tag)
        self._controls.discard(records.PULL, tag)
        if self._pulled_for_any == tag:
            self._pulled_for_any = None


def _describe(tag: bytes, nbytes: int, plan: Plan | None) -> MessageInfo:
    if plan is None:
        return MessageInfo(decode_tag(tag), nbytes, None, None, None)
    return MessageInfo(decode_tag(tag), nbytes, *plan.describe())
