"""Users' own types: which may travel, and under what name."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from msgxfer.codec.annotations import FieldClasses, Missing
from msgxfer.codec.classes import Join, Split, codec_from, default_codec, has_own_hooks

_T = TypeVar("_T")

_FIXED_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray),
    *(list, tuple, dict, OrderedDict, set, frozenset, np.ndarray),
)


class Registration(NamedTuple):
    """An instance travels as a state, which is any value, and its named attributes."""

    cls: type
    name: str
    split: Split
    join: Join
    is_implied: bool
    """It was found in another class's fields, and gives way to any call of `register`."""


BY_TYPE: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}
# Reentrant, since a signal handler may send or receive.
_lock = threading.RLock()
# Those made with `encode`, each with whether it serves subclasses.
_bases: dict[type, bool] = {}
# Classes whose annotations use names that weren't defined yet.
_incomplete: dict[type, list[Missing]] = {}


def register(
    cls: type[_T],
    *,
    name: str | None = None,
    encode: Callable[[_T], Any] | None = None,
    decode: Callable[[Any], _T] | None = None,
    subclasses: bool = False,
) -> type[_T]:
    """Let instances of exactly `cls` travel. Both ends must register it, under the same name.

    Dataclasses, pydantic models, attrs classes, msgspec structs, named tuples, enums,
    `SimpleNamespace` and ndarray subclasses need no functions. Those of them that `cls` names in
    its annotations are then registered too. For anything else, `encode(obj)` returns a value that
    can be sent, and `decode(value)` makes the object again.
    With `subclasses`, those two also serve subclasses that aren't registered themselves.
    `name` defaults to `cls.__qualname__`. One that another class has raises ValueError, unless
    that is an earlier definition with the same module and name.
    Returns `cls`, so that it also works as a decorator.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if cls in _FIXED_TYPES:
        raise ValueError(f"{cls.__name__} already travels as itself. Register a subclass instead")
    if name is None:
        name = cls.__qualname__
    if type(name) is not str or not name:
        raise TypeError(f"name must be a non-empty string, not {name!r}")
    if subclasses and encode is None:
        raise TypeError("subclasses=True needs encode= and decode= functions")
    if encode is None and decode is None:
        codec = default_codec(cls)
    elif callable(encode) and callable(decode):
        codec = codec_from(encode, decode)
    else:
        raise TypeError("encode and decode must both be functions, or both be left out")
    if codec is None:
        raise TypeError(
            f"{cls.__qualname__} is not a plain dataclass, a pydantic model, an attrs class, a "
            "msgspec struct, a named tuple, an enum, a SimpleNamespace or an ndarray subclass. "
            "Pass encode= and decode= functions"
        )
    with _lock:
        other = BY_NAME.get(name)
        if other is not None and not other.is_implied and _full_name(other.cls) != _full_name(cls):
            raise ValueError(
                f"the name {name!r} is already registered for {other.cls!r}. "
                "Pass another name= on both ends"
            )
        BY_NAME[name] = BY_TYPE[cls] = Registration(cls, name, codec[0], codec[1], False)
        _bases.pop(cls, None)
        if encode is None:
            _imply_fields_of(cls)
        else:
            _bases[cls] = bool(subclasses)
        _name_implied()
    return cls


def complete() -> bool:
    """Register the classes that were defined after an annotation named them. True if any was."""
    if not _incomplete:
        return False
    with _lock:
        ready = [
            cls
            for cls, missing in _incomplete.copy().items()
            if any(name in namespace for namespace, name in missing)
        ]
        for cls in ready:
            _imply_fields_of(cls)
        if ready:
            _name_implied()
    return bool(ready)


def inherited_by(kind: type, serves_subclasses: bool) -> Registration | None:
    """The registration of its nearest base that does, or doesn't, serve subclasses."""
    return _nearest_base(kind, serves_subclasses) if _bases else None


def _imply_fields_of(cls: type) -> None:
    fields = FieldClasses(cls)
    _incomplete.pop(cls, None)
    if fields.missing:
        _incomplete[cls] = fields.missing
    for each in fields.found:
        # NumPy's own subclasses of ndarray have their encodings.
        if each in BY_TYPE or each.__module__.partition(".")[0] == "numpy":
            continue
        # Hooks would run on a peer's data, which takes the user's own call of `register`.
        if not has_own_hooks(each) and (codec := default_codec(each)) is not None:
            BY_TYPE[each] = Registration(each, each.__qualname__, codec[0], codec[1], True)
            _imply_fields_of(each)


def _name_implied() -> None:
    """Classes that share a name are told apart by their modules, in whatever order they came."""
    implied = []
    for each in list(BY_TYPE.values()):
        if each.is_implied and inherited_by(each.cls, True) is not None:
            del BY_TYPE[each.cls]
        elif each.is_implied:
            implied.append(each)
    explicit = {name: each for name, each in BY_NAME.items() if not each.is_implied}
    claims: dict[str, set[str]] = {}
    for each in implied:
        name = each.cls.__qualname__
        rival = explicit.get(name, each).cls
        claims.setdefault(name, set()).update([_full_name(each.cls), _full_name(rival)])
    named = {}
    for each in implied:
        name = each.cls.__qualname__
        name = name if len(claims[name]) == 1 else _full_name(each.cls)
        named[name] = BY_TYPE[each.cls] = each._replace(name=name)
    for name in BY_NAME.keys() - explicit.keys() - named.keys():
        del BY_NAME[name]
    BY_NAME.update(named | explicit)


def _nearest_base(kind: type, serves_subclasses: bool) -> Registration | None:
    bases = [base for base, serves in _bases.copy().items() if serves == serves_subclasses]
    bases = [base for base in bases if _derives(kind, base)]
    # An abstract base need not be among the real ones.
    nearest = next((base for base in kind.__mro__ if base in bases), bases[-1] if bases else None)
    return None if nearest is None else BY_TYPE[nearest]


def _derives(kind: type, base: type) -> bool:
    try:
        return issubclass(kind, base)
    except TypeError:  # As for a protocol.
        return False


def _full_name(cls: type) -> str:
    # multiprocessing's children know the main module by another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"
