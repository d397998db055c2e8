"""The graceful end of a connection: waiting until the peer's side holds every byte."""

import logging
from time import monotonic

from msgxfer.errors import CloseTimeout, ConnectionLost, ProtocolError
from msgxfer.protocol.session import Ending
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.symptoms import why_sends_wait
from msgxfer.system.reactor import Timer

logger = logging.getLogger("msgxfer")

# The kernel doesn't signal acknowledgements, so they are polled for.
_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.05


class Closer:
    """Ends the driver once its close is complete, or has made no progress for `timeout`."""

    def __init__(self, driver: Driver, timeout: float) -> None:
        self._driver = driver
        self._timeout = timeout
        self._timer: Timer | None = None
        self._interval = _FIRST_POLL_SECONDS
        self._progress = (0, 0)
        self._progress_at = monotonic()
        self._has_polled = False
        self._has_used_reserve = False
        waiting = len(driver.session.waiting_sends())
        logger.debug("closing the connection to %s, after %d send(s)", driver.session.peer, waiting)
        driver.session.close()
        driver.on_change = self._check
        driver.drain()
        driver.schedule()

    def stop(self) -> None:
        self._driver.on_change = None
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        driver = self._driver
        session = driver.session
        if not self._has_polled:
            # The reactor must look at the socket once, or a peer that is already dead goes unseen.
            self._has_polled = True
            driver.schedule()
            return
        if not self._has_used_reserve and not session.is_sending():
            self._has_used_reserve = True
            driver.stream.use_reserve()
            driver.drain()
        # Reading what is left first keeps the messages that have already arrived.
        is_done = not session.over and self._is_delivered() and driver.drain()
        if session.over:
            return
        if is_done:
            driver.end(session.closed_here())
        elif self._has_stalled():
            self._stop_waiting()
        elif self._timer is None:
            self._timer = driver.reactor.call_later(self._interval, self._poll)

    def _is_delivered(self) -> bool:
        return self._driver.session.has_said_everything() and self._driver.stream.is_flushed()

    def _has_stalled(self) -> bool:
        driver = self._driver
        try:
            progress = (driver.session.writer.progress(), driver.stream.confirmed())
        except ProtocolError as error:
            driver.fail(error)
            return False
        if progress != self._progress:
            self._progress = progress
            self._progress_at = monotonic()
        return monotonic() - self._progress_at >= self._timeout

    def _poll(self) -> None:
        self._timer = None
        self._interval = min(2 * self._interval, _LONGEST_POLL_SECONDS)
        self._driver.schedule()

    def _stop_waiting(self) -> None:
        driver = self._driver
        session = driver.session
        if session.has_said_everything() and not driver.stream.is_unanswered():
            driver.end(session.closed_here(), delivers=not self._is_delivered())
            return
        why = why_sends_wait(session, driver.stream)
        if waiting := len(session.waiting_sends()):
            missing = f"{waiting} unfinished send(s) did not arrive: {why}"
        elif driver.stream.is_unanswered():
            missing = f"the last messages may not have arrived: {why}"
        else:
            missing = (
                "the peer, which isn't reading, will get the messages that were sent and then "
                "ConnectionLost"
            )
        reason = f"closing the connection to {session.peer} stalled for {self._timeout:g} s"
        driver.loss = Ending(CloseTimeout, f"{reason} (close_timeout), and {missing}")
        driver.end(Ending(ConnectionLost, f"{reason}, so it was aborted"), delivers=True)
