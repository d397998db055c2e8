"""Users' own types: which may travel, under what name, and how they come apart."""

import dataclasses
import enum
import threading
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

_T = TypeVar("_T")

Attributes: TypeAlias = dict[str, Any]
_Split: TypeAlias = Callable[[Any], tuple[object, Attributes]]
_Join: TypeAlias = Callable[[Any, Attributes], object]

_FIXED_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray),
    *(list, tuple, dict, OrderedDict, set, frozenset, np.ndarray),
)


class Registration(NamedTuple):
    """An instance travels as a state, which is any value, and its named attributes."""

    cls: type
    name: str
    split: _Split
    join: _Join


BY_TYPE: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}
_lock = threading.Lock()
# Those made with `encode`, each with whether it serves subclasses.
_bases: dict[type, bool] = {}


def register(
    cls: type[_T],
    *,
    name: str | None = None,
    encode: Callable[[_T], Any] | None = None,
    decode: Callable[[Any], _T] | None = None,
    subclasses: bool = False,
) -> type[_T]:
    """Let instances of exactly `cls` travel. Both ends must register it, under the same name.

    Dataclasses, named tuples, enums and ndarray subclasses need no functions. For anything else,
    `encode(obj)` returns a value that can be sent, and `decode(value)` makes the object again.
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
    split: _Split
    join: _Join
    if subclasses and encode is None:
        raise TypeError("subclasses=True needs encode= and decode= functions")
    if encode is None and decode is None:
        split, join = _default_codec(cls)
    elif callable(encode) and callable(decode):
        split, join = _custom_codec(encode, decode)
    else:
        raise TypeError("encode and decode must both be functions, or both be left out")
    with _lock:
        other = BY_NAME.get(name)
        if other is not None and _full_name(other.cls) != _full_name(cls):
            raise ValueError(
                f"the name {name!r} is already registered for {other.cls!r}. "
                "Pass another name= on both ends"
            )
        BY_NAME[name] = BY_TYPE[cls] = Registration(cls, name, split, join)
        _bases.pop(cls, None)
        if encode is not None:
            _bases[cls] = bool(subclasses)
    return cls


def inherited_by(kind: type, serves_subclasses: bool) -> Registration | None:
    """The registration of its nearest base that does, or doesn't, serve subclasses."""
    return _nearest_base(kind, serves_subclasses) if _bases else None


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


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _custom_codec(
    encode: Callable[[Any], Any], decode: Callable[[Any], object]
) -> tuple[_Split, _Join]:
    def join(state: Any, attributes: Attributes) -> object:
        if attributes:
            raise ValueError("the sender has no encode for it. Register it alike on both ends")
        return decode(state)

    return (lambda obj: (encode(obj), {})), join


def _default_codec(cls: type) -> tuple[_Split, _Join]:
    if issubclass(cls, enum.Flag):
        return (lambda flags: (flags._value_, {})), (lambda value, _: cls(value))
    if issubclass(cls, enum.Enum):
        return _split_member, (lambda name, _: cls[name])
    if issubclass(cls, np.ndarray):
        return _array_codec(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_codec(cls)
    if dataclasses.is_dataclass(cls) and _holds_only_attributes(cls):
        return _dataclass_codec(cls)
    raise TypeError(
        f"{cls.__qualname__} is not a plain dataclass, a named tuple, an enum or an ndarray "
        "subclass. Pass encode= and decode= functions"
    )


def _split_member(member: enum.Enum) -> tuple[object, Attributes]:
    # Not `name`, which a class may override. `_missing_` can make values that no name finds.
    if type(member).__members__.get(member._name_) is not member:
        raise ValueError("it is not a declared member. Register the enum with encode and decode")
    return member._name_, {}


def _holds_only_attributes(cls: type) -> bool:
    """False if a built-in base, such as list, has state that attributes don't show."""
    makers = (vars(base).get("__new__") for base in cls.__mro__[:-1])
    return not any(isinstance(new, types.BuiltinFunctionType) for new in makers)


class _AttributeAccess:
    """Reads and writes an instance's `__dict__` and slots, without running its methods."""

    def __init__(self, cls: type) -> None:
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def read(self, obj: object) -> Attributes:
        own = getattr(obj, "__dict__", ())
        attributes = own.copy() if type(own) is dict else dict(own)
        # `Box[int](...)` leaves this note for type checkers.
        attributes.pop("__orig_class__", None)
        for name, slot in self._slots.items():
            try:
                attributes[name] = slot.__get__(obj)
            except AttributeError:
                continue
        return attributes

    def write(self, obj: _T, attributes: Attributes) -> _T:
        if attributes and not self._slots:
            obj.__dict__.update(attributes)
            return obj
        for name, value in attributes.items():
            if name in self._slots:
                self._slots[name].__set__(obj, value)
            else:
                vars(obj)[name] = value
        return obj


def _check_fields(sent: Any, own: list[str]) -> None:
    if sent != own and sorted(sent) != sorted(own):
        raise ValueError(f"the sender's class has the fields {sent}, but this one has {own}")


def _dataclass_codec(cls: type) -> tuple[_Split, _Join]:
    access = _AttributeAccess(cls)
    fields = [field.name for field in dataclasses.fields(cls)]

    def join(sent_fields: Any, attributes: Attributes) -> object:
        _check_fields(sent_fields, fields)
        return access.write(object.__new__(cls), attributes)

    return (lambda obj: (fields, access.read(obj))), join


def _named_tuple_codec(cls: Any) -> tuple[_Split, _Join]:
    access = _AttributeAccess(cls)
    fields = list(cls._fields)

    def split(obj: Any) -> tuple[object, Attributes]:
        return fields, dict(zip(fields, obj, strict=True)) | access.read(obj)

    def join(sent_fields: Any, attributes: Attributes) -> object:
        _check_fields(sent_fields, fields)
        values = [attributes.pop(name) for name in fields]
        return access.write(tuple.__new__(cls, values), attributes)

    return split, join


def _array_codec(cls: Any) -> tuple[_Split, _Join]:
    access = _AttributeAccess(cls)
    base: Any = np.ndarray
    inherited: set[str] = set()
    if issubclass(cls, np.ma.MaskedArray):
        base = np.ma.MaskedArray
        inherited = set(vars(base([0])))

    def split(array: Any) -> tuple[object, Attributes]:
        own = {name: value for name, value in access.read(array).items() if name not in inherited}
        return np.ndarray.view(array, base), own

    def join(array: Any, attributes: Attributes) -> object:
        return access.write(np.ndarray.view(array, cls), attributes)

    return split, join
