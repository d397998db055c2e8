"""Places within dicts, lists and tuples: in a receive's `out`, and in the message that fills it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from msgxfer.codec.composites import read_scalar
from msgxfer.codec.nodes import FRAME_REFERENCE, VALUE_REFERENCE, Marker
from msgxfer.errors import BufferMismatch, quote_peer
from msgxfer.header import MAX_DEPTH, Tree
from msgxfer.system.packing import Hooks, unpack

Path: TypeAlias = tuple[Any, ...]
"""Keys and indices."""


def is_container(value: object) -> bool:
    return isinstance(value, (Mapping, list, tuple))


def leaves_of(out: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_container(out):
        yield path, out
    elif len(path) >= MAX_DEPTH:
        raise BufferMismatch(f"can't receive into out: it is nested more than {MAX_DEPTH} deep")
    else:
        for step, item in out.items() if isinstance(out, Mapping) else enumerate(out):
            yield from leaves_of(item, (*path, step))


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
        node: Any = self._root
        for depth, step in enumerate(path):
            is_index = type(node) in (list, tuple) and type(step) is int and 0 <= step < len(node)
            if not (is_index or (type(node) is dict and step in node)):
                raise mismatch(path, f"the message has nothing there{_hint(node, path[:depth])}")
            node = node[step]
        if type(node) is not _FrameAt:
            raise mismatch(path, "the message has no plain array there")
        return node.index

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


def grafted(message: Any, path: Path, leaf: object) -> Any:
    """The message with `leaf` at that path."""
    if not path:
        return leaf
    child = grafted(message[path[0]], path[1:], leaf)
    if child is message[path[0]]:
        return message
    if type(message) is tuple:
        return (*message[: path[0]], child, *message[path[0] + 1 :])
    message[path[0]] = child
    return message
