"""Tags, and the canonical bytes by which they are matched."""

from functools import lru_cache
from typing import Any, TypeAlias

import msgpack
import numpy as np

from msgxfer.errors import ProtocolError, SerializationError, quote_peer

Tag: TypeAlias = "int | np.integer[Any] | str | tuple[Tag, ...] | None"

MAX_TAG_BYTES = 256
# msgpack puts 3 bytes in front of a 256-byte string.
MAX_ENCODED_TAG_BYTES = MAX_TAG_BYTES + 3

_BIG_INT = 0


def encode_tag(tag: object) -> bytes:
    """Return bytes that are equal exactly when the tags are."""
    if tag is None:
        return b""
    if type(tag) is int or type(tag) is str:
        return _encode_simple(tag)
    return _encode(tag)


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


def _encode(tag: object) -> bytes:
    try:
        encoded: bytes = msgpack.packb(_canonical(tag, 0))
    except UnicodeEncodeError as error:
        raise SerializationError(f"the tag {quote_peer(tag)} isn't valid Unicode") from error
    size = len(tag.encode()) if isinstance(tag, str) else len(encoded)
    if size > MAX_TAG_BYTES:
        raise _too_long()
    return encoded


_encode_simple = lru_cache(maxsize=1024)(_encode)


def _canonical(tag: object, depth: int) -> object:
    if tag is None:
        return None
    if isinstance(tag, str):
        return str.__str__(tag)
    if isinstance(tag, (int, np.integer)) and not isinstance(tag, (bool, np.timedelta64)):
        number = int(tag)
        if -(2**63) <= number < 2**64:
            return number
        digits = number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)
        return msgpack.ExtType(_BIG_INT, digits)
    if isinstance(tag, tuple):
        if max(depth, len(tag)) > MAX_TAG_BYTES:
            raise _too_long()
        return tuple(_canonical(item, depth + 1) for item in tag)
    is_buffer = isinstance(tag, (np.ndarray, bytearray, memoryview))
    raise SerializationError(
        f"a tag must be None, an int, a str or a tuple of them, not {type(tag).__name__}"
        + ("; to fill a buffer, use recv_into" if is_buffer else "")
    )


def _unpack_big_int(code: int, digits: bytes) -> int:
    return int.from_bytes(digits, "big", signed=True)


def _too_long() -> SerializationError:
    return SerializationError(
        f"a tag takes at most {MAX_TAG_BYTES} bytes; put longer data in the message"
    )
