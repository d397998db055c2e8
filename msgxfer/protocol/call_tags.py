"""The tags of requests and answers. They start with a byte that msgpack never uses.

In a MESSAGE record a label follows the tag: a request's number, or what kind of answer it is.
A call's answers are any number of items, if it is a stream, and then one of the other kinds.
"""

from msgxfer.errors import ProtocolError, quote_peer
from msgxfer.system.intrinsics import has_at
from msgxfer.system.packing import with_little_endian
from msgxfer.tags import MAX_ENCODED_TAG_BYTES, Tag, decode_tag

LABEL_BYTES = 8
NO_LABEL = -1
RESULT, FAILURE, UNAVAILABLE, ITEM = range(4)
STREAM_BIT = 2**59
"""Set in the number of a request that asks for a stream."""

_ITEM = ITEM
_MARK = 0xC1
_REQUEST = b"\xc1q"
# A queue of their own, so that small requests can pass them.
_LARGE_REQUEST = b"\xc1Q"
_ANSWER = b"\xc1a"

MAX_CALL_TAG_BYTES = len(_REQUEST) + MAX_ENCODED_TAG_BYTES + LABEL_BYTES


def is_call(tag: bytes | None) -> bool:
    return tag is not None and len(tag) > 0 and tag[0] == _MARK


def is_request(tag: bytes) -> bool:
    return has_at(tag, _REQUEST, 0)


def is_large_request(tag: bytes) -> bool:
    return has_at(tag, _LARGE_REQUEST, 0)


def is_answer(tag: bytes | None) -> bool:
    return tag is not None and has_at(tag, _ANSWER, 0)


def is_free(tag: bytes, label: int) -> bool:
    """A call's last answer takes no credit: it was asked for, and there is only one."""
    return label >= 0 and label != _ITEM and is_answer(tag)


def number_of(answer: bytes) -> int:
    return int.from_bytes(answer[len(_ANSWER) :], "little")


def request_tag(tag: bytes) -> bytes:
    return _REQUEST + tag


def answer_tag(number: int) -> bytes:
    return labelled(_ANSWER, number)


def as_large(tag: bytes) -> bytes:
    return _LARGE_REQUEST + tag[2:]


def as_small(tag: bytes) -> bytes:
    return _REQUEST + tag[2:]


def labelled(tag: bytes, label: int) -> bytes:
    return tag if label < 0 else with_little_endian(tag, label)


def users_tag(tag: bytes) -> Tag:
    """What the program gave, which for an answer is nothing. Raises ProtocolError."""
    if not is_call(tag):
        return decode_tag(tag) if tag else None
    if is_request(tag) or is_large_request(tag):
        return decode_tag(tag[2:]) if len(tag) > 2 else None
    if is_answer(tag) and len(tag) == 10:
        return None
    raise ProtocolError(f"the tag {quote_peer(tag)} is malformed")
