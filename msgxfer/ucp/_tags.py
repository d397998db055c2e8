"""ucx-py's tags, which are any hashable value, as msgxfer's."""

import enum
import hashlib
import numbers
from collections.abc import Hashable
from typing import TypeAlias

Tag: TypeAlias = int | str | tuple[str, ...] | None

ACTIVE_MESSAGES: Tag = ("active messages",)

# At four bytes a character, this many fit in a tag of msgxfer's.
_LONGEST_TEXT = 64


def convert(tag: Hashable) -> Tag:
    """Equal tags give equal results, in any process."""
    if tag is None:
        return None
    plain = _plain(tag)
    if type(plain) is int and plain.bit_length() <= 64:
        return plain
    if type(plain) is str and len(plain) <= _LONGEST_TEXT and plain.isprintable():
        return plain
    return "digest", hashlib.blake2b(ascii(plain).encode(), digest_size=16).hexdigest()


def _plain(tag: Hashable) -> object:
    """ucx-py sent `hash(tag)`, which for strings, bytes and None depends on the process."""
    if tag is None:
        return None
    if isinstance(tag, str):
        return str.__str__(tag)
    if isinstance(tag, bytes):
        return bytes(tag)
    if isinstance(tag, numbers.Integral) or (isinstance(tag, float) and tag.is_integer()):
        return int(tag)
    if isinstance(tag, tuple):
        return tuple(map(_plain, tag))
    if isinstance(tag, frozenset):
        return sorted(ascii(_plain(member)) for member in tag)
    if isinstance(tag, enum.Enum):
        return {"member": tag.name}
    return {"hash": hash(tag)}
