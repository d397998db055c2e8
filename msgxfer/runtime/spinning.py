"""When a wait should poll, and for how long."""

from collections.abc import Callable
from typing import Any

from msgxfer.gpu.workers import LONGEST_POLL
from msgxfer.runtime.scheduler import Scheduler
from msgxfer.system.intrinsics import monotonic

# A peer that is asleep needs longer than `spin` to answer, so a trial spin is longer.
_TRIAL_FACTOR = 4
# After a trial that paid, this many spins are as long, since the peer may just be slower.
_LONG_SPINS = 64
# Some machines are slower still to wake a peer, so a trial after one that failed is longer again.
_WAKING_FACTOR = 16
# An answer can't come before the peer has read what was sent, which adds to the spin for it.
_SECONDS_PER_BYTE = 0.5e-9
_MOST_READING_FACTOR = 10
# Waits that are this many spins apart are too rare to be worth any CPU.
_COLD_FACTOR = 40
_MOST_SKIPPED = 1023


class SpinPolicy:
    """Spins while that pays. After spins that found nothing, it skips ever more waits."""

    def __init__(self, limit: float, scheduler: Scheduler | None) -> None:
        """With a scheduler, it doesn't spin while that is crowded."""
        self._limit = limit
        # For a GPU. Even a crowded reactor gains by it, since a thread would cost it more.
        self.poll_seconds = min(limit, LONGEST_POLL)
        self._scheduler = scheduler
        self._is_paying = False
        self._to_skip = 0
        self._penalty = 0
        self._long_spins = 0
        self._reading_time = 0.0
        self._last_wait = 0.0
        # In a waking trial, the time after which an answer is late. Otherwise 0.
        self._late_from = 0.0
        self._late_answers = 0

    def sent(self, nbytes: float) -> None:
        self._reading_time = min(nbytes * _SECONDS_PER_BYTE, _MOST_READING_FACTOR * self._limit)

    def skipped_wait(self, now: float) -> None:
        """Note that what would have been waited for was there already."""
        self._last_wait = now

    def budget(self, now: float, is_writing: bool) -> float:
        """How long to spin in the wait that begins now."""
        usual = self._usual_budget(now)
        reading_time = 0.0
        if not is_writing:
            reading_time, self._reading_time = self._reading_time, 0.0
        if not usual:
            return 0.0
        if self._is_paying or not self._penalty:
            return usual + reading_time
        self._late_from = now + usual + reading_time
        return _WAKING_FACTOR * self._limit + reading_time

    def _usual_budget(self, now: float) -> float:
        is_cold = now - self._last_wait > _COLD_FACTOR * self._limit
        self._last_wait = now
        if is_cold or (self._scheduler is not None and self._scheduler.is_crowded()):
            self._is_paying = False
            return 0.0
        if self._to_skip:
            self._to_skip -= 1
            return 0.0
        if not self._is_paying:
            self._long_spins = _LONG_SPINS
        if not self._long_spins:
            return self._limit
        self._long_spins -= 1
        return _TRIAL_FACTOR * self._limit

    def poll(self, is_done: Callable[[Any], bool], subject: object) -> bool:
        """Ask a GPU again and again, for `poll_seconds`."""
        if is_done(subject):
            return True
        end = monotonic() + self.poll_seconds
        while monotonic() < end:
            if is_done(subject):
                return True
        return False

    def patience(self) -> float:
        """How long to spin for the rest of something that has begun to arrive."""
        return self._limit if self._is_paying else 0.0

    def learn(self, found: bool) -> None:
        late_from, self._late_from = self._late_from, 0.0
        if found and late_from and monotonic() > late_from:
            # Answers get quick once the peer spins too. If they don't, it is just slow.
            self._late_answers += 1
            if self._late_answers < _LONG_SPINS:
                return
            found = False
        self._late_answers = 0
        if found:
            self._penalty //= 2
        elif not self._is_paying:
            self._to_skip = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
        self._is_paying = found
