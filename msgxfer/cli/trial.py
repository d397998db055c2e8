"""What both of the benchmark's modes are given for one size, and how they spend the time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgxfer

_LONGEST_STRETCH = 0.1  # Seconds between updates of the progress bar.
_FEWEST_MESSAGES = 5


@dataclass(frozen=True)
class Trial:
    endpoint: msgxfer.Endpoint
    messages: Iterator[Any]
    nbytes: int
    seconds: float
    asked_for: str | None
    """The `device` to receive with."""
    show_progress: Callable[[float], None]

    @property
    def warm_ups(self) -> list[float]:
        """Their durations. The second is the first that can reuse memory."""
        return [min(self.seconds / 20, _LONGEST_STRETCH)] * 2

    def next_stretch(self, spent: float, count: int) -> float | None:
        """How long to go on for, after `spent` seconds and `count` messages. None is the end."""
        done = min(spent / self.seconds if self.seconds else 1, count / _FEWEST_MESSAGES)
        if done >= 1:
            return None
        self.show_progress(done)
        return min(self.seconds - spent, _LONGEST_STRETCH)
