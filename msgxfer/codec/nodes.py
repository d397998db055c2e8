"""The msgpack extension codes that a header's structure uses. They never change.

A value that msgpack lacks is an array that starts with a tag: an extension with no data.
"""

from enum import IntEnum

from msgpack import ExtType

FRAME_REFERENCE = 0
VALUE_REFERENCE = 1
# Three bytes also keep out msgpack's own timestamps, which no hook sees.
INDEX_BYTES = 3
MAX_KEPT = 2 ** (8 * INDEX_BYTES)


class Tag(IntEnum):
    TUPLE = 2
    SET = 3
    FROZENSET = 4
    DICT = 5
    ORDERED_DICT = 6
    INTEGER = 7
    COMPLEX = 8
    DATE = 9
    TIME = 10
    DATETIME = 11
    TIMEDELTA = 12
    TIMEZONE = 13
    ZONE = 14
    SCALAR = 15
    ITEM = 16
    MASKED_CONSTANT = 17
    MASKED_ARRAY = 18
    OBJECT_ARRAY = 19
    OBJECT_RECORDS = 20
    STRING_ARRAY = 21
    REGISTERED = 22
    PICKLE = 23


KEPT = frozenset(tag for tag in Tag if Tag.MASKED_ARRAY <= tag <= Tag.PICKLE)
"""These values are numbered in the order in which they end, for VALUE_REFERENCE."""

MARK = {tag: ExtType(int(tag), b"") for tag in Tag}


def reference(code: int, index: int) -> ExtType:
    # ExtType's own constructor spends most of its time on checks.
    return tuple.__new__(ExtType, (code, index.to_bytes((index.bit_length() + 7) // 8 or 1)))
