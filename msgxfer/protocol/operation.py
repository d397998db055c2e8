"""Something that a caller is waiting for."""

import math
from collections.abc import Callable

NEVER = math.inf


class Operation:
    """The protocol wakes it when its state is worth another look; the caller then checks."""

    def __init__(self) -> None:
        self.woken = False
        self.on_wake: Callable[[], object] | None = None
        # When the caller gives up, by the monotonic clock, and how often it has gone on since.
        self.deadline = NEVER
        self.late_turns = 0

    def wake(self) -> None:
        self.woken = True
        if self.on_wake is not None:
            self.on_wake()
