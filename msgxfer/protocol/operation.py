"""Something that a caller is waiting for."""

from asyncio import Future


class Operation:
    """The protocol wakes it when its state is worth another look; the caller then checks."""

    def __init__(self) -> None:
        self.woken = False
        self.sleeper: Future[None] | None = None

    def wake(self) -> None:
        self.woken = True
        sleeper = self.sleeper
        if sleeper is not None and not sleeper.done():
            try:
                sleeper.set_result(None)
            except RuntimeError:
                # An endpoint can be ended after its loop, with a task that will never run again.
                if not sleeper.get_loop().is_closed():
                    raise
