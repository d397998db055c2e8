"""A header's structure back into values. msgpack walks it, and calls the two hooks here."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from msgxfer.codec import composites, pickling, registry, times
from msgxfer.codec.nodes import FRAME_REFERENCE, INDEX_BYTES, KEPT, VALUE_REFERENCE, Tag
from msgxfer.errors import quote_peer
from msgxfer.header import MAX_DEPTH, TEXT_ERRORS, malformed
from msgxfer.refusal import cannot_rebuild, too_new

_TAGS = {int(tag): tag for tag in Tag}
_TUPLE = Tag.TUPLE
_HOLDS_OBJECTS = (Tag.OBJECT_ARRAY, Tag.OBJECT_RECORDS, Tag.STRING_ARRAY)
_COPIES_ITS_FIELDS = frozenset({Tag.INTEGER, Tag.SCALAR, Tag.ITEM, *_HOLDS_OBJECTS})
_LONG_FIELD = 1024


def _hashed(make: Callable[[Any], Any], items: Any) -> Any:
    # Hashing a registered type runs its code, and that is no fault of the header's.
    try:
        return make(items)
    except Exception as error:
        raise cannot_rebuild(f"a key or set member can't be hashed ({error!r:.200})") from error


def _pairs(items: tuple[object, ...]) -> list[tuple[object, object]]:
    return list(zip(items[::2], items[1::2], strict=True))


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
    registration = registry.BY_NAME.get(name)
    if registration is None:
        raise cannot_rebuild(
            f"no type is registered as {quote_peer(name)}. Call msgxfer.register for it here too"
        )
    try:
        return registration.join(state, attributes)
    except Exception as error:
        raise cannot_rebuild(f"decoding a {name} raised {error!a:.300}") from error


_JOIN: dict[Tag, Callable[..., object]] = {
    Tag.SET: lambda *items: _hashed(set, items),
    Tag.FROZENSET: lambda *items: _hashed(frozenset, items),
    Tag.DICT: lambda *items: _hashed(dict, _pairs(items)),
    Tag.ORDERED_DICT: _ordered_dict,
    Tag.INTEGER: _integer,
    Tag.COMPLEX: complex,
    Tag.REGISTERED: _registered,
    Tag.PICKLE: pickling.unpickle,
    **times.JOIN,
    **composites.JOIN,
}


class _Decoder:
    __slots__ = ("_allow_pickle", "_copied", "_frames", "_heights", "_kept", "open_tags")

    def __init__(self, frames: list[object], allow_pickle: bool) -> None:
        self._frames = frames
        self._allow_pickle = allow_pickle
        self.open_tags: list[Tag] = []
        # References can chain object arrays far deeper than the header nests, and NumPy frees
        # such a chain by recursion. So each kept value has a height, counted in those arrays.
        self._kept: list[tuple[object, int]] = []
        self._heights = [0]
        self._copied: dict[int, object] = {}

    def extension(self, code: int, data: bytes) -> object:
        if code == FRAME_REFERENCE:
            return self._frames[int.from_bytes(data)]
        if code == VALUE_REFERENCE:
            value, height = self._kept[int.from_bytes(data)]
            self._heights[-1] = max(self._heights[-1], height)
            return value
        tag = _TAGS.get(code)
        if tag is None:
            raise too_new(f"a value of kind {code}")
        if tag in KEPT:
            if tag is Tag.PICKLE and not self._allow_pickle:
                raise cannot_rebuild(
                    "it holds a pickle. Pass allow_pickle=True here too if you trust the sender, "
                    "or use msgxfer.register on both ends"
                )
            self._heights.append(0)
        self.open_tags.append(tag)
        return tag

    def array(self, items: list[Any]) -> object:
        if not items or type(items[0]) is not Tag:
            return items
        tag = items.pop(0)
        if self.open_tags.pop() is not tag:
            raise malformed("a tag is not at the start of an array")
        if tag is _TUPLE:
            return tuple(items)
        if tag in _COPIES_ITS_FIELDS:
            self._copy_only_once(items + items[-1] if tag is Tag.OBJECT_RECORDS else items)
        value = _JOIN[tag](*items)
        if tag in KEPT:
            height = self._heights.pop() + (tag in _HOLDS_OBJECTS)
            if height > MAX_DEPTH:
                raise cannot_rebuild(f"it nests object arrays more than {MAX_DEPTH} deep")
            self._heights[-1] = max(self._heights[-1], height)
            self._kept.append((value, height))
        return value

    def _copy_only_once(self, fields: list[object]) -> None:
        """Short references to one long frame must not be able to fill memory with its copies."""
        for field in fields:
            if isinstance(field, np.ndarray) or (
                isinstance(field, (str, bytes)) and len(field) >= _LONG_FIELD
            ):
                if id(field) in self._copied:
                    raise cannot_rebuild("several values would be copied from one frame")
                self._copied[id(field)] = field


def decode(structure: memoryview, frames: list[object], allow_pickle: bool) -> object:
    """`frames` holds each frame's value. Errors other than msgxfer's own mean a bad header."""
    decoder = _Decoder(frames, allow_pickle)
    message = msgpack.unpackb(
        structure,
        ext_hook=decoder.extension,
        list_hook=decoder.array,
        strict_map_key=False,
        unicode_errors=TEXT_ERRORS,
        max_ext_len=INDEX_BYTES,
    )
    if decoder.open_tags:
        raise malformed("a tag is not at the start of an array")
    return message
