"""Says what a connection is waiting for and what it holds, for `repr` and the log."""

import logging
from collections import Counter
from collections.abc import Iterable

from msgxfer.protocol.call_tags import answer_tag, is_answer, is_call, users_tag
from msgxfer.protocol.inbox import Receive
from msgxfer.protocol.session import Session
from msgxfer.transports.stream import Stream

logger = logging.getLogger("msgxfer")

_MOST_TAGS = 3
_LEAST_GROWTH = 65536


def describe(session: Session, receives: list[Receive]) -> list[str]:
    inbox = session.inbox
    lists: dict[str, list[bytes | None]] = {
        "sends waiting": [each.tag for each in session.waiting_sends()],
        "receives waiting": [each.tag for each in receives if each.target is not None],
        "discards waiting": [each.tag for each in receives if each.target is None],
        "unread": [each.tag for each in inbox.unclaimed()],
    }
    return [f"{name}: {_list_tags(tags)}" for name, tags in lists.items() if tags]


def why_sends_wait(session: Session, stream: Stream) -> str:
    if stream.is_unanswered():
        return "the peer's host acknowledges nothing, so it or the network is down"
    if session.writer.backlog or any(each.is_waiting_for_peer() for each in session.channels):
        return "the peer isn't reading the connection, so it or its event loop is busy or stopped"
    if session.outbox.credit < 0:
        return (
            "the peer holds max_buffered of unread messages and isn't receiving them; "
            "check that it calls recv or serve with the right tag, and discard for replies "
            "that it has given up, or raise its max_buffered"
        )
    return "the array's stream hasn't finished its work"


class Symptoms:
    """Watches a connection that holds messages which no receive has asked for."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._checked_at = 0
        self._has_warned = False
        self._last_said: list[str] = []

    def look(self) -> None:
        window = self._session.inbox.window
        self._checked_at = min(self._checked_at, window.buffered)
        has_grown = window.buffered > self._checked_at + max(window.size // 4, _LEAST_GROWTH)
        if has_grown and window.buffered > window.size and not self._has_warned:
            self._checked_at = window.buffered
            self._check_for_leftovers()
        if logger.isEnabledFor(logging.DEBUG) and (
            receives := self._session.inbox.waiting_receives()
        ):
            said, self._last_said = self._last_said, describe(self._session, receives)
            if said != self._last_said:
                logger.debug("from %s, %s", self._session.peer, "; ".join(self._last_said))

    def _check_for_leftovers(self) -> None:
        """Beyond `max_buffered` and one message, only a cancelled receive can have asked for it."""
        inbox = self._session.inbox
        messages = [each for each in inbox.unclaimed() if not is_call(each.tag)]
        costs = [each.cost for each in messages]
        if sum(costs) - max(costs, default=0) > max(inbox.window.size, _LEAST_GROWTH):
            self._has_warned = True
            logger.warning(
                "%d MiB from %s are held for receives that were cancelled, with the tags %s: "
                "call discard(tag) after giving up on a message, or use request and serve",
                sum(costs) >> 20,
                self._session.peer,
                _list_tags([each.tag for each in messages]),
            )


def _list_tags(tags: Iterable[bytes | None]) -> str:
    any_answer = answer_tag(0)
    counts = Counter(any_answer if is_answer(tag) else tag for tag in tags)
    shown = list(counts.items())[:_MOST_TAGS]
    names = [_name(tag) + (f" x{count}" if count > 1 else "") for tag, count in shown]
    others = counts.total() - sum(count for _, count in shown)
    return ", ".join(names) + (f" and {others} more" if others else "")


def _name(tag: bytes | None) -> str:
    if tag is None:
        return "any tag"
    if is_answer(tag):
        return "answer"
    return f"{'request ' if is_call(tag) else ''}{users_tag(tag)!r}"
