"""Channels: ways for a large payload to go beside the wire, while its records stay on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from msgxfer.protocol.controls import Controls
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.records import Field
from msgxfer.protocol.wire import Contiguous
from msgxfer.sink import SharedFrames
from msgxfer.system.reactor import Reactor


@dataclass(frozen=True)
class ChannelContext:
    """`retry` may be called from any thread, and leads to `Session.resume` on the reactor's."""

    peer: str
    features: frozenset[str]
    reactor: Reactor
    controls: Controls
    retry: Callable[[], None]
    spin: float = 0.0


class Channel:
    """Both directions of one connection. No method blocks, and each does nothing by default."""

    name: ClassVar[str]
    """Its key in `Stats.bytes_by_channel`."""
    kinds: ClassVar[Mapping[int, Field]]
    """The kinds of record that it owns, and the fields that each may have."""
    feature: ClassVar[str | None] = None
    """What both hellos must list, unless it comes with its transport."""
    takes_from: ClassVar[int] = 2**62
    """It must see payloads of this size, even those that one record could hold."""

    nbytes = 0
    """What it has carried of whole messages, in both directions."""
    fallback: str | None = None
    """The latest reason why a payload that it was meant for went on the wire, if any did."""
    is_receiving = False
    """Whether `receive` is worth calling."""

    @classmethod
    def is_available(cls) -> bool:
        return True

    def share(self, contents: list[Any]) -> SharedFrames | None:
        """For `move=True`: those of a message's frames that it can pass by reference."""
        return None

    def begin_send(self, outgoing: Outgoing, records: list[Contiguous]) -> None:
        """A message is about to begin. Records that are added go before its first."""

    def send_next(self, outgoing: Outgoing, records: list[Contiguous]) -> bool:
        """Return whether it is seeing to the payload's next bytes, in place of a CHUNK."""
        return False

    def stop_send(self, outgoing: Outgoing) -> None:
        """The message is given up. Once this returns, its memory is never read again."""

    def is_waiting_for_peer(self) -> bool:
        return False

    def progress(self) -> int:
        """How many bytes have gone that the message under way doesn't count yet."""
        return 0

    def on_record(
        self, kind: int, value: int, body: bytes, message: Incoming | None
    ) -> SharedFrames | None:
        """Return the frames that the next message leaves out, if the record names any.

        `message` is the one under way. Raises ProtocolError.
        """
        raise NotImplementedError

    def receive(self, message: Incoming | None) -> bool:
        """Take what has come, and return whether anything changed."""
        return False

    def resume(self) -> None:
        """Something that called `retry` can go on."""

    def stop_receive(self, message: Incoming) -> None:
        """The message under way was withdrawn."""

    def close(self) -> None:
        """The connection is over."""
