"""The msgpack header: writing it, and checking one that came from outside.

docs/wire-format.md defines the format. This module knows the envelope and the table of frames.
The structure inside it belongs to `codec.encoder` and `codec.decoder`.
"""

import math
import sys
from typing import Any, Literal, TypeAlias

import msgpack
import numpy as np

from msgxfer.errors import ProtocolError
from msgxfer.payload import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES
from msgxfer.refusal import Refusal
from msgxfer.system.intrinsics import has_at
from msgxfer.system.packing import MSGPACK_ERRORS, Packer, end_of, little_endian_at, unpack_literal

VERSION = 1

MAX_SINGLE_BYTES = 512 * 2**10 - 1
MAX_FORMS_BYTES = 4 * 2**20
MAX_FRAMES = 2**20
MAX_DEPTH = 128

_SINGLE, _TREE, _BARE = range(3)
_SINGLE_PREFIX = bytes([0x95, VERSION, _SINGLE])
_TREE_PREFIX = bytes([0x97, VERSION, _TREE])
_BARE_PREFIX = bytes([0x93, VERSION, _BARE])

_PREFIX_BYTES = 3
_BIN8, _BIN32 = 0xC4, 0xC6
_NUMBER_BYTES = 4
_SIZE_BYTES = 8


_MAX_NAME = 64
_CACHED_FORMS = 128
_CACHED_FORM_BYTES = 1024
_CACHED_TABLE_BYTES = 8192

DtypeSpec: TypeAlias = str | bytes
Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = Literal["C", "F"]


def builtin_name(dtype: np.dtype[Any]) -> str:
    """NumPy's own name for a dtype, except that `long long` is told from `long`."""
    if dtype.char in "qQ" and dtype.type not in (np.int64, np.uint64):
        return dtype.str[0] + dtype.char
    return dtype.str


NUMERIC: dict[DtypeSpec, np.dtype[Any]] = {
    builtin_name(dtype): dtype for dtype in map(np.dtype, "?bBhHiIlLqQefdFD")
}


class Form:
    """All that the header says of a frame, apart from its shape and size."""

    def __init__(self, library: str, dtype: DtypeSpec, order: Order, device: str) -> None:
        self.library = library
        self.dtype = dtype
        self.order = order
        self.device = device
        self.is_fortran = order == "F"
        self.is_on_host = device == "cpu"
        # Set only for the common case that needs no adapter: a NumPy array of numbers.
        self.numeric: np.dtype[Any] | None = NUMERIC.get(dtype) if library == "numpy" else None
        self.itemsize = 0 if self.numeric is None else self.numeric.itemsize
        # Its bytes in a header, where they are worth keeping.
        self.packed = b""
        # The codec keeps the library's adapter here.
        self.adapter: Any = None


class Frame:
    """All that the header says of a frame."""

    form: Form
    shape: Shape
    nbytes: int
    checked_for: int
    """The size of an item for which the shape is known to fit."""


def _frame(form: Form, shape: Shape, nbytes: int) -> Frame:
    frame = Frame.__new__(Frame)  # Compiled, this is much quicker than calling the class.
    frame.form, frame.shape, frame.nbytes, frame.checked_for = form, shape, nbytes, -1
    return frame


# Forms repeat however much the values and shapes change, so recent ones are kept.
_written_forms: dict[object, Form] = {}
_single_forms: dict[bytes, Form] = {}
_tree_forms: dict[bytes, tuple[Form, ...]] = {}


def _remember(cache: dict[Any, Any], key: object, value: object, packed: bytes) -> None:
    if len(packed) <= _CACHED_FORM_BYTES:
        if len(cache) >= _CACHED_FORMS:
            cache.clear()
        cache[key] = value


# Writing. A packer raises Full once a header passes its limit.


def form_of(library: str, dtype: DtypeSpec, order: Order, device: str) -> Form:
    fields = (library, dtype, order, device)
    form = _written_forms.get(fields)
    if form is None:
        form = Form(library, dtype, order, device)
        packer = Packer(sys.maxsize)
        packer.literal(fields)
        form.packed = packer.packed()
        _remember(_written_forms, fields, form, form.packed)
    return form


class Writer:
    """Gathers one header after another: the frames, and the structure that refers to them."""

    def __init__(self) -> None:
        self.structure = Packer(MAX_HEADER_BYTES)
        self.forms: list[Form] = []
        self._numbers = Packer(MAX_HEADER_BYTES)
        self._sizes = Packer(MAX_HEADER_BYTES)
        self._shapes = Packer(MAX_HEADER_BYTES)
        self._header = Packer(MAX_HEADER_BYTES)
        # Those of an earlier header, and how that began.
        self._last_forms: list[Form] = []
        self._last_start = b""

    def add_frame(self, form: Form, shape: Shape, nbytes: int) -> None:
        self.forms.append(form)
        self._sizes.little_endian(nbytes, _SIZE_BYTES)
        self._shapes.literal(shape)

    def clear(self) -> None:
        if self.forms:
            self.forms = []
        self.structure.clear()
        self._sizes.clear()
        self._shapes.clear()
        self._header.clear()

    def single(self, nbytes: int) -> bytes | None:
        """The header of a message that is one frame and nothing else, unless that is too long."""
        packer, form = self._header, self.forms[0]
        packer.raw(_SINGLE_PREFIX)
        packer.raw(form.packed)
        packer.extend(self._shapes)
        packer.literal(nbytes)
        return packer.packed() if packer.size <= MAX_SINGLE_BYTES else None

    def tree(self) -> bytes:
        """The header of any other message."""
        packer = self._header
        packer.clear()
        if self.forms:
            self._pack_table(packer)
        else:
            packer.raw(_BARE_PREFIX)
        packer.extend(self.structure)
        return packer.packed()

    def _pack_table(self, packer: Packer) -> None:
        count = len(self.forms)
        if self.forms == self._last_forms:
            packer.raw(self._last_start)
        else:
            self._pack_forms(packer, count)
            if packer.size <= _CACHED_TABLE_BYTES:
                self._last_forms, self._last_start = self.forms, packer.packed()
        packer.binary(_SIZE_BYTES * count)
        packer.extend(self._sizes)
        packer.array(count)
        packer.extend(self._shapes)

    def _pack_forms(self, packer: Packer, count: int) -> None:
        if count > MAX_FRAMES:
            raise Refusal(
                f"it has {count} frames, and the limit is {MAX_FRAMES}. "
                "Stack small arrays into one, or split the message"
            )
        # Neighbours mostly share their form, so each run of them is looked up once.
        numbers: dict[bytes, int] = {}
        last, number, column = None, 0, self._numbers
        for form in self.forms:
            if form is not last:
                last, number = form, numbers.setdefault(form.packed, len(numbers))
            column.little_endian(number, _NUMBER_BYTES)
        packer.raw(_TREE_PREFIX)
        packer.array(len(numbers))
        for packed in numbers:
            packer.raw(packed)
            if packer.size - _PREFIX_BYTES > MAX_FORMS_BYTES:
                raise Refusal(
                    f"describing its dtypes takes over {MAX_FORMS_BYTES} bytes. Split the message"
                )
        packer.binary(_NUMBER_BYTES * count)
        packer.extend(column)
        column.clear()


# Reading.


def malformed(problem: object) -> ProtocolError:
    return ProtocolError(f"malformed message header: {problem}")


def unreadable(error: Exception) -> ProtocolError:
    return malformed(f"{type(error).__name__} {str(error)[:100]!a}")


def count_items(shape: Any) -> int:
    """Check a shape, and return its product."""
    if (type(shape) is not tuple and type(shape) is not list) or len(shape) > MAX_DIMENSIONS:
        raise malformed("a shape is not a short array")
    lengths = tuple(shape)
    count = None
    for length in lengths:
        if type(length) is not int or length < 0:
            raise malformed("a shape holds something other than a length")
        count = length if count is None else count * length
    return 1 if count is None else count


def check_size(frame: Frame, itemsize: int) -> None:
    if frame.checked_for == itemsize:
        return
    shape, nbytes = frame.shape, frame.nbytes
    count = count_items(shape)
    if nbytes:
        fits = itemsize > 0 and nbytes % itemsize == 0 and count == nbytes // itemsize
    else:
        fits = not (itemsize and count)
    if not fits:
        raise malformed(f"shape {shape} doesn't fit a frame of {nbytes} bytes")
    # NumPy refuses these too, although they are empty.
    if not nbytes and math.prod(filter(None, shape)) * max(itemsize, 1) >= 2**63:
        raise malformed(f"shape {shape} is too large")
    frame.checked_for = itemsize


def is_single(header: bytes) -> bool:
    return has_at(header, _SINGLE_PREFIX, 0)


class Reader:
    """Checks one connection's headers, and remembers the parts of the last that tend to repeat."""

    def __init__(self) -> None:
        self._last_single_form: Form | None = None
        # Each in a list of one, since a tree is built in whichever thread receives it.
        self._last_forms: list[Any] = [None]
        # Often the shapes repeat too, and only the values around them change.
        self._last_table: list[Any] = [None]

    def read_single(self, header: bytes) -> Frame:
        """For a header for which `is_single` holds."""
        if len(header) > MAX_SINGLE_BYTES:
            raise malformed(f"it describes one frame in over {MAX_SINGLE_BYTES} bytes")
        try:
            form = self._last_single_form
            if form is None or not has_at(header, form.packed, _PREFIX_BYTES):
                form = self._single_form(header)
            shape_at = _PREFIX_BYTES + len(form.packed)
            size_at = end_of(header, shape_at)
            _check_end(header, size_at)
            shape = unpack_literal(header, shape_at, size_at)
            nbytes = unpack_literal(header, size_at, len(header))
        except MSGPACK_ERRORS as error:
            raise unreadable(error) from None
        if type(nbytes) is not int or nbytes < 0 or nbytes > MAX_PAYLOAD_BYTES:
            raise malformed("a frame's size is out of range")
        if type(shape) is not tuple:
            raise malformed("a shape is not a short array")
        frame = _frame(form, shape, nbytes)
        if form.numeric is None:
            count_items(shape)
        else:
            check_size(frame, form.itemsize)
        return frame

    def read_tree(self, header: bytes) -> "Tree":
        """Check that the header is whole, well-formed msgpack, and check its forms and sizes."""
        tree = Tree.__new__(Tree)
        tree._read(header, self)
        return tree

    def _single_form(self, header: bytes) -> Form:
        packed = header[_PREFIX_BYTES : end_of(header, _PREFIX_BYTES)]
        form = _single_forms.get(packed)
        if form is None:
            form = _read_form(unpack_literal(packed, 0, len(packed)))
            form.packed = packed
            _remember(_single_forms, packed, form, packed)
        if len(packed) <= _CACHED_FORM_BYTES:
            self._last_single_form = form
        return form

    def _forms_of(self, header: bytes) -> tuple[bytes, tuple[Form, ...]]:
        """A tree's forms, packed and read."""
        last: tuple[bytes, tuple[Form, ...]] | None = self._last_forms[0]
        if last is not None and has_at(header, last[0], _PREFIX_BYTES):
            return last
        end = end_of(header, _PREFIX_BYTES)
        if end - _PREFIX_BYTES > MAX_FORMS_BYTES:
            raise malformed(f"its forms take over {MAX_FORMS_BYTES} bytes")
        packed = header[_PREFIX_BYTES:end]
        forms = _tree_forms.get(packed)
        if forms is None:
            forms = _read_forms(packed)
            _remember(_tree_forms, packed, forms, packed)
        if len(packed) <= _CACHED_FORM_BYTES:
            self._last_forms[0] = packed, forms
        return packed, forms


class Tree:
    """A header with a structure. It stays in packed form, which is many times smaller."""

    def _read(self, header: bytes, reader: Reader) -> None:
        self._reader = reader
        is_bare = has_at(header, _BARE_PREFIX, 0)
        if not is_bare and not has_at(header, _TREE_PREFIX, 0):
            raise _unknown_prefix(header[:3])
        if len(header) > MAX_HEADER_BYTES:
            raise malformed(f"it is over {MAX_HEADER_BYTES} bytes long")
        self.header = header
        self.nbytes = 0
        self.frame_count = 0
        self.structure_at = _PREFIX_BYTES
        # A device other than the host on which one of the frames left.
        self.foreign_device: str | None = None
        try:
            if not is_bare:
                self._read_table()
            _check_end(header, self.structure_at)
        except MSGPACK_ERRORS as error:
            raise unreadable(error) from None

    def frames(self, with_shapes: bool) -> list[Frame]:
        """Shapes cost the most. Whether each fits its frame is the caller's to check."""
        frames: list[Frame] = []
        if not self.frame_count:
            return frames
        last = self._reader._last_table[0]
        if last is not None and has_at(self.header, last[0], 0):
            return list(last[1])
        header, forms = self.header, self._reader._forms_of(self.header)[1]
        try:
            start, stop = self._shapes_at, self.structure_at
            shapes = unpack_literal(header, start, stop) if with_shapes else None
        except MSGPACK_ERRORS as error:
            raise unreadable(error) from None
        if with_shapes and (type(shapes) is not tuple or len(shapes) != self.frame_count):
            raise malformed("its frame table is ragged")
        for index in range(self.frame_count):
            shape = () if shapes is None else shapes[index]
            if type(shape) is not tuple:
                raise malformed("the shapes are not an array of arrays")
            frames.append(_frame(forms[self._form_number(index)], shape, self._size(index)))
        if with_shapes and self.structure_at <= _CACHED_TABLE_BYTES:
            self._reader._last_table[0] = header[: self.structure_at], list(frames)
        return frames

    def _read_table(self) -> None:
        header = self.header
        packed, forms = self._reader._forms_of(header)
        numbers_at = _PREFIX_BYTES + len(packed)
        sizes_at = end_of(header, numbers_at)
        shapes_at = self._shapes_at = end_of(header, sizes_at)
        self.structure_at = end_of(header, shapes_at)
        count = self.frame_count = _column_length(header, numbers_at, sizes_at, _NUMBER_BYTES)
        if count != _column_length(header, sizes_at, shapes_at, _SIZE_BYTES):
            raise malformed("its frame table is ragged")
        self._numbers_at = sizes_at - count * _NUMBER_BYTES
        self._sizes_at = shapes_at - count * _SIZE_BYTES
        room = MAX_PAYLOAD_BYTES
        for index in range(count):
            if self._form_number(index) >= len(forms):
                raise malformed("its frame table refers to a form that isn't there")
            size = self._size(index)
            if size > room:
                raise malformed("its payload is too large")
            room -= size
            self.nbytes += size
        for form in forms:
            if not form.is_on_host and self.foreign_device is None:
                self.foreign_device = form.device

    def _form_number(self, index: int) -> int:
        return little_endian_at(
            self.header, self._numbers_at + index * _NUMBER_BYTES, _NUMBER_BYTES
        )

    def _size(self, index: int) -> int:
        return little_endian_at(self.header, self._sizes_at + index * _SIZE_BYTES, _SIZE_BYTES)


def _check_end(header: bytes, last_field_at: int) -> None:
    if end_of(header, last_field_at) != len(header):
        raise malformed("bytes follow its end")


def _column_length(header: bytes, start: int, stop: int, width: int) -> int:
    first = header[start]
    size = stop - start - 1 - (1 << first - _BIN8) if _BIN8 <= first <= _BIN32 else 0
    if not 0 < size <= MAX_FRAMES * width or size % width:
        raise malformed("a column of the frame table is not a run of integers")
    return size // width


def _read_form(fields: Any) -> Form:
    if type(fields) is not tuple or len(fields) != 4:
        raise malformed("a form is not an array of four fields")
    library, dtype, order, device = fields
    names = (library, device) if type(dtype) is bytes else (library, device, dtype)
    if not all(type(name) is str and len(name) <= _MAX_NAME and name.isascii() for name in names):
        raise malformed("a form's library, dtype or device is not a short name")
    if order not in ("C", "F"):
        raise malformed("a form's order is neither C nor F")
    return Form(library, dtype, order, device)


def _read_forms(packed: bytes) -> tuple[Form, ...]:
    forms = msgpack.unpackb(packed, list_hook=_form_or_forms, max_map_len=0, max_ext_len=0)
    if type(forms) is not tuple:
        raise malformed("the forms are not an array of forms")
    return forms


def _form_or_forms(items: Any) -> Any:
    # Checking each array as it ends stops a hostile one before it grows into a large tree.
    if items and type(items[0]) is str:
        return _read_form(tuple(items))
    if not items or not all(type(item) is Form for item in items):
        raise malformed("the forms are not an array of forms")
    return tuple(items)


def _unknown_prefix(prefix: bytes) -> ProtocolError:
    if len(prefix) == 3 and 0x92 <= prefix[0] <= 0x9F:
        _, version, kind = prefix
        if VERSION < version < 0x80 or (version == VERSION and _BARE < kind < 0x80):
            return ProtocolError(
                f"the message header is of version {version}, kind {kind}, which this release of "
                "msgxfer doesn't know. Upgrade msgxfer here"
            )
    return malformed(f"it starts with {prefix!r}, which no msgxfer header does")
