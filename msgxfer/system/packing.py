"""Writing and reading msgpack a value at a time. `packing.pyx` replaces this where it compiles.

Both must give the same bytes and values, and refuse the same input.
"""

import io
from typing import Any

import msgpack

# Lone surrogates are legal in a Python string, and file names have them.
TEXT_ERRORS = "surrogatepass"
MSGPACK_ERRORS = (ValueError, TypeError, RecursionError, msgpack.UnpackException)

# The marker of a tuple, which is too common to be left to a hook.
TUPLE = 2

_TUPLE_MARKER = msgpack.ExtType(TUPLE, b"")
_INDEX_BYTES = 3
_KEPT_BYTES = 2**16


class Full(Exception):
    """A packer would pass its limit."""


class Packer:
    """Gathers at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self._msgpack = _new_msgpack_packer()

    @property
    def size(self) -> int:
        return len(self._data)

    def atom(self, value: Any, too_long: int) -> bool:
        """Write the value and return True, if msgpack has exactly its type and it is short."""
        if fits := _is_atom(value, too_long):
            self.literal(value)
        return fits

    def atoms(self, container: Any, too_long: int) -> bool:
        """Like `atom`, for an exact list, tuple or dict of nothing but atoms."""
        items = (*container, *container.values()) if type(container) is dict else container
        if not all(_is_atom(item, too_long) for item in items):
            return False
        self.literal((_TUPLE_MARKER, *container) if type(container) is tuple else container)
        return True

    def literal(self, value: Any) -> None:
        """Write an atom of any length, or a tuple of them as an array."""
        self.raw(self._msgpack.pack(value))

    def array(self, count: int) -> None:
        self.raw(self._msgpack.pack_array_header(count))

    def map(self, count: int) -> None:
        self.raw(self._msgpack.pack_map_header(count))

    def binary(self, length: int) -> None:
        """Begin a bin. Its bytes must follow."""
        width = 1 if length < 2**8 else 2 if length < 2**16 else 4
        self.raw(bytes([0xC4 + width // 2]) + length.to_bytes(width))

    def marker(self, code: int) -> None:
        """Write an extension with no data."""
        self.raw(bytes([0xC7, 0, code]))

    def reference(self, code: int, index: int) -> None:
        """Write an extension whose data is a big-endian index of up to three bytes."""
        self.literal(msgpack.ExtType(code, index.to_bytes((index.bit_length() + 7) // 8 or 1)))

    def little_endian(self, value: int, width: int) -> None:
        self.raw(value.to_bytes(width, "little"))

    def raw(self, data: bytes | bytearray) -> None:
        if len(self._data) + len(data) > self._limit:
            raise Full
        self._data += data

    def extend(self, other: "Packer") -> None:
        self.raw(other._data)

    def packed(self) -> bytes:
        return bytes(self._data)

    def clear(self) -> None:
        """Start again, keeping only a little memory."""
        if len(self._data) > _KEPT_BYTES:
            self._msgpack = _new_msgpack_packer()
        self._data.clear()


def _new_msgpack_packer() -> msgpack.Packer:
    # The default buffer is large enough to be mapped and unmapped each time.
    options: Any = {"unicode_errors": TEXT_ERRORS, "buf_size": 256}
    return msgpack.Packer(**options)


def _is_atom(value: Any, too_long: int) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    if kind is str or kind is bytes:
        return len(value) < too_long
    return kind is float or kind is bool or value is None


class Hooks:
    """Gives extensions their meaning. Those that become a `marker_type` can lead an array."""

    marker_type: type

    def extension(self, code: int, index: int) -> object:
        raise NotImplementedError

    def marked(self, marker: Any, items: tuple[Any, ...]) -> object:
        """The value of an array that has `items` after its marker."""
        raise NotImplementedError


def little_endian_at(data: bytes, start: int, width: int) -> int:
    return int.from_bytes(data[start : start + width], "little")


def with_little_endian(data: bytes, value: int) -> bytes:
    """`data`, and then `value` in 8 bytes."""
    return data + value.to_bytes(8, "little")


def end_of(data: bytes, start: int) -> int:
    """Where the value that begins at `start` ends. Raises MSGPACK_ERRORS.

    Nothing is built, so this shows cheaply that the lengths which the value claims are real.
    """
    stream = io.BytesIO(data)
    stream.seek(start)
    reader = msgpack.Unpacker(stream, max_buffer_size=len(data))
    reader.skip()
    return start + reader.tell()


def unpack_literal(data: bytes, start: int, stop: int) -> Any:
    """The atoms and tuples from `start` to its `end_of`. Raises MSGPACK_ERRORS."""
    return msgpack.unpackb(
        memoryview(data)[start:stop],
        use_list=False,
        unicode_errors=TEXT_ERRORS,
        max_map_len=0,
        max_ext_len=0,
        object_hook=_refuse,
        ext_hook=_refuse,
    )


def _refuse(*_: object) -> Any:
    """For the empty ones, which the limits let through."""
    raise ValueError("it has a map or an extension where none may be")


def unpack(data: bytes, start: int, stop: int, hooks: Hooks) -> Any:
    """The value from `start` to its `end_of`. Raises MSGPACK_ERRORS, or what a hook does."""

    def array(items: list[Any]) -> object:
        if items and type(items[0]) is hooks.marker_type:
            return hooks.marked(items[0], tuple(items[1:]))
        return items

    return msgpack.unpackb(
        memoryview(data)[start:stop],
        ext_hook=lambda code, index: hooks.extension(code, int.from_bytes(index)),
        list_hook=array,
        strict_map_key=False,
        unicode_errors=TEXT_ERRORS,
        max_ext_len=_INDEX_BYTES,
    )
