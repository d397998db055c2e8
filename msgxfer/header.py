"""The msgpack header: writing it, and checking one that came from outside.

docs/header-format.md defines the format. This module knows the envelope and the table of frames.
The structure inside it belongs to `codec.encoder` and `codec.decoder`.
"""

import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import msgpack
import numpy as np

from msgxfer.errors import ProtocolError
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
SINGLE_PREFIX = bytes([0x95, VERSION, _SINGLE])
_TREE_PREFIX = bytes([0x97, VERSION, _TREE])
_BARE_PREFIX = bytes([0x93, VERSION, _BARE])

# Lone surrogates are legal in a Python string, and file names have them.
TEXT_ERRORS = "surrogatepass"
MSGPACK_ERRORS = (ValueError, TypeError, RecursionError, msgpack.UnpackException)

_MAX_NAME = 64
_CACHED_FORMS = 256
_CACHED_TABLES = 128
_CACHED_TABLE_BYTES = 1024

DtypeSpec: TypeAlias = str | bytes
Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = Literal["C", "F"]
FormFields: TypeAlias = tuple[str, DtypeSpec, Order, str]
"""Library, dtype, order and device."""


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

    __slots__ = ("device", "dtype", "library", "numeric", "order")

    def __init__(self, library: str, dtype: DtypeSpec, order: Order, device: str) -> None:
        self.library = library
        self.dtype = dtype
        self.order = order
        self.device = device
        # Set only for the common case that needs no adapter: a NumPy array of numbers.
        self.numeric: np.dtype[Any] | None = NUMERIC.get(dtype) if library == "numpy" else None


def malformed(problem: object) -> ProtocolError:
    return ProtocolError(f"malformed message header: {problem}")


def _packer(**options: Any) -> Callable[[object], bytes]:
    # The default buffer is large enough to be mapped and unmapped each time.
    options["buf_size"] = 256
    return msgpack.Packer(**options).pack


class _PerThread(threading.local):
    """Making a packer costs more than packing a short header."""

    def __init__(self) -> None:
        self.pack = _packer()


_per_thread = _PerThread()


def pack_small(value: object) -> bytes:
    return _per_thread.pack(value)


def pack_single(form: FormFields, shape: Shape, nbytes: int) -> bytes:
    """The header of a message that is one frame and nothing else."""
    return _per_thread.pack((VERSION, _SINGLE, form, shape, nbytes))


def pack_tree(
    forms: Sequence[FormFields],
    shapes: Sequence[Shape],
    sizes: Sequence[int],
    structure: object,
    big_integer: Callable[[int], object],
) -> bytes:
    """The header of any other message. The three sequences have an entry for each frame."""
    pack = _packer(default=big_integer, unicode_errors=TEXT_ERRORS)
    count = len(sizes)
    if count > MAX_FRAMES:
        raise Refusal(
            f"it has {count} frames, and the limit is {MAX_FRAMES}. "
            "Stack small arrays into one, or split the message"
        )
    if count:
        numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
        packed_forms = pack(list(numbers))
        if len(packed_forms) > MAX_FORMS_BYTES:
            raise Refusal(
                f"describing its dtypes takes over {MAX_FORMS_BYTES} bytes. Split the message"
            )
        fields = (
            packed_forms,
            pack(struct.pack(f"<{count}I", *map(numbers.__getitem__, forms))),
            pack(struct.pack(f"<{count}Q", *sizes)),
            pack(shapes),
            pack(structure),
        )
        header = b"".join((_TREE_PREFIX, *fields))
    else:
        header = _BARE_PREFIX + pack(structure)
    if len(header) > MAX_HEADER_BYTES:
        raise oversized()
    return header


def oversized() -> Refusal:
    return Refusal(
        f"its header would be over the limit of {MAX_HEADER_BYTES} bytes. "
        "Put bulk data in arrays, or split the message"
    )


def count_items(shape: Any) -> int:
    """Check a shape, and return its product."""
    if type(shape) not in (tuple, list) or len(shape) > MAX_DIMENSIONS:
        raise malformed("a shape is not a short array")
    count = 1
    for length in shape:
        if type(length) is not int or length < 0:
            raise malformed("a shape holds something other than a length")
        count *= length
    return count


def check_size(shape: Shape, itemsize: int, nbytes: int) -> None:
    if count_items(shape) * itemsize != nbytes:
        raise malformed(f"shape {shape} doesn't fit a frame of {nbytes} bytes")
    # NumPy refuses these too, although they are empty.
    if not nbytes and math.prod(filter(None, shape)) * max(itemsize, 1) >= 2**63:
        raise malformed(f"shape {shape} is too large")


_forms: dict[object, Form] = {}


def _read_form(fields: Any) -> Form:
    if type(fields) is not tuple or len(fields) != 4:
        raise malformed("a form is not an array of four fields")
    library, dtype, order, device = fields
    names = (library, device) if type(dtype) is bytes else (library, device, dtype)
    if not all(type(name) is str and len(name) <= _MAX_NAME and name.isascii() for name in names):
        raise malformed("a form's library, dtype or device is not a short name")
    if order not in ("C", "F"):
        raise malformed("a form's order is neither C nor F")
    form = Form(library, dtype, order, device)
    if type(dtype) is str:
        if len(_forms) >= _CACHED_FORMS:
            _forms.clear()
        _forms[fields] = form
    return form


def read_single(header: bytes) -> tuple[Form, Shape, int]:
    """Check a header that starts with SINGLE_PREFIX. Return the frame's form, shape and size."""
    if len(header) > MAX_SINGLE_BYTES:
        raise malformed(f"it describes one frame in over {MAX_SINGLE_BYTES} bytes")
    try:
        _, _, fields, shape, nbytes = msgpack.unpackb(
            header, use_list=False, max_array_len=MAX_DIMENSIONS, max_map_len=0, max_ext_len=0
        )
        form = _forms.get(fields) or _read_form(fields)
    except MSGPACK_ERRORS as error:
        raise unreadable(error) from None
    if type(nbytes) is not int or not 0 <= nbytes <= MAX_PAYLOAD_BYTES:
        raise malformed("a frame's size is out of range")
    if form.numeric is None:
        count_items(shape)
    else:
        check_size(shape, form.numeric.itemsize, nbytes)
    return form, shape, nbytes


def unreadable(error: Exception) -> ProtocolError:
    return malformed(f"{type(error).__name__} {str(error)[:100]!a}")


def _form_or_forms(items: Any) -> Any:
    # Checking each array as it ends stops a hostile one before it grows into a large tree.
    if items and type(items[0]) is str:
        if tuple(items) not in _forms:
            _read_form(tuple(items))
    elif not items or not all(type(item) is tuple and type(item[0]) is str for item in items):
        raise malformed("the forms are not an array of forms")
    return items


class Table:
    """A tree's frames. The shapes cost the most, so they are unpacked only when they are needed."""

    __slots__ = ("foreign_device", "forms", "nbytes", "shapes", "sizes")

    def __init__(self, forms: Sequence[Form], numbers: Sequence[int], sizes: Sequence[int]) -> None:
        if len(numbers) != len(sizes) or max(numbers, default=-1) >= len(forms):
            raise malformed("its frame table is ragged, or refers to a form that isn't there")
        self.forms = list(map(forms.__getitem__, numbers))
        self.sizes = sizes
        self.shapes: Sequence[Shape] = ()
        self.nbytes = sum(sizes)
        if self.nbytes > MAX_PAYLOAD_BYTES:
            raise malformed("its payload is too large")
        self.foreign_device = next((form.device for form in forms if form.device != "cpu"), None)


_NO_FRAMES = Table((), (), ())
_tables: dict[bytes, Table] = {}


class Tree:
    """A header with a structure. It stays in packed form, which is many times smaller."""

    __slots__ = ("_header", "_starts")

    def __init__(self, header: bytes) -> None:
        """Check that the header is whole, well-formed msgpack, without unpacking any of it."""
        prefix = header[:3]
        if prefix != _BARE_PREFIX and prefix != _TREE_PREFIX:
            raise _unknown_prefix(prefix)
        if len(header) > MAX_HEADER_BYTES:
            raise malformed(f"it is over {MAX_HEADER_BYTES} bytes long")
        reader = msgpack.Unpacker(max_buffer_size=len(header))
        reader.feed(memoryview(header)[3:])
        starts = [3]
        try:
            for _ in range(1 if prefix == _BARE_PREFIX else 5):
                reader.skip()
                starts.append(3 + reader.tell())
        except MSGPACK_ERRORS as error:
            raise unreadable(error) from None
        if starts[-1] != len(header):
            raise malformed("bytes follow its end")
        self._header = header
        self._starts = tuple(starts)

    @property
    def structure(self) -> memoryview:
        return memoryview(self._header)[self._starts[-2] :]

    def table(self) -> Table:
        if len(self._starts) == 2:
            return _NO_FRAMES
        end = self._starts[-2]
        if end > _CACHED_TABLE_BYTES:
            return self._read_table()
        packed = self._header[:end]
        table = _tables.get(packed)
        if table is None:
            if len(_tables) >= _CACHED_TABLES:
                _tables.clear()
            table = _tables[packed] = self._read_table()
        return table

    def table_with_shapes(self) -> Table:
        """Whether each shape fits its frame is the caller's to check."""
        table = self.table()
        if table.sizes and not table.shapes:
            shapes = self._unpack(3)
            if type(shapes) is not tuple or set(map(type, shapes)) != {tuple}:
                raise malformed("the shapes are not an array of arrays")
            if len(shapes) != len(table.sizes):
                raise malformed("its frame table is ragged")
            table.shapes = shapes
        return table

    def _read_table(self) -> Table:
        if self._starts[1] - self._starts[0] > MAX_FORMS_BYTES:
            raise malformed(f"its forms take over {MAX_FORMS_BYTES} bytes")
        listed = self._unpack(0, list_hook=_form_or_forms)
        if type(listed) is not tuple:
            raise malformed("the forms are not an array of forms")
        forms = [_forms.get(fields) or _read_form(fields) for fields in listed]
        return Table(forms, self._integers(1, "I"), self._integers(2, "Q"))

    def _integers(self, field: int, code: str) -> tuple[int, ...]:
        width = struct.calcsize("<" + code)
        packed = self._unpack(field, max_array_len=0, max_bin_len=MAX_FRAMES * width, max_str_len=0)
        if type(packed) is not bytes or not packed or len(packed) % width:
            raise malformed("a column of the frame table is not a run of integers")
        return struct.unpack(f"<{len(packed) // width}{code}", packed)

    def _unpack(self, field: int, **options: Any) -> Any:
        packed = memoryview(self._header)[self._starts[field] : self._starts[field + 1]]
        try:
            return msgpack.unpackb(packed, use_list=False, max_map_len=0, max_ext_len=0, **options)
        except MSGPACK_ERRORS as error:
            raise unreadable(error) from None


def _unknown_prefix(prefix: bytes) -> ProtocolError:
    if len(prefix) == 3 and 0x92 <= prefix[0] <= 0x9F:
        _, version, kind = prefix
        if VERSION < version < 0x80 or (version == VERSION and _BARE < kind < 0x80):
            return ProtocolError(
                f"the message header is of version {version}, kind {kind}, which this release of "
                "msgxfer doesn't know. Upgrade msgxfer here"
            )
    return malformed(f"it starts with {prefix!r}, which no msgxfer header does")
