"""A message into a structure that msgpack can pack, and the frames that it refers to.

msgpack can't walk the message itself: it would quietly turn a bytearray into bytes, and copy
large ones. Types are matched exactly, so that a subclass never loses what it adds.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import numpy as np

from msgxfer import header
from msgxfer.arrays import dtypes
from msgxfer.arrays import numpy as numpy_arrays
from msgxfer.arrays.base import Exported
from msgxfer.arrays.strided import Array, order_of
from msgxfer.codec import blobs, composites, libraries, nodes, pickling, registry, times
from msgxfer.codec.nodes import FRAME_REFERENCE, MARK, VALUE_REFERENCE, Tag
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import MAX_DEPTH, TEXT_ERRORS, FormFields, Shape
from msgxfer.refusal import Refusal, Unsupported, type_name

Content: TypeAlias = bytes | memoryview | Array | DeviceArray
"""A frame's data: a copy of a tiny one, flat memory, or an array to be read in C order."""

LONG_BLOB = 1024
"""From this length up, bytes and strings are frames."""

_NUMBERS = frozenset({int, float, bool, type(None)})
_NATIVE_KEYS = _NUMBERS | {str, bytes}
_SURVEY_AFTER = 2**20
_TUPLE = MARK[Tag.TUPLE]
_FRAME_REFERENCES = [nodes.reference(FRAME_REFERENCE, index) for index in range(1024)]

NUMERIC_FORMS: dict[int, FormFields] = {
    dtype_id: ("numpy", name, "C", "cpu") for dtype_id, name in dtypes.NUMERIC_NAMES.items()
}


def frame_of(exported: Exported) -> tuple[FormFields, Array | DeviceArray]:
    """An array's form, and a view of it whose C order is the order on the wire."""
    library, dtype, device, data = exported
    order = data.order if isinstance(data, DeviceArray) else order_of(data)
    return (library, dtype, order, device), data.T if order == "F" else data


def content_of(data: Array | DeviceArray, copy_below: int) -> Content:
    """Copying a tiny array is quicker than viewing it. A record's padding needs more care."""
    if isinstance(data, np.ndarray) and data.nbytes < copy_below and data.dtype.names is None:
        return data.tobytes()
    return data


def _big_integer(value: int) -> object:
    return [MARK[Tag.INTEGER], value.to_bytes(value.bit_length() // 8 + 1, signed=True)]


def _index_step(index: int) -> str:
    return f"[{index}]"


def _key_step(key: object) -> str:
    if type(key) is str and key.isprintable() and '"' not in key:
        return f'["{key:.60}"]'
    try:
        return f"[{key!r:.60}]"
    except Exception:
        return "[...]"


class _TooDeep(Refusal):
    """Gathers the containers that it leaves, to tell a cycle from mere depth."""

    def __init__(self, how: str) -> None:
        super().__init__(f"it is nested {how}. Flatten it")
        self._steps_below: dict[int, int] = {}

    def leaving(self, container: object) -> None:
        below = self._steps_below.get(id(container))
        if below is not None:
            # Keep only the steps of one turn of the cycle.
            del self._steps[:below]
            self.reason = "it contains itself. Break the cycle"
            self._steps_below = {
                key: count - below for key, count in self._steps_below.items() if count >= below
            }
        self._steps_below[id(container)] = len(self._steps)


class Encoder:
    """Encodes one message. Arrays under `copy_below` bytes are copied, which is quicker."""

    __slots__ = (
        "_alive",
        "_allow_pickle",
        "_budget",
        "_copy_below",
        "_depth",
        "_forms",
        "_kept_count",
        "_message",
        "_references",
        "_shapes",
        "contents",
        "sizes",
    )

    def __init__(self, allow_pickle: bool, copy_below: int) -> None:
        self._allow_pickle = allow_pickle
        self._copy_below = max(copy_below, 1)  # An empty array has no flat view.
        self._forms: list[FormFields] = []
        self._shapes: list[Shape] = []
        self.sizes: list[int] = []
        self.contents: list[Content] = []
        self._references: dict[int, object] = {}
        # An id stands for its object only while that lives, and encoders make temporary ones.
        self._alive: list[object] = []
        self._kept_count = 0
        self._depth = 0
        self._budget = _SURVEY_AFTER

    def encode(self, message: object) -> bytes:
        """Return the header, and fill `contents` and `sizes`. Raises SerializationError."""
        self._message = message
        try:
            structure = self.node(message)
            return header.pack_tree(self._forms, self._shapes, self.sizes, structure, _big_integer)
        except Refusal as refusal:
            raise refusal.as_error() from refusal.__cause__

    def node(self, value: Any) -> object:
        """What stands for `value` in the structure."""
        kind = type(value)
        return value if kind in _NUMBERS else _LEAVES.get(kind, Encoder._nested)(self, value)

    def inner(self, value: Any) -> object:
        """Like `node`, for a part of another value: a plain array is marked as such."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._nested(value, Encoder._inner_array)
        return self.node(value)

    def items(self, values: Collection[Any], step: Callable[[int], str]) -> Any:
        """The nodes of a collection's values. `step` names a position, for errors."""
        self._budget -= len(values)
        if len(values) > 8:
            kinds = set(map(type, values))
            if kinds <= _NUMBERS or (kinds == {str} and max(map(len, values)) < LONG_BLOB):
                return list(values)
        result: list[object] = []
        try:
            for value in values:
                kind = type(value)
                if kind in _NUMBERS or (kind is str and len(value) < LONG_BLOB):
                    result.append(value)
                else:
                    result.append(_LEAVES.get(kind, Encoder._nested)(self, value))
        except Refusal as refusal:
            refusal.inside(step(len(result)))
            raise
        return result

    def _nested(self, value: Any, encode: "_Encode | None" = None) -> object:
        """Encode anything that may hold other values, or turn out to need pickle."""
        depth = self._depth
        if depth >= MAX_DEPTH and (depth > MAX_DEPTH or _has_children(value)):
            raise _TooDeep(f"more than {MAX_DEPTH} deep")
        if self._budget < 0:
            self._survey()
        self._depth = depth + 1
        try:
            return (encode or _CONTAINERS.get(type(value), Encoder._other))(self, value)
        except Unsupported as reason:
            return self._fall_back(value, reason)
        except _TooDeep as refusal:
            refusal.leaving(value)
            raise
        except RecursionError:
            raise _TooDeep("too deep for Python's recursion limit") from None
        finally:
            self._depth = depth

    def _survey(self) -> None:
        """Containers travel once for each occurrence, so a small message can stand for a vast one.

        The first time, count without expanding. That misses what encoders return.
        """
        message, self._message = self._message, self
        if message is self or _expanded_size(message, {}, 0) > header.MAX_HEADER_BYTES:
            raise header.oversized()
        self._budget = header.MAX_HEADER_BYTES

    def _list(self, values: list[Any]) -> object:
        return self.items(values, _index_step)

    def _tuple(self, values: tuple[Any, ...]) -> object:
        return [_TUPLE, *self.items(values, _index_step)]

    def _set(self, values: set[Any] | frozenset[Any]) -> object:
        tag = Tag.SET if type(values) is set else Tag.FROZENSET
        return [MARK[tag], *self.items(values, "{{a member}}".format)]

    def _dict(self, mapping: dict[Any, Any], step: Callable[[Any], str] = _key_step) -> object:
        if not _NATIVE_KEYS.issuperset(map(type, mapping)):
            return self._dict_with_any_keys(mapping)
        self._budget -= len(mapping)
        result = {}
        try:
            for key, value in mapping.items():
                kind = type(value)
                if kind in _NUMBERS:
                    result[key] = value
                else:
                    result[key] = _LEAVES.get(kind, Encoder._nested)(self, value)
        except Refusal as refusal:
            refusal.inside(step(key))
            raise
        return result

    def _dict_with_any_keys(self, mapping: dict[Any, Any]) -> object:
        flat = [part for pair in mapping.items() for part in pair]

        def step(position: int) -> str:
            return _key_step(flat[position - 1]) if position % 2 else "{a key}"

        return [MARK[Tag.DICT], *self.items(flat, step)]

    def _attributes(self, attributes: dict[str, Any]) -> object:
        return self._dict(attributes, ".{}".format)

    def _ordered_dict(self, mapping: OrderedDict[Any, Any]) -> object:
        # A state_dict keeps its layers' versions in an attribute.
        return [MARK[Tag.ORDERED_DICT], self._attributes(vars(mapping)), self._dict(mapping)]

    def _complex(self, value: complex) -> object:
        return [MARK[Tag.COMPLEX], value.real, value.imag]

    def _str(self, text: str) -> object:
        return text if len(text) < LONG_BLOB else self._blob(text)

    def _bytes(self, data: bytes) -> object:
        return data if len(data) < LONG_BLOB else self._blob(data)

    def _blob(self, blob: str | bytes | bytearray) -> object:
        known = self._references.get(id(blob))
        if known is not None:
            return known
        data = memoryview(blob.encode("utf-8", TEXT_ERRORS) if isinstance(blob, str) else blob)
        content = bytes(data) if len(data) < self._copy_below else data
        return self._frame(blob, blobs.FORM_OF[type(blob)], (len(data),), len(data), content)

    def _ndarray(self, array: Array) -> object:
        known = self._references.get(id(array))
        if known is not None:
            return known
        form = NUMERIC_FORMS.get(id(array.dtype))
        if form is None or not array.flags.c_contiguous:
            return self._nested(array)
        nbytes = array.nbytes
        content = array.tobytes() if nbytes < self._copy_below else array.data.cast("B")
        return self._frame(array, form, array.shape, nbytes, content)

    def _inner_array(self, array: Array) -> object:
        known: Any = self._references.get(id(array))
        if known is None:
            return self._exported(array, numpy_arrays.export(array, libraries.INNER))
        if known.code == FRAME_REFERENCE:
            # It came up earlier as a value of its own, which `device=` could move.
            index = int.from_bytes(known.data)
            self._forms[index] = (libraries.INNER, *self._forms[index][1:])
        return known

    def _exported(self, value: object, exported: Exported) -> object:
        form, data = frame_of(exported)
        content = content_of(data, self._copy_below)
        return self._frame(value, form, exported.data.shape, data.nbytes, content)

    def _frame(
        self, value: object, form: FormFields, shape: Shape, nbytes: int, content: Content
    ) -> object:
        index = len(self.sizes)
        self._forms.append(form)
        self._shapes.append(shape)
        self.sizes.append(nbytes)
        self.contents.append(content)
        self._alive.append(value)
        self._references[id(value)] = reference = (
            _FRAME_REFERENCES[index] if index < 1024 else nodes.reference(FRAME_REFERENCE, index)
        )
        return reference

    def _keep(self, value: object, node: object) -> object:
        """Number a finished node, so that later occurrences of its value can refer to it."""
        if self._kept_count == nodes.MAX_KEPT:
            raise header.oversized()
        self._references[id(value)] = nodes.reference(VALUE_REFERENCE, self._kept_count)
        self._kept_count += 1
        self._alive.append(value)
        return node

    def _other(self, value: Any) -> object:
        known = self._references.get(id(value))
        if known is not None:
            return known
        kind = type(value)
        registration = registry.BY_TYPE.get(kind)
        if registration is not None:
            return self._keep(value, self._registered(registration, value))
        if kind in times.SPLIT:
            tag, split = times.SPLIT[kind]
            return [MARK[tag], *self.items(split(value), ".tzinfo".format)]
        if isinstance(value, np.generic):
            return composites.scalar_node(self, value)
        exported = libraries.export(value)
        if exported is not None:
            return self._exported(value, exported)
        if kind in numpy_arrays.LIBRARY_OF:
            return self._keep(value, composites.references_node(self, value))
        if kind is np.ma.MaskedArray:
            return self._keep(value, composites.masked_node(self, value))
        if value is np.ma.masked:
            return [MARK[Tag.MASKED_CONSTANT]]
        raise Unsupported(f"its type, {type_name(kind)}, is not registered")

    def _registered(self, registration: registry.Registration, value: object) -> object:
        try:
            state, attributes = registration.split(value)
        except Exception as error:
            raise Refusal(f"encoding this {registration.name} raised {error!r}") from error
        try:
            state = self.inner(state) if isinstance(value, np.ndarray) else self.node(state)
        except Refusal as refusal:
            refusal.inside(f"<encoded {registration.name}>")
            raise
        return [MARK[Tag.REGISTERED], registration.name, state, self._attributes(attributes)]

    def _fall_back(self, value: object, reason: Unsupported) -> object:
        if self._allow_pickle:
            return self._keep(value, pickling.pickle_node(self, value))
        register = "" if type(value) is np.ndarray else ", describe it with msgxfer.register"
        raise Refusal(
            f"{reason}. Convert it{register}, or pass allow_pickle=True on both ends"
        ) from None


_Encode: TypeAlias = Callable[[Encoder, Any], object]
_LEAVES: dict[type, _Encode] = {
    str: Encoder._str,
    bytes: Encoder._bytes,
    bytearray: Encoder._blob,
    complex: Encoder._complex,
    np.ndarray: Encoder._ndarray,
}
_CONTAINERS: dict[type, _Encode] = {
    list: Encoder._list,
    tuple: Encoder._tuple,
    set: Encoder._set,
    frozenset: Encoder._set,
    dict: Encoder._dict,
    OrderedDict: Encoder._ordered_dict,
}


def _has_children(value: object) -> bool:
    if type(value) in _CONTAINERS or type(value) in registry.BY_TYPE:
        return True
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _expanded_size(value: Any, sizes: dict[int, int], depth: int) -> int:
    """A lower bound on the bytes that `value` takes in a header."""
    if type(value) not in _CONTAINERS or depth > MAX_DEPTH:
        return 1
    size = sizes.get(id(value))
    if size is None:
        size = sizes[id(value)] = 1
        children: Iterable[Any] = value.values() if isinstance(value, dict) else value
        for child in children:
            size += _expanded_size(child, sizes, depth + 1) if type(child) in _CONTAINERS else 1
        sizes[id(value)] = size
    return size
