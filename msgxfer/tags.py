"""Tags, and the canonical bytes by which they are matched."""

from functools import lru_cache
from typing import Any, TypeAlias

import msgpack
import numpy as np

from msgxfer.errors import ProtocolError, SerializationError, quote_peer
from msgxfer.system.packing import Full, Packer

# Not a string, so that `Tag | int` works in annotations that are evaluated.
Tag: TypeAlias = int | np.integer[Any] | str | tuple["Tag", ...] | None

MAX_TAG_BYTES = 256
# msgpack puts 3 bytes in front of a 256-byte string.
MAX_ENCODED_TAG_BYTES = MAX_TAG_BYTES + 3

_BIG_INT = 0


def encode_tag(tag: object) -> bytes:
    """Return bytes that are equal exactly when the tags are."""
    if tag is None:
        return b""
    packer = Packer(MAX_ENCODED_TAG_BYTES if isinstance(tag, str) else MAX_TAG_BYTES)
    try:
        _pack(packer, tag)
    except Full:
        raise SerializationError(
            f"a tag takes at most {MAX_TAG_BYTES} bytes; put longer data in the message"
        ) from None
    except UnicodeEncodeError as error:
        raise SerializationError(f"the tag {quote_peer(tag)} isn't valid Unicode") from error
    return packer.packed()


@lru_cache(maxsize=1024)
def decode_tag(encoded: bytes) -> Tag:
    """The inverse of `encode_tag`, for bytes that came from a peer."""
    if not encoded:
        return None
    try:
        tag: Tag = msgpack.unpackb(encoded, use_list=False, ext_hook=_unpack_big_int)
        if encode_tag(tag) == encoded:
            return tag
    except (ValueError, TypeError, OverflowError):
        pass
    raise ProtocolError(f"the tag {quote_peer(encoded)} is malformed or not in canonical form")


def _pack(packer: Packer, tag: Any) -> None:
    if isinstance(tag, tuple):
        items = tuple(tag)
        packer.array(len(items))
        for item in items:
            _pack(packer, item)
    elif isinstance(tag, str):
        text = tag if type(tag) is str else str.__str__(tag)
        if not text.isascii():
            text.encode()  # Unlike a header, a tag can't hold a lone surrogate.
        packer.literal(text)
    elif tag is None:
        packer.literal(None)
    elif type(tag) is int or _is_integer(tag):
        number = int(tag)
        if not packer.atom(number, 0):
            digits = number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)
            packer.raw(msgpack.packb(msgpack.ExtType(_BIG_INT, digits)))
    else:
        is_buffer = isinstance(tag, (np.ndarray, bytearray, memoryview))
        raise SerializationError(
            f"a tag must be None, an int, a str or a tuple of them, not {type(tag).__name__}"
            + ("; to fill a buffer, use recv_into" if is_buffer else "")
        )


def _is_integer(tag: object) -> bool:
    return isinstance(tag, (int, np.integer)) and not isinstance(tag, (bool, np.timedelta64))


def _unpack_big_int(code: int, digits: bytes) -> int:
    return int.from_bytes(digits, "big", signed=True)
