"""The timers of sends that wait: when one goes unasked, and when to say why it can't."""

import logging
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable

from msgxfer.protocol.outbox import Outgoing
from msgxfer.protocol.session import Session

logger = logging.getLogger("msgxfer")

# How long a message beyond the credit waits for a receive, before it goes unasked.
_GRACE_SECONDS = 0.02
_STALL_WARNING_SECONDS = 10.0


class SendTimers:
    def __init__(
        self, loop: AbstractEventLoop, session: Session, nudge: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._session = session
        self._nudge = nudge
        self._grace_timer: TimerHandle | None = None
        self._stall_timer: TimerHandle | None = None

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
                self._grace_timer = self._loop.call_later(_GRACE_SECONDS, self._end_grace, blocked)
        if self._stall_timer is None:
            sent = self._session.writer.progress()
            self._stall_timer = self._loop.call_later(_STALL_WARNING_SECONDS, self._warn, sent)

    def _end_grace(self, blocked: Outgoing) -> None:
        self._grace_timer = None
        if self._session.outbox.overdraft_candidate() is blocked:
            self._session.outbox.overdraw(blocked)
        self._nudge()

    def _warn(self, progress: int) -> None:
        session = self._session
        if not session.is_sending() or session.writer.progress() != progress:
            self._stall_timer = None
            self._nudge()
            return
        # The timer stays set, so this is said once.
        logger.warning(
            "a send to %s has waited %g s: %s",
            session.peer,
            _STALL_WARNING_SECONDS,
            session.why_sends_wait(),
        )
