"""What a publisher and a subscriber say to each other, as ordinary messages.

The subscriber begins with HELLO. It answers each of the publisher's messages with whether it can
go on reading shared memory. docs/wire-format.md has the details.
"""

from collections.abc import Iterator
from typing import Any

from msgxfer.errors import ProtocolError

HELLO = "msgxfer.subscribe"
"""With the subscriber's `max_message_size`."""
WELCOME = "welcome"
"""With the publisher's identity and version, and the handle of a page or None."""
SLOT = "slot"
"""With its number, the numbers of all slots, and its handle."""
VALUE = "value"
"""With its version, header size and size. Its bytes follow in pieces, if they are in the limit."""

_FIELDS: dict[str, tuple[type, ...]] = {
    HELLO: (int,),
    WELCOME: (bytes, int, object),
    SLOT: (int, list, object),
    VALUE: (int, int, int),
}

# Each is a sign of life to a publisher that is closing.
_PIECE_BYTES = 2**21


def pieces_of(data: Any, limit: int) -> Iterator[Any]:
    """A piece's own header counts towards the subscriber's limit too."""
    step = max(min(_PIECE_BYTES, limit // 2), 1)
    return (data[start : start + step] for start in range(0, len(data), step))


def checked(message: Any, peer: str, *kinds: str) -> tuple[Any, ...]:
    if type(message) is tuple and message and type(message[0]) is str and message[0] in kinds:
        types, fields = _FIELDS[message[0]], message[1:]
        is_shaped = len(fields) == len(types) and all(map(isinstance, fields, types))
        if is_shaped and all(field >= 0 for field in fields if type(field) is int):
            return message
    role = "Subscriber" if HELLO in kinds else "Publisher"
    raise ProtocolError(f"{peer} is no {role}: it sent something other than {' or '.join(kinds)}")
