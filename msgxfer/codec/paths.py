"""Places within dicts, lists and tuples: in a receive's `out`, and in the message that fills it."""

import gc
import io
import weakref
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from msgxfer.codec.composites import read_scalar
from msgxfer.codec.nodes import FRAME_REFERENCE, VALUE_REFERENCE, Marker
from msgxfer.errors import BufferMismatch, quote_peer
from msgxfer.header import MAX_DEPTH, Tree
from msgxfer.system.packing import Hooks, unpack

Path: TypeAlias = tuple[Any, ...]
"""Keys and indices."""

WEAK_PROXIES = frozenset(weakref.ProxyTypes)
_PLAIN_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes})
# A search through these would reach the whole program.
_NO_DATA = (type, ModuleType, FunctionType, BuiltinFunctionType, np.generic)
_MOST_SEARCHED = 10_000


def is_container(value: object) -> bool:
    return isinstance(value, (dict, list, tuple, Mapping))


def is_array(value: object) -> bool:
    """Or a weak proxy, which doesn't show what it stands for."""
    kind = type(value)
    if kind in WEAK_PROXIES or isinstance(value, (np.ndarray, memoryview)):
        return True
    if kind in _PLAIN_VALUES:
        return False
    if hasattr(kind, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return True
    return not is_container(value) and _is_writable_buffer(value)


def _is_writable_buffer(value: Any) -> bool:
    try:
        with memoryview(value) as view:
            return not view.readonly
    except (TypeError, ValueError, BufferError):
        return False


def is_state_dict(value: object) -> bool:
    """torch's modules put their layers' versions in this attribute."""
    return isinstance(value, OrderedDict) and "_metadata" in vars(value)


def has_only_items(container: Any) -> bool:
    """False if it could also hold an array in an attribute or a key."""
    kind = type(container)
    if kind is dict or (kind is OrderedDict and vars(container).keys() <= {"_metadata"}):
        return _PLAIN_VALUES.issuperset(map(type, container))
    return kind is list or kind is tuple


def may_hold_arrays(value: object, walked: Container[int] = ()) -> bool:
    """Whether a receive that passed over it could leave an array unfilled.

    The search leaves out those of its parts whose ids are in `walked`.
    """
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return True
    seen: set[int] = set()
    waiting = [value]
    while waiting:
        each = waiting.pop()
        kind = type(each)
        if issubclass(kind, np.void) or hasattr(kind, "data_ptr"):  # A row, or a storage.
            return True
        if kind in _PLAIN_VALUES or issubclass(kind, _NO_DATA) or id(each) in seen:
            continue
        if is_array(each) or hasattr(kind, "__array__") or len(seen) > _MOST_SEARCHED:
            return True
        seen.add(id(each))
        parts = gc.get_referents(each)
        if isinstance(each, weakref.ref):
            parts.append(weakref.ref.__call__(each))
        waiting += [part for part in parts if id(part) not in walked]
    return False


def walk(out: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every container in `out`, and every other value in those."""
    yield path, out
    if is_container(out):
        if len(path) >= MAX_DEPTH:
            raise BufferMismatch(f"can't receive into out: it is nested more than {MAX_DEPTH} deep")
        for step, item in out.items() if isinstance(out, Mapping) else enumerate(out):
            # A mapping such as an NpzFile makes its arrays afresh each time.
            if (
                not isinstance(out, (dict, list, tuple))
                and is_array(item)
                and out[step] is not item
            ):
                raise BufferMismatch(f"can't receive into out{spell(path)}: it only gives copies")
            yield from walk(item, (*path, step))


def spell(path: Path) -> str:
    return "".join(f"[{step!r:.100}]" for step in path)


class _FrameAt:
    def __init__(self, index: int) -> None:
        self.index = index


class _Opaque:
    def __repr__(self) -> str:
        return "<a value of another type>"


class Outline(Hooks):
    """Only the containers of a message, which are read without running any decoder."""

    def __init__(self, tree: Tree) -> None:
        # How often each frame occurs.
        self.occurrences: Counter[int] = Counter()
        self.marker_type = Marker
        self._root = unpack(tree.header, tree.structure_at, len(tree.header), self)

    def frame_at(self, path: Path) -> int:
        """Raises BufferMismatch."""
        node = self._node_at(path)
        if type(node) is not _FrameAt:
            raise mismatch(path, "the message has no plain array there")
        return node.index

    def check_has_only(self, path: Path, keys: Any) -> None:
        """As `load_state_dict` does. Raises BufferMismatch."""
        node = self._node_at(path)
        if type(node) is dict and (unexpected := [key for key in node if key not in keys]):
            others = f" and {len(unexpected) - 1} more" if unexpected[1:] else ""
            key = quote_peer(unexpected[0])
            raise mismatch(
                path, f"the message has the key {key}{others} that this state_dict lacks"
            )

    def _node_at(self, path: Path) -> Any:
        node: Any = self._root
        for depth, step in enumerate(path):
            is_index = type(node) in (list, tuple) and type(step) is int and 0 <= step < len(node)
            if not (is_index or (type(node) is dict and step in node)):
                raise mismatch(path, f"the message has nothing there{_hint(node, path[:depth])}")
            node = node[step]
        return node

    def extension(self, code: int, index: int) -> object:
        if code == FRAME_REFERENCE:
            self.occurrences[index] += 1
            return _FrameAt(index)
        return _Opaque() if code == VALUE_REFERENCE else Marker(code)

    def marked(self, marker: Marker, items: tuple[Any, ...]) -> object:
        if marker is Marker.TUPLE:
            return items
        if marker is Marker.ORDERED_DICT:
            return items[1]
        if marker is Marker.DICT:
            return dict(zip(items[::2], items[1::2], strict=True))
        if marker is Marker.INTEGER:
            return int.from_bytes(items[0], signed=True)
        if marker is Marker.SCALAR:
            return read_scalar(*items)
        if marker is Marker.ITEM and type(items[0]) in (str, bytes):
            return items[0]
        is_defaultdict = marker is Marker.ADAPTED and items[0] == "standard.defaultdict"
        return items[2] if is_defaultdict else _Opaque()


def mismatch(path: Path, reason: str) -> BufferMismatch:
    return BufferMismatch(
        f"can't fill out{spell(path)}: {reason}. The message stays queued: "
        "take it with recv, or with recv_into and a matching out"
    )


def _hint(node: Any, path: Path) -> str:
    where = f"message{spell(path)}"
    if type(node) is dict:
        return f" (the first keys of {where} are {quote_peer(list(node)[:3])})"
    if type(node) in (list, tuple):
        return f" ({where} is a sequence of {len(node)})"
    return f" ({where} is not a plain dict, list or tuple)"


def grafted(message: Any, grafts: list[tuple[Path, object]]) -> Any:
    """The message with each of these values at its path."""
    by_step: dict[Any, list[tuple[Path, object]]] = {}
    for path, leaf in grafts:
        if not path:
            return leaf
        by_step.setdefault(path[0], []).append((path[1:], leaf))
    changed = list(message) if type(message) is tuple else message
    for step, inner in by_step.items():
        changed[step] = grafted(message[step], inner)
    return message if changed is message else tuple(changed)
