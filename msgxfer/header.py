"""The msgpack header: writing it, and checking one that came from outside.

docs/header-format.md defines the format. This module knows the envelope and the table of frames.
The structure inside it belongs to `codec.encoder` and `codec.decoder`.
"""

import math
import sys
from typing import Any, Literal, TypeAlias

import msgpack
import numpy as np

from msgxfer.errors import ProtocolError
from msgxfer.packing import (
    MSGPACK_ERRORS,
    Packer,
    boundaries,
    little_endian_at,
    unpack_literal,
)
from msgxfer.refusal import Refusal

VERSION = 1

MAX_HEADER_BYTES = 256 * 2**20
MAX_SINGLE_BYTES = 512 * 2**10 - 1
MAX_FORMS_BYTES = 4 * 2**20
MAX_PAYLOAD_BYTES = 2**62
MAX_FRAMES = 2**20
MAX_DEPTH = 128
MAX_DIMENSIONS = 64

_SINGLE, _TREE, _BARE = range(3)
_SINGLE_PREFIX = bytes([0x95, VERSION, _SINGLE])
_TREE_PREFIX = bytes([0x97, VERSION, _TREE])
_BARE_PREFIX = bytes([0x93, VERSION, _BARE])

# The first bytes of a bin, and how long its whole prefix is after each.
_BIN_PREFIX_BYTES = {0xC4: 2, 0xC5: 3, 0xC6: 5}
_NUMBER_BYTES = 4
_SIZE_BYTES = 8

_MAX_NAME = 64
_CACHED_FORMS = 128
_CACHED_FORM_BYTES = 1024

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
        # Set only by `form_of`, since a receiver has no use for it.
        self.packed = b""


class Frame:
    """All that the header says of a frame."""

    def __init__(self, form: Form, shape: Shape, nbytes: int) -> None:
        self.form = form
        self.shape = shape
        self.nbytes = nbytes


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


def new_packer() -> Packer:
    return Packer(MAX_HEADER_BYTES)


def pack_single(frame: Frame) -> bytes:
    """The header of a message that is one frame and nothing else."""
    packer = new_packer()
    packer.raw(_SINGLE_PREFIX)
    packer.raw(frame.form.packed)
    packer.literal(frame.shape)
    packer.literal(frame.nbytes)
    return packer.packed()


def pack_tree(frames: list[Frame], structure: Packer) -> bytes:
    """The header of any other message."""
    packer = new_packer()
    if frames:
        packer.raw(_TREE_PREFIX)
        _pack_table(packer, frames)
    else:
        packer.raw(_BARE_PREFIX)
    packer.extend(structure)
    return packer.packed()


def _pack_table(packer: Packer, frames: list[Frame]) -> None:
    count = len(frames)
    if count > MAX_FRAMES:
        raise Refusal(
            f"it has {count} frames, and the limit is {MAX_FRAMES}. "
            "Stack small arrays into one, or split the message"
        )
    numbers: dict[bytes, int] = {}
    for frame in frames:
        numbers.setdefault(frame.form.packed, len(numbers))
    packer.array(len(numbers))
    for packed in numbers:
        packer.raw(packed)
        if packer.size - len(_TREE_PREFIX) > MAX_FORMS_BYTES:
            raise Refusal(
                f"describing its dtypes takes over {MAX_FORMS_BYTES} bytes. Split the message"
            )
    packer.binary(_NUMBER_BYTES * count)
    for frame in frames:
        packer.little_endian(numbers[frame.form.packed], _NUMBER_BYTES)
    packer.binary(_SIZE_BYTES * count)
    for frame in frames:
        packer.little_endian(frame.nbytes, _SIZE_BYTES)
    packer.array(count)
    for frame in frames:
        packer.literal(frame.shape)


def oversized() -> Refusal:
    return Refusal(
        f"its header would be over the limit of {MAX_HEADER_BYTES} bytes. "
        "Put bulk data in arrays, or split the message"
    )


# Reading.


def malformed(problem: object) -> ProtocolError:
    return ProtocolError(f"malformed message header: {problem}")


def unreadable(error: Exception) -> ProtocolError:
    return malformed(f"{type(error).__name__} {str(error)[:100]!a}")


def count_items(shape: Any) -> int:
    """Check a shape, and return its product."""
    if (type(shape) is not tuple and type(shape) is not list) or len(shape) > MAX_DIMENSIONS:
        raise malformed("a shape is not a short array")
    count = 1
    for length in shape:
        if type(length) is not int or length < 0:
            raise malformed("a shape holds something other than a length")
        count *= length
    return count


def check_size(frame: Frame, itemsize: int) -> None:
    shape = frame.shape
    if count_items(shape) * itemsize != frame.nbytes:
        raise malformed(f"shape {shape} doesn't fit a frame of {frame.nbytes} bytes")
    # NumPy refuses these too, although they are empty.
    if not frame.nbytes and math.prod(filter(None, shape)) * max(itemsize, 1) >= 2**63:
        raise malformed(f"shape {shape} is too large")


def is_single(header: bytes) -> bool:
    return header.startswith(_SINGLE_PREFIX)


def read_single(header: bytes) -> Frame:
    """Check a header for which `is_single` holds."""
    if len(header) > MAX_SINGLE_BYTES:
        raise malformed(f"it describes one frame in over {MAX_SINGLE_BYTES} bytes")
    form_at, shape_at, size_at, end = _find_fields(header, 3)
    packed = header[form_at:shape_at]
    form = _single_forms.get(packed)
    if form is None:
        form = _read_form(_literal(header, form_at, shape_at))
        _remember(_single_forms, packed, form, packed)
    shape, nbytes = _literal(header, shape_at, size_at), _literal(header, size_at, end)
    if type(nbytes) is not int or not 0 <= nbytes <= MAX_PAYLOAD_BYTES:
        raise malformed("a frame's size is out of range")
    if type(shape) is not tuple:
        raise malformed("a shape is not a short array")
    frame = Frame(form, shape, nbytes)
    if form.numeric is None:
        count_items(shape)
    else:
        check_size(frame, form.numeric.itemsize)
    return frame


class Tree:
    """A header with a structure. It stays in packed form, which is many times smaller."""

    def __init__(self, header: bytes) -> None:
        """Check that the header is whole, well-formed msgpack, and check its forms and sizes."""
        is_bare = header.startswith(_BARE_PREFIX)
        if not is_bare and not header.startswith(_TREE_PREFIX):
            raise _unknown_prefix(header[:3])
        if len(header) > MAX_HEADER_BYTES:
            raise malformed(f"it is over {MAX_HEADER_BYTES} bytes long")
        self.header = header
        self.nbytes = 0
        self.frame_count = 0
        # A device other than the host on which one of the frames left.
        self.foreign_device: str | None = None
        if is_bare:
            self.structure_at = _find_fields(header, 1)[0]
        else:
            self._read_table()

    def frames(self, with_shapes: bool) -> list[Frame]:
        """Shapes cost the most. Whether each fits its frame is the caller's to check."""
        frames: list[Frame] = []
        if not self.frame_count:
            return frames
        header, forms = self.header, self._forms()
        shapes = _literal(header, self._shapes_at, self.structure_at) if with_shapes else None
        if with_shapes and (type(shapes) is not tuple or len(shapes) != self.frame_count):
            raise malformed("its frame table is ragged")
        for index in range(self.frame_count):
            shape = () if shapes is None else shapes[index]
            if type(shape) is not tuple:
                raise malformed("the shapes are not an array of arrays")
            frames.append(Frame(forms[self._form_number(index)], shape, self._size(index)))
        return frames

    def _read_table(self) -> None:
        header = self.header
        _, numbers_at, sizes_at, shapes_at, structure_at, _ = _find_fields(header, 5)
        self._forms_end, self._shapes_at, self.structure_at = numbers_at, shapes_at, structure_at
        forms = self._forms()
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
            if not form.is_on_host:
                self.foreign_device = form.device
                break

    def _form_number(self, index: int) -> int:
        return little_endian_at(
            self.header, self._numbers_at + index * _NUMBER_BYTES, _NUMBER_BYTES
        )

    def _size(self, index: int) -> int:
        return little_endian_at(self.header, self._sizes_at + index * _SIZE_BYTES, _SIZE_BYTES)

    def _forms(self) -> tuple[Form, ...]:
        if self._forms_end - 3 > MAX_FORMS_BYTES:
            raise malformed(f"its forms take over {MAX_FORMS_BYTES} bytes")
        packed = self.header[3 : self._forms_end]
        forms = _tree_forms.get(packed)
        if forms is None:
            forms = _read_forms(packed)
            _remember(_tree_forms, packed, forms, packed)
        return forms


def _find_fields(header: bytes, count: int) -> tuple[int, ...]:
    try:
        found = boundaries(header, 3, count)
    except MSGPACK_ERRORS as error:
        raise unreadable(error) from None
    if found[count] != len(header):
        raise malformed("bytes follow its end")
    return found


def _literal(header: bytes, start: int, stop: int) -> Any:
    try:
        return unpack_literal(header, start, stop)
    except MSGPACK_ERRORS as error:
        raise unreadable(error) from None


def _column_length(header: bytes, start: int, stop: int, width: int) -> int:
    size = stop - start - _BIN_PREFIX_BYTES.get(header[start], stop - start)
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
    try:
        forms = msgpack.unpackb(packed, list_hook=_form_or_forms, max_map_len=0, max_ext_len=0)
    except MSGPACK_ERRORS as error:
        raise unreadable(error) from None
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
