"""What every transport gives an endpoint: a wire, and a way to wait for it."""

from collections.abc import Callable
from typing import Protocol

from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.wire import Wire
from msgxfer.system.reactor import Reactor


class Stream(Protocol):
    name: str
    """What `Endpoint.transport` says."""
    chunk_bytes: int
    """The longest record body to write. A cancelled send can leave that much to flush."""

    @property
    def wire(self) -> Wire: ...

    def open_channels(self, context: ChannelContext) -> list[Channel]:
        """Those that go beside this stream, given the features that both sides have."""

    def attach(self, reactor: Reactor, on_ready: Callable[[], None]) -> None:
        """Name what to call when the wire may be able to go on. This leaves any other reactor."""

    def arm(self, reading: bool, writing: bool) -> bool:
        """Ask for `on_ready`. Returns False if the wire must be tried again first."""

    def disarm(self) -> None:
        """A hint that the wire is being polled, and needs no `on_ready` until the next `arm`."""

    def use_reserve(self) -> None:
        """Make room for the rest of a cancelled record and for a close, even on a full wire."""

    def is_flushed(self) -> bool:
        """Whether everything written would reach the peer even if this process exited."""

    def is_unanswered(self) -> bool:
        """Whether the peer's host has left what was sent unacknowledged for a while."""

    def confirmed(self) -> int:
        """How much of `wire.written` the peer's side is known to have taken."""

    def close(self, delivers: bool = False) -> None:
        """Release everything at once. Can be repeated.

        With `delivers`, what was written still reaches a live peer, however late that reads.
        """
