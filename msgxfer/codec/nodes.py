"""The msgpack extension codes that a header's structure uses. They never change.

A value that msgpack lacks is an array that starts with a marker: an extension with no data.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol

from msgxfer.system import packing

FRAME_REFERENCE = 0
VALUE_REFERENCE = 1
# A reference's index has three bytes.
MAX_KEPT = 2**24


class Marker(IntEnum):
    TUPLE = packing.TUPLE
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
    ADAPTED = 24


KEPT = frozenset(marker for marker in Marker if marker >= Marker.MASKED_ARRAY)
"""These values are numbered in the order in which they end, for VALUE_REFERENCE."""


class Writer(Protocol):
    """Writes the items of a header's structure, one after the other."""

    def begin(self, marker: Marker | None, count: int) -> None:
        """Begin a marked value, or with None a list. Its `count` items must follow."""

    def value(self, value: Any) -> None:
        """Write anything that can be sent."""

    def inner(self, value: Any) -> None:
        """Like `value`, for a part of another value: a plain array is marked as such."""

    def inner_tensor(self, tensor: Any) -> None:
        """Like `inner`, for a tensor on the host."""

    def literal(self, value: object) -> None:
        """Write one of msgpack's own values as it is, and a tuple of them as a list."""

    def sequence(
        self, marker: Marker | None, values: tuple[Any, ...], step: Callable[[int], str]
    ) -> None:
        """`begin`, and then each `value`. `step` names a position, for errors."""
