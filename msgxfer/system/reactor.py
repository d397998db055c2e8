"""The one seam to whatever waits. Nothing below the endpoint knows that it is an asyncio loop."""

from collections.abc import Awaitable, Callable, Collection, Sized
from typing import Any, Protocol, TypeAlias

Callback: TypeAlias = Callable[[], object]


class Timer(Protocol):
    def cancel(self) -> None: ...


class Sleep(Awaitable[None], Protocol):
    """What a call awaits while it has nothing to do. Calling it ends that."""

    def __call__(self) -> None: ...


class Reactor(Protocol):
    """Runs callbacks one at a time. Once it has shut down, it ignores requests for them."""

    cancellation: Any
    """The type of exception by which its calls are cancelled."""

    @property
    def backlog(self) -> Collection[object]:
        """The callbacks that are ready to run, as far as it can tell."""

    @property
    def woken(self) -> Sized:
        """The calls that it is about to resume, if they are not in the backlog."""

    def check_caller(self) -> None:
        """Raise RuntimeError if the calling thread may not use this reactor's connections."""

    def watch_reads(self, descriptor: int, callback: Callback | None) -> None:
        """Call back whenever the descriptor is readable. None ends that."""

    def watch_writes(self, descriptor: int, callback: Callback | None) -> None: ...

    def call_later(self, seconds: float, callback: Callback) -> Timer: ...

    def call_soon(self, callback: Callback) -> object:
        """If it can lose a callback, it returns what stands for this one in the backlog."""

    def call_from_any_thread(self, callback: Callback) -> None: ...

    def sleep(self) -> Sleep: ...

    def turn(self) -> Awaitable[None]:
        """What a call awaits to let the callbacks that are ready run."""

    def release_descriptors(self) -> None:
        """A connection has ended, so close those that were opened for it alone."""

    def hold_signals(self) -> None:
        """Call before work that may run uncompiled code, at a point where another call could."""

    def call_unlocked(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Run the program's own code from within a call."""

    def call_locked(self, callback: Callback) -> None:
        """The reverse: touch the connection from the program's own code."""
