"""Something that a caller is waiting for."""

from collections.abc import Callable


class Operation:
    """The protocol wakes it when its state is worth another look; the caller then checks."""

    def __init__(self) -> None:
        self.woken = False
        self.on_wake: Callable[[], object] | None = None

    def wake(self) -> None:
        self.woken = True
        if self.on_wake is not None:
            self.on_wake()
