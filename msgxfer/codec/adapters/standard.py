"""The plain values of the standard library."""

import ipaddress
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

from msgxfer.codec.adapters import Fields, exactly
from msgxfer.refusal import Unsupported

_PATHS = pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath
_ADDRESSES = [
    getattr(ipaddress, f"IPv{version}{kind}")
    for version in (4, 6)
    for kind in ("Address", "Interface", "Network")
]
_WRITTEN_AS_TEXT = (*_PATHS, *_ADDRESSES, Decimal)
_FACTORIES = {
    each.__name__: each
    for each in (
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        bytearray,
        list,
        tuple,
        dict,
        set,
        frozenset,
    )
} | {each.__name__: each for each in (Counter, OrderedDict, deque)}
# Making a fraction or a range takes time quadratic in the length of its integers.
_MOST_BITS = 2**16


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind in _WRITTEN_AS_TEXT:
        return kind.__name__, str(value)
    if kind is Counter and vars(value):
        raise Unsupported("it is a Counter with attributes")
    return (kind.__name__, *_SPLIT[kind](value)) if kind in _SPLIT else None


def _integers(*numbers: Any) -> Fields:
    if any(exactly(int, number).bit_length() > _MOST_BITS for number in numbers):
        raise Unsupported(f"it holds an integer of over {_MOST_BITS} bits")
    return numbers


def _split_defaultdict(value: defaultdict[Any, Any]) -> Fields:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise Unsupported("it is a defaultdict whose default_factory is not a built-in type")
    return factory and factory.__name__, dict(value)


def _from_text(kind: Callable[[str], object]) -> Callable[[str], object]:
    return lambda text: kind(exactly(str, text))


_SPLIT: dict[type, Callable[[Any], Fields]] = {
    UUID: lambda value: (value.bytes,),
    Fraction: lambda value: _integers(*map(int, value.as_integer_ratio())),
    range: lambda value: _integers(value.start, value.stop, value.step),
    slice: lambda value: (value.start, value.stop, value.step),
    type(...): lambda _: (),
    deque: lambda value: (list(value), value.maxlen),
    Counter: lambda value: (dict(value),),
    defaultdict: _split_defaultdict,
}

JOIN: dict[str, Callable[..., object]] = {
    **{kind.__name__: _from_text(kind) for kind in _WRITTEN_AS_TEXT},
    "UUID": lambda data: UUID(bytes=exactly(bytes, data)),
    "Fraction": lambda top, bottom: Fraction(*_integers(top, bottom)),
    "range": lambda start, stop, step: range(*_integers(start, stop, step)),
    "slice": lambda start, stop, step: slice(start, stop, step),
    "ellipsis": lambda: ...,
    "deque": lambda items, maxlen: deque(exactly(list, items), maxlen),
    "Counter": lambda counts: Counter(exactly(dict, counts)),
    "defaultdict": lambda name, items: defaultdict(name and _FACTORIES[name], exactly(dict, items)),
}
