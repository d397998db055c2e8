"""Bare file descriptors with an owner."""

import os
from collections.abc import Iterable

from msgxfer.system import forks


class Descriptors:
    """Closing them can be repeated, and happens by itself in a forked child."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self.numbers = list(numbers)
        forks.in_child(self, Descriptors.close)

    def close(self) -> None:
        while self.numbers:
            os.close(self.numbers.pop())
