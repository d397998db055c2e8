"""A message into a packed structure and the frames that it refers to, in one pass.

Types are matched exactly, so that a subclass never loses what it adds.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from msgxfer import header
from msgxfer.arrays import base, torch
from msgxfer.arrays.base import LIBRARY_OF, Array, Exported, is_flat, order_of
from msgxfer.arrays.blobs import FORM_OF
from msgxfer.arrays.memory import (
    address_of,
    append_to,
    dtype_of,
    flat_view,
    is_contiguous,
    numeric_code,
    scalar_bytes,
    shape_of,
    size_of,
)
from msgxfer.arrays.strided import flat_copy
from msgxfer.codec import adapters, composites, libraries, pickling, registry
from msgxfer.codec.nodes import FRAME_REFERENCE, MAX_KEPT, VALUE_REFERENCE, Marker
from msgxfer.codec.registry import BY_TYPE
from msgxfer.codec.times import SPLIT
from msgxfer.errors import MessageTooLarge
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import MAX_DEPTH, NUMERIC, Form, Shape, form_of
from msgxfer.payload import MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES
from msgxfer.refusal import Refusal, Unsupported, type_name
from msgxfer.system.intrinsics import identity
from msgxfer.system.packing import TEXT_ERRORS, Full, Packer

Content: TypeAlias = bytes | memoryview | Array | DeviceArray
"""Frames' data: a copy of tiny ones, flat memory, or an array to be read in C order."""

# From this length up, bytes and strings are frames.
_LONG_BLOB = 1024
_ANY_LENGTH = sys.maxsize
_SURVEY_AFTER = 2**20
_INNER_LIBRARIES = libraries.INNER, libraries.INNER_TENSOR
_OTHER_NATIVE_KEYS = frozenset({int, float, bool, bytes, type(None)})
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict, OrderedDict})
_NAME_OF_CODE: dict[int, header.DtypeSpec] = {dtype.num: name for name, dtype in NUMERIC.items()}
# By `numeric_code`. The gaps are never looked at.
_NUMERIC_FORMS = [
    form_of("numpy", _NAME_OF_CODE.get(code, ""), "C", "cpu")
    for code in range(1 + max(_NAME_OF_CODE))
]
_SCALAR_NAMES = {dtype.type: name for name, dtype in NUMERIC.items()}

# Local copies, which the compiled module reaches without a lookup.
_TUPLE = Marker.TUPLE
_SCALAR = Marker.SCALAR
_REGISTERED = Marker.REGISTERED

# How an error names a position.
_index_step = "[{}]".format
_member_step = "{{a member}}".format
_attribute_step = ".{}".format


def _key_step(key: object) -> str:
    if type(key) is str and key.isprintable() and '"' not in key:
        return f'["{key:.60}"]'
    try:
        return f"[{key!r:.60}]"
    except Exception:
        return "[...]"


class Encoder:
    """Encodes one message after another, until one fails.

    Frames under `copy_below` bytes are copied, which is quicker. Neighbours then share a content.
    """

    def __init__(self, copy_below: int) -> None:
        self._copy_below = copy_below
        self._header = header.Writer()
        self._packer = self._header.structure
        self._copies = Packer(sys.maxsize)
        # By id: a frame's index, or the complement of a kept value's number.
        self._references: dict[int, int] = {}
        # An id stands for its object only while that lives, and encoders make temporary ones.
        self._alive: list[object] = []
        self._ancestors: list[object] = []
        self._contents: list[Content] = []
        self._message: object = None
        # Of each frame.
        self._values: list[object] = []
        self._shapes: list[Shape] = []
        # By where its bytes lie: a frame's index.
        self._places: dict[object, int] = {}
        # The first entry, which most messages never have to look up.
        self._first_place: object = None
        self._first_index = 0

    def encode(self, message: object, allow_pickle: bool) -> tuple[bytes, list[Any], int]:
        """Return the header, the contents and their length. Raises SerializationError."""
        self._allow_pickle = allow_pickle
        self._message = message
        self._nbytes = self._kept_count = self._known_by_id = 0
        self._until_survey = _SURVEY_AFTER
        self._is_single, self._first_place = False, None
        try:
            if type(message) is bytes:
                self._blob(message)
            else:
                self.value(message)
            packed = self._header.single(self._nbytes) if self._is_single else None
            if packed is None:
                packed = self._header.tree()
        except Full:
            reason = f"its header would be over the limit of {MAX_HEADER_BYTES} bytes"
            full = Refusal(f"{reason}. Put bulk data in arrays, or split the message")
            raise full.as_error() from None
        except Refusal as refusal:
            raise refusal.as_error() from refusal.__cause__
        self._end_copies()
        contents, self._contents, self._message = self._contents, [], None
        self._header.clear()
        if self._alive or self._references:
            self._references.clear()
            self._alive = []
        if self._values:
            self._places.clear()
            self._values, self._shapes = [], []
        return packed, contents, self._nbytes

    # What `nodes.Writer` describes.

    def value(self, value: Any) -> None:
        if self._packer.atom(value, _LONG_BLOB):
            return
        kind = type(value)
        if kind is ndarray:
            self._array(value)
        elif kind is str or kind is bytes or kind is bytearray:
            self._blob(value)
        elif torch.is_exact_tensor(value):
            self._tensor(value)
        elif kind is int:
            self.begin(Marker.INTEGER, 1)
            self.literal(value.to_bytes(value.bit_length() // 8 + 1, signed=True))
        elif kind is complex:
            self.begin(Marker.COMPLEX, 2)
            self.literal(value.real)
            self.literal(value.imag)
        elif not ((kind is dict or kind is tuple or kind is list) and self._leaf(value)):
            self._nested(value, False)

    def inner(self, value: Any) -> None:
        if type(value) is ndarray and not value.dtype.hasobject:
            self._nested(value, True)
        elif type(value) is adapters.Pieces:
            self._pieces(value)
        else:
            self.value(value)

    def inner_tensor(self, tensor: Any) -> None:
        self._know_all_by_id()
        if not self._refer(tensor):
            exported = torch.export(tensor, False, NotImplemented)
            self._exported(
                tensor, base.exported(libraries.INNER_TENSOR, exported.dtype, "cpu", exported.data)
            )

    def literal(self, value: object) -> None:
        self._packer.literal(value)

    def begin(self, marker: Marker | None, count: int) -> None:
        if marker is None:
            self._packer.array(count)
        else:
            self._packer.array(1 + count)
            self._packer.marker(marker)

    def sequence(
        self, marker: Marker | None, values: tuple[Any, ...], step: Callable[[int], str]
    ) -> None:
        self._count(len(values))
        self.begin(marker, len(values))
        index = 0
        try:
            for index in range(len(values)):
                self.value(values[index])
        except Refusal as refusal:
            refusal.inside(step(index))
            raise

    # Containers. Only dicts are read in place, and they notice if they change meanwhile.

    def _leaf(self, container: Any) -> bool:
        """Write a container in one step, if it holds only what msgpack has."""
        self._count(len(container))
        return len(self._ancestors) < MAX_DEPTH and self._packer.atoms(container, _LONG_BLOB)

    def _nested(self, value: Any, is_inner: bool) -> None:
        """Encode anything that may hold other values, or turn out to need pickle."""
        ancestors = self._ancestors
        depth = len(ancestors)
        if depth >= MAX_DEPTH and (depth > MAX_DEPTH or _has_children(value)):
            raise Refusal(f"it is nested more than {MAX_DEPTH} deep. Flatten it")
        for ancestor in ancestors:
            if ancestor is value:
                raise Refusal("it contains itself. Break the cycle")
        ancestors.append(value)
        kind = type(value)
        try:
            if kind is dict:
                self._dict(value, _key_step)
            elif kind is tuple:
                self.sequence(_TUPLE, value, _index_step)
            elif kind is list:
                self.sequence(None, tuple(value), _index_step)
            elif kind is OrderedDict:
                # A state_dict keeps its layers' versions in an attribute.
                self.begin(Marker.ORDERED_DICT, 2)
                self._dict(vars(value), _attribute_step)
                self._dict(value, _key_step)
            elif kind is set or kind is frozenset:
                marker = Marker.SET if kind is set else Marker.FROZENSET
                self.sequence(marker, tuple(value), _member_step)
            elif is_inner:
                self._inner_array(value)
            elif not self._refer(value):
                self._other(value)
        except Unsupported as reason:
            self._fall_back(value, reason)
        except RecursionError:
            raise Refusal(
                "it is nested too deep for Python's recursion limit. Flatten it"
            ) from None
        ancestors.pop()

    def _count(self, count: int) -> None:
        """Containers travel once for each occurrence, so a small message can stand for a vast one.

        A large message is therefore measured once, without expanding it.
        """
        is_due = 0 <= self._until_survey < count
        self._until_survey -= count
        if is_due and _expanded_size(self._message, {}, 0) > MAX_HEADER_BYTES:
            raise Full

    def _dict(self, mapping: Any, step: Callable[[Any], str]) -> None:
        if not _has_native_keys(mapping):
            self._dict_with_any_keys(mapping)
            return
        left = len(mapping)
        self._count(left)
        self._packer.map(left)
        key = None
        try:
            for key, value in mapping.items():
                if not self._packer.atom(key, _ANY_LENGTH):
                    self.value(key)
                self.value(value)
                left -= 1
        except Refusal as refusal:
            refusal.inside(step(key))
            raise
        if left:
            raise RuntimeError("dictionary changed during iteration")

    def _dict_with_any_keys(self, mapping: dict[Any, Any]) -> None:
        flat = tuple([part for pair in mapping.items() for part in pair])

        def step(position: int) -> str:
            return _key_step(flat[position - 1]) if position % 2 else "{a key}"

        self.sequence(Marker.DICT, flat, step)

    # Frames.

    def _blob(self, blob: Any) -> None:
        if not self._refer(blob):
            data = blob.encode("utf-8", TEXT_ERRORS) if type(blob) is str else blob
            nbytes = len(data)
            content = data if nbytes < self._copy_below else memoryview(data)
            self._frame(blob, FORM_OF[type(blob)], (nbytes,), nbytes, content, True)

    def _array(self, array: Array) -> None:
        code = numeric_code(dtype_of(array))
        if code < 0 or not is_contiguous(array):
            self._nested(array, False)
        elif not self._refer(array):
            self._flat(array, _NUMERIC_FORMS[code], shape_of(array), array, array)

    def _tensor(self, tensor: Any) -> None:
        flat = None if type(tensor) in BY_TYPE else torch.export_flat(tensor, self._copy_below)
        if flat is None:
            self._nested(tensor, False)
        elif not self._refer(tensor):
            form, shape, memory = flat
            content = memory if size_of(memory) < self._copy_below else flat_view(memory)
            self._flat(tensor, form, shape, memory, content)

    def _flat(self, value: object, form: Form, shape: Shape, memory: Any, content: Any) -> None:
        nbytes = size_of(memory)
        if value is self._message or not nbytes:
            self._frame(value, form, shape, nbytes, content, True)
        elif not self._refer_to_tied(address_of(memory), form, shape):
            self._add_frame(value, form, shape, nbytes, content, True)

    def _inner_array(self, array: Array) -> None:
        self._know_all_by_id()
        index = self._references.get(identity(array), -1)
        if not self._refer(array):
            self._exported(array, base.export(array, libraries.INNER))
        elif index >= 0:
            # It came up earlier as a value of its own, which `device=` could move.
            form = self._header.forms[index]
            self._header.forms[index] = form_of(libraries.INNER, form.dtype, form.order, "cpu")

    def _pieces(self, pieces: list[memoryview]) -> None:
        nbytes = sum([len(piece) for piece in pieces])
        form = form_of(libraries.INNER, "|u1", "C", "cpu")
        if not self._copy_below:  # Each frame has to be one content.
            self._frame(pieces, form, (nbytes,), nbytes, np.concatenate(pieces), False)
            return
        self._frame(pieces, form, (nbytes,), nbytes, b"", False)
        self._contents.pop()
        for piece in pieces:
            self._add_content(piece, len(piece) < self._copy_below)

    def _exported(self, value: object, exported: Exported) -> None:
        data = exported.data
        is_on_host = type(data) is ndarray
        order = order_of(data) if is_on_host else data.order
        form = form_of(exported.library, exported.dtype, order, exported.device)
        # A content's C order is the order on the wire.
        content = data.T if form.is_fortran else data
        nbytes = data.nbytes
        if nbytes and value is not self._message and form.library not in _INNER_LIBRARIES:
            if self._refer_to_tied(_place_of(content), form, data.shape):
                return
            self._alive.append(
                data
            )  # It may be a temporary one, whose address would be used again.
        is_copyable = is_on_host and nbytes < self._copy_below
        if is_copyable and not is_flat(content):
            content = flat_copy(content)
        self._frame(value, form, data.shape, nbytes, content, is_copyable)

    def _frame(
        self, value: object, form: Form, shape: Shape, nbytes: int, content: Any, can_copy: bool
    ) -> None:
        if value is self._message:
            self._is_single = type(value) is not str
        else:
            self._references[identity(value)] = len(self._values)
        self._add_frame(value, form, shape, nbytes, content, can_copy)

    def _add_frame(
        self, value: object, form: Form, shape: Shape, nbytes: int, content: Any, can_copy: bool
    ) -> None:
        index = len(self._header.forms)
        self._header.add_frame(form, shape, nbytes)
        self._packer.reference(FRAME_REFERENCE, index)
        if nbytes > MAX_PAYLOAD_BYTES - self._nbytes:
            raise MessageTooLarge(f"the message takes over {MAX_PAYLOAD_BYTES} bytes: split it")
        self._nbytes += nbytes
        self._add_content(content, can_copy and nbytes < self._copy_below)
        if value is not self._message:  # Otherwise it is the only frame.
            self._values.append(value)
            self._shapes.append(shape)

    def _refer_to_tied(self, place: object, form: Form, shape: Shape) -> bool:
        """Write a reference, if an earlier frame is the same view of the same memory.

        Otherwise the next frame is the one for that view. Arrays that other values are made from
        don't come here: their library may share memory only until the first write.
        """
        index = len(self._values)
        if self._first_place is None:
            self._first_place, self._first_index = place, index
            return False
        if not self._places:
            self._places[self._first_place] = self._first_index
        first = self._places.setdefault(place, index)
        if first == index:
            return False
        own: Form = self._header.forms[first]
        if own.packed != form.packed or self._shapes[first] != shape:
            first = self._places.setdefault((place, form.packed, shape), index)
        if first != index:
            self._packer.reference(FRAME_REFERENCE, first)
        return first != index

    def _know_all_by_id(self) -> None:
        """Plain arrays are known by their place alone, which is quicker, until this is needed."""
        for index in range(self._known_by_id, len(self._values)):
            self._references[identity(self._values[index])] = index
        self._known_by_id = len(self._values)

    def _add_content(self, content: Any, is_copied: bool) -> None:
        if is_copied:
            append_to(self._copies, content)
        else:
            self._end_copies()
            self._contents.append(content)

    def _end_copies(self) -> None:
        if self._copies.size:
            self._contents.append(self._copies.packed())
            self._copies.clear()

    def _refer(self, value: object) -> bool:
        """Write a reference, if the value has come up before as a frame or a kept value."""
        known = self._references.get(identity(value)) if self._references else None
        if known is None:
            return False
        if known >= 0:
            self._packer.reference(FRAME_REFERENCE, known)
        else:
            self._packer.reference(VALUE_REFERENCE, ~known)
        return True

    def _keep(self, value: object) -> None:
        """Number the value that was just written, so that later occurrences can refer to it."""
        if self._kept_count == MAX_KEPT:
            raise Full
        self._references[identity(value)] = ~self._kept_count
        self._kept_count += 1
        self._alive.append(value)

    # Everything else. Whatever raises Unsupported does so before it has written anything.

    def _other(self, value: Any) -> None:
        kind = type(value)
        if (registration := BY_TYPE.get(kind) or registry.inherited_by(kind, True)) is not None:
            self._registered(registration, value)
            self._keep(value)
        elif (name := _SCALAR_NAMES.get(kind)) is not None:
            self.begin(_SCALAR, 2)
            self._packer.literal(name)
            self._packer.literal(scalar_bytes(value))
        elif kind in SPLIT:
            marker, split = SPLIT[kind]
            self.sequence(marker, split(value), ".tzinfo".format)
        elif (exported := libraries.export(value, False)) is not None:
            if exported.library != "torch" and not isinstance(value, ndarray):
                _check_no_base_is_registered(kind)
            self._exported(value, exported)
        elif isinstance(value, np.generic):
            composites.write_scalar(self, value)
        elif kind in LIBRARY_OF:
            composites.write_references(self, value)
            self._keep(value)
        elif kind is np.ma.MaskedArray:
            composites.write_masked(self, value)
            self._keep(value)
        elif value is np.ma.masked:
            self.begin(Marker.MASKED_CONSTANT, 0)
        elif registry.complete():
            self._other(value)
        else:
            raise Unsupported(f"its type, {type_name(kind)}, is not registered")

    def _registered(self, registration: registry.Registration, value: object) -> None:
        try:
            state, attributes = registration.split(value)
        except Exception as error:
            raise Refusal(f"encoding this {registration.name} raised {error!r}", True) from error
        self.begin(_REGISTERED, 3)
        self._packer.literal(registration.name)
        try:
            if isinstance(value, ndarray):
                self.inner(state)
            else:
                self.value(state)
        except Refusal as refusal:
            refusal.inside(f"<encoded {registration.name}>")
            raise
        if not self._leaf(attributes):
            self._dict(attributes, _attribute_step)

    def _fall_back(self, value: object, reason: Unsupported) -> None:
        # With pickle allowed, what has an adapter is pickled too: that keeps more of it.
        if self._allow_pickle:
            pickling.write_pickle(self, adapters.trimmed(value))
            self._keep(value)
            return
        try:
            if type(value) is not ndarray:
                _check_no_base_is_registered(type(value))
            parts = adapters.split(value)
        except Unsupported as better_reason:
            parts, reason = None, better_reason
        if parts is None:
            register = "" if type(value) is ndarray else ", describe it with msgxfer.register"
            raise Refusal(
                f"{reason}. Convert it{register}, or pass allow_pickle=True on both ends"
            ) from reason.__cause__
        self._adapted(parts[0], parts[1])
        self._keep(value)

    def _adapted(self, name: str, fields: tuple[Any, ...]) -> None:
        self.begin(Marker.ADAPTED, 1 + len(fields))
        self.literal(name)
        try:
            for field in fields:
                self.inner(field)
        except Refusal as refusal:
            refusal.inside(f"<{name.rpartition('.')[2]}>")
            raise


def _place_of(array: Any) -> object:
    if type(array) is DeviceArray:
        return array.address, array.strides, array.stream
    if is_contiguous(array):
        return address_of(array)
    return array.__array_interface__["data"][0], array.strides


def _check_no_base_is_registered(kind: type) -> None:
    """Whoever registered it would expect that to be used, and not a built-in encoding."""
    if (registration := registry.inherited_by(kind, False)) is not None:
        raise Unsupported(
            f"its type, {type_name(kind)}, is not registered, and {registration.name} was "
            "registered without subclasses=True"
        )


def _has_native_keys(mapping: Any) -> bool:
    """Whether msgpack can have them as a map's keys."""
    for key in mapping:
        kind = type(key)
        if kind is not str and kind not in _OTHER_NATIVE_KEYS:
            return False
    return True


def _has_children(value: object) -> bool:
    if type(value) in _CONTAINERS or type(value) in BY_TYPE:
        return True
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _expanded_size(value: Any, sizes: dict[int, int], depth: int) -> int:
    """A lower bound on the bytes that `value` takes in a header. It misses what encoders return."""
    kind = type(value)
    if kind is str or kind is bytes:
        return 1 + len(value) if len(value) < _LONG_BLOB else 1
    if kind not in _CONTAINERS or depth > MAX_DEPTH:
        return 1
    size = sizes.get(id(value))
    if size is None:
        size = sizes[id(value)] = 1
        for child in (*value, *value.values()) if isinstance(value, dict) else value:
            size += _expanded_size(child, sizes, depth + 1)
        sizes[id(value)] = size
    return size
