"""A header's structure back into values. `packing` walks it, and calls the two hooks here."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from msgxfer.arrays.memory import scalar_from
from msgxfer.codec import adapters, composites, pickling, registry, times
from msgxfer.codec.nodes import FRAME_REFERENCE, KEPT, VALUE_REFERENCE, Marker
from msgxfer.codec.registry import BY_NAME
from msgxfer.errors import quote_peer
from msgxfer.header import MAX_DEPTH, NUMERIC, Tree, malformed
from msgxfer.refusal import cannot_rebuild, too_new
from msgxfer.system.packing import Hooks, unpack

# Local copies, which the compiled module reaches without a lookup.
_TUPLE = Marker.TUPLE
_SCALAR = Marker.SCALAR
_PICKLE = Marker.PICKLE

_MARKERS = {int(marker): marker for marker in Marker}
_HOLDS_OBJECTS = frozenset({Marker.OBJECT_ARRAY, Marker.OBJECT_RECORDS, Marker.STRING_ARRAY})
_NESTS = _HOLDS_OBJECTS | {Marker.ADAPTED}
_COPIES_ITS_FIELDS = frozenset({Marker.INTEGER, Marker.SCALAR, Marker.ITEM, *_HOLDS_OBJECTS})
_LONG_FIELD = 1024


def _hashed(make: Callable[[Any], Any], items: Any) -> Any:
    # Hashing a registered type runs its code, and that is no fault of the header's.
    try:
        return make(items)
    except Exception as error:
        raise cannot_rebuild(
            f"a key or set member can't be hashed ({error!r:.200})", True
        ) from error


def _ordered_dict(attributes: dict[str, object], items: dict[object, object]) -> object:
    if type(attributes) is not dict or type(items) is not dict:
        raise malformed("an OrderedDict is not made of two maps")
    ordered = OrderedDict(items)
    vars(ordered).update(attributes)
    return ordered


def _integer(data: bytes) -> int:
    if type(data) is not bytes:
        raise malformed("a large integer is not made of bytes")
    return int.from_bytes(data, signed=True)


def _registered(name: str, state: object, attributes: dict[str, object]) -> object:
    if type(name) is not str or type(attributes) is not dict:
        raise malformed("a registered value has no name, or no map of attributes")
    registration = BY_NAME.get(name)
    if registration is None and registry.complete():
        registration = BY_NAME.get(name)
    if registration is None:
        raise cannot_rebuild(
            f"no type is registered as {quote_peer(name)}. Call msgxfer.register for it here too"
        )
    try:
        return registration.join(state, attributes)
    except Exception as error:
        raise cannot_rebuild(f"decoding a {name} raised {error!a:.300}", True) from error


_JOIN: dict[Marker, Callable[..., object]] = {
    Marker.SET: lambda *items: _hashed(set, items),
    Marker.FROZENSET: lambda *items: _hashed(frozenset, items),
    Marker.DICT: lambda *items: _hashed(dict, list(zip(items[::2], items[1::2], strict=True))),
    Marker.ORDERED_DICT: _ordered_dict,
    Marker.INTEGER: _integer,
    Marker.COMPLEX: complex,
    Marker.SCALAR: composites.read_scalar,
    Marker.REGISTERED: _registered,
    Marker.PICKLE: pickling.unpickle,
    Marker.ADAPTED: adapters.join,
    **times.JOIN,
    **composites.JOIN,
}


class _Decoder(Hooks):
    has_markers: bool
    _frames: list[object]
    _allow_pickle: bool

    def _prepare_for_markers(self) -> None:
        self.has_markers = True
        self.open_markers: list[Marker] = []
        # References can chain object arrays far deeper than the header nests, and NumPy frees
        # such a chain by recursion. So each kept value has a height, counted in those arrays.
        self._kept: list[tuple[object, int]] = []
        self._heights = [0]
        self._copied: dict[int, object] = {}

    def extension(self, code: int, index: int) -> object:
        if code == FRAME_REFERENCE:
            return self._frames[index]
        if not self.has_markers:
            self._prepare_for_markers()
        if code == VALUE_REFERENCE:
            value, height = self._kept[index]
            self._heights[-1] = max(self._heights[-1], height)
            return value
        marker = _MARKERS.get(code)
        if marker is None:
            raise too_new(f"a value of kind {code}")
        if marker is not _TUPLE and marker in KEPT:
            if marker is _PICKLE and not self._allow_pickle:
                raise cannot_rebuild(
                    "it holds a pickle. Pass allow_pickle=True here too if you trust the sender, "
                    "or use msgxfer.register on both ends"
                )
            self._heights.append(0)
        self.open_markers.append(marker)
        return marker

    def marked(self, marker: Marker, items: tuple[Any, ...]) -> object:
        if self.open_markers.pop() is not marker:
            raise malformed("a marker is not at the start of an array")
        if marker is _TUPLE:
            return items
        if marker is _SCALAR and len(items) == 2 and type(items[1]) is bytes:
            dtype = NUMERIC.get(items[0])
            if dtype is not None and len(items[1]) == dtype.itemsize:
                return scalar_from(items[1], dtype)
        if marker in _COPIES_ITS_FIELDS:
            is_records = marker is Marker.OBJECT_RECORDS
            self._copy_only_once(list(items) + items[-1] if is_records else items)
        elif marker is Marker.ADAPTED:
            self._copy_only_once([item for item in items if isinstance(item, (str, bytes))])
        value = _JOIN[marker](*items)
        if marker in KEPT:
            height = self._heights.pop() + (marker in _NESTS)
            if height > MAX_DEPTH:
                raise cannot_rebuild(
                    f"it nests object arrays or adapted values more than {MAX_DEPTH} deep"
                )
            self._heights[-1] = max(self._heights[-1], height)
            self._kept.append((value, height))
        return value

    def _copy_only_once(self, fields: Iterable[object]) -> None:
        """Short references to one long frame must not be able to fill memory with its copies."""
        for field in fields:
            if isinstance(field, np.ndarray) or (
                isinstance(field, (str, bytes)) and len(field) >= _LONG_FIELD
            ):
                if id(field) in self._copied:
                    raise cannot_rebuild("several values would be copied from one frame")
                self._copied[id(field)] = field


def decode(tree: Tree, frames: list[object], allow_pickle: bool) -> object:
    """`frames` holds each frame's value. Errors other than msgxfer's own mean a bad header."""
    decoder = _Decoder.__new__(_Decoder)  # Compiled, this is much quicker than calling the class.
    decoder.marker_type, decoder.has_markers = Marker, False
    decoder._frames, decoder._allow_pickle = frames, allow_pickle
    message = unpack(tree.header, tree.structure_at, len(tree.header), decoder)
    if decoder.has_markers and decoder.open_markers:
        raise malformed("a marker is not at the start of an array")
    return message
