"""How a call of a publisher or a subscriber waits, which is all that the two faces differ in."""

import threading
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, TypeVar

from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.driver import TimedOut
from msgxfer.system.bells import Bell
from msgxfer.system.deadlines import seconds_until

_T = TypeVar("_T")

Notify = Callable[[Callable[[], None]], None]


class Waits:
    """These block, so a coroutine that is given them never suspends: see `run_blocking`."""

    blocks = True
    cancellation: tuple[type[BaseException], ...] = ()

    def __init__(self, deadline: float = NEVER) -> None:
        """The deadline is for `notified`, which then raises TimedOut."""
        self._deadline = deadline

    async def turn(self) -> None:
        """Let other work in, during a long copy."""

    async def turn_if_due(self) -> None:
        """The same now and then, in a run of calls that never have to wait."""

    async def notified(self, notify: Notify) -> None:
        possible = threading.Event()
        notify(possible.set)
        while not possible.wait(seconds_until(self._deadline)):
            if monotonic() >= self._deadline:
                raise TimedOut

    async def rung(self, bell: Bell, rings: int, deadline: float) -> None:
        raise NotImplementedError


def run_blocking(call: Coroutine[Any, Any, _T]) -> _T:
    try:
        call.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call was suspended")
