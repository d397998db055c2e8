"""The timers of sends that wait: when one goes unasked, and when to say why it can't."""

import logging
from collections.abc import Callable
from functools import partial

from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.session import Session
from msgxfer.runtime.symptoms import why_sends_wait
from msgxfer.system.reactor import Reactor, Timer
from msgxfer.transports.stream import Stream

logger = logging.getLogger("msgxfer")

# How long a message beyond the credit waits for a receive, before it goes unasked. The sender
# keeps this timer, so that it also runs while the receiver computes.
_GRACE_SECONDS = 0.02
_STALL_WARNING_SECONDS = 10.0
_STALL_CHECKS = 10


class SendTimers:
    def __init__(
        self, reactor: Reactor, session: Session, stream: Stream, schedule: Callable[[], None]
    ) -> None:
        self._reactor = reactor
        self._session = session
        self._stream = stream
        self._schedule = schedule
        self._grace_timer: Timer | None = None
        self._stall_timer: Timer | None = None

    def stop(self) -> None:
        for timer in (self._grace_timer, self._stall_timer):
            if timer is not None:
                timer.cancel()

    def watch(self) -> None:
        outbox = self._session.outbox
        blocked = outbox.overdraft_candidate()
        if blocked is not None:
            if self._session.inbox.peer_blocked:
                # Both sides are sending, so neither may come to its receive.
                outbox.overdraw(blocked)
            elif self._grace_timer is None:
                end_grace = partial(self._end_grace, blocked)
                self._grace_timer = self._reactor.call_later(_GRACE_SECONDS, end_grace)
        if self._stall_timer is None:
            self._check_later(self._state(), 0)

    def _end_grace(self, blocked: Outgoing) -> None:
        self._grace_timer = None
        if self._session.outbox.overdraft_candidate() is blocked:
            self._session.outbox.overdraw(blocked)
        self._schedule()

    def _state(self) -> tuple[int, int]:
        """The oldest send that waits, and how far it has come. Other tags may well be moving."""
        writer, queues = self._session.writer, self._session.outbox.queues
        under_way = [each.number for each in writer.under_way()]
        oldest = min(under_way + [queues.first(tag).number for tag in queues.by_tag])
        return oldest, writer.progress() if oldest in under_way else -1

    def _check_later(self, state: tuple[int, int], checks: int) -> None:
        delay = _STALL_WARNING_SECONDS / _STALL_CHECKS
        check = partial(self._check_stall, state, checks + 1)
        self._stall_timer = self._reactor.call_later(delay, check)

    def _check_stall(self, before: tuple[int, int], checks: int) -> None:
        session = self._session
        if not session.is_sending():
            self._stall_timer = None
            return
        state = self._state()
        if state != before or checks < _STALL_CHECKS:
            self._check_later(state, checks if state == before else 0)
            return
        # The timer stays set, so this is said once.
        logger.warning(
            "a send to %s has waited %g s: %s",
            session.peer,
            _STALL_WARNING_SECONDS,
            why_sends_wait(session, self._stream),
        )
