"""How instances come apart when their class is registered with no functions.

An instance is restored as it was, as by pickle: no `__init__`, validator or converter runs again,
unless the class has its own hooks for pickle, and they ask for that.
"""

import copyreg
import dataclasses
import enum
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

_T = TypeVar("_T")

Attributes: TypeAlias = dict[str, Any]
Split: TypeAlias = Callable[[Any], tuple[object, Attributes]]
Join: TypeAlias = Callable[[Any, Attributes], object]
Codec: TypeAlias = tuple[Split, Join]

# A hash that an instance has cached would be wrong in another process.
_ATTRS_HASH = "_attrs_cached_hash"
_MSGSPEC_HASH = "__msgspec_cached_hash__"
_MODEL_SLOTS = "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
_HOOKS = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"
# The hooks that these supply only copy attributes.
_HOOK_SUPPLIERS = "builtins", "dataclasses", "attr", "pydantic"
_NEW_OBJECT = vars(copyreg)["__newobj__"]


def codec_from(encode: Callable[[Any], Any], decode: Callable[[Any], object]) -> Codec:
    def join(state: Any, attributes: Attributes) -> object:
        if attributes:
            raise ValueError("the sender has no encode for it. Register it alike on both ends")
        return decode(state)

    return (lambda obj: (encode(obj), {})), join


def default_codec(cls: Any) -> Codec | None:
    """None if the class needs functions."""
    if issubclass(cls, enum.Flag):
        return (lambda flags: (flags._value_, {})), (lambda value, _: cls(value))
    if issubclass(cls, enum.Enum):
        return _split_member, (lambda name, _: cls[name])
    if issubclass(cls, np.ndarray):
        return _array_codec(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_codec(cls)
    if issubclass(cls, types.SimpleNamespace):
        return _record_codec(cls, [], types.SimpleNamespace.__new__)
    if _derives(cls, "msgspec", "Struct"):
        return _struct_codec(cls)
    if not _holds_only_attributes(cls):
        return _library_codec(cls)
    if is_model(cls):
        return _model_codec(cls)
    if _derives(cls, "pydantic.v1.main", "BaseModel"):
        return _record_codec(cls, list(cls.__fields__), object.__new__)
    if hasattr(cls, "__attrs_attrs__"):
        return _record_codec(cls, [field.name for field in cls.__attrs_attrs__], object.__new__)
    if hasattr(cls, "__dataclass_fields__"):
        return _record_codec(cls, [field.name for field in dataclasses.fields(cls)], object.__new__)
    return _library_codec(cls)


def is_model(cls: type) -> bool:
    return _derives(cls, "pydantic.main", "BaseModel")


def has_own_hooks(cls: type) -> bool:
    """Whether it tells pickle what its state is. An array needs hooks just to keep attributes."""
    modules = [getattr(getattr(cls, name, None), "__module__", None) for name in _HOOKS]
    return not issubclass(cls, (enum.Enum, np.ndarray)) and any(
        module and module.partition(".")[0] not in _HOOK_SUPPLIERS for module in modules
    )


def _derives(cls: type, module: str, name: str) -> bool:
    """A library that hasn't been imported has no subclasses."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in cls.__mro__


def _library_codec(cls: Any) -> Codec | None:
    """For the values that pydantic and msgspec themselves put in fields."""
    if _derives(cls, "pydantic_core", "TzInfo"):
        return codec_from(lambda zone: zone.__reduce__()[1][0], cls)
    if _derives(cls, "msgspec", "UnsetType"):
        return codec_from(lambda _: None, lambda _: sys.modules["msgspec"].UNSET)
    if _derives(cls, "msgspec", "Raw"):
        return codec_from(bytes, cls)
    if cls.__module__ == "pydantic.types" and cls.__name__ == "ByteSize":
        return codec_from(int, cls)
    if cls.__module__ == "pydantic.networks" and hasattr(cls, "unicode_string"):
        return codec_from(str, cls)
    if cls.__module__ == "pydantic.types" and hasattr(cls, "get_secret_value"):
        return codec_from(cls.get_secret_value, cls)
    return None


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

    def __init__(self, cls: type, but: tuple[str, ...] = ()) -> None:
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and name not in but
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
            slot = self._slots.get(name)
            if slot is not None:
                slot.__set__(obj, value)
            else:
                vars(obj)[name] = value
        return obj


def _check_fields(sent: Any, own: list[str]) -> None:
    if sent != own and sorted(sent) != sorted(own):
        raise ValueError(f"the sender's class has the fields {sent}, but this one has {own}")


def _with_hooks(cls: Any, fields: list[str], plain_split: Split, plain_join: Join) -> Codec:
    """The plain codec, unless the class has its own hooks. Their state travels in a tuple."""
    if not has_own_hooks(cls):
        return plain_split, plain_join
    access = _AttributeAccess(cls)
    reduces = (
        cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__
    )

    def split(obj: Any) -> tuple[object, Attributes]:
        reduced = obj.__reduce_ex__(4)
        if type(reduced) is tuple and all(part is None for part in reduced[3:]):
            make, args, state = reduced[0], reduced[1], reduced[2] if reduced[2:] else None
            if type(state) is dict:
                state = {key: each for key, each in state.items() if key != "__orig_class__"}
                if _ATTRS_HASH in state:
                    state[_ATTRS_HASH] = None
            if make is _NEW_OBJECT and args[0] is cls:
                return (fields, False, args[1:], state), {}
            head, attributes = plain_split(obj)
            passed = sorted([id(each) for each in args if each is not cls])
            if state is None and head is fields and passed == sorted(map(id, attributes.values())):
                return head, attributes  # The hook neither adds nor hides anything.
            if make is cls:
                return (fields, True, args, state), {}
        raise ValueError(
            "only pickle can follow its __reduce__. Register it with encode and decode"
        )

    def join(sent: Any, attributes: Attributes) -> object:
        if type(sent) is not tuple:
            return plain_join(sent, attributes)
        sent_fields, is_called, args, state = sent
        _check_fields(sent_fields, fields)
        if is_called and not reduces:
            raise ValueError("the sender's class has a __reduce__, but this one has none")
        obj = cls(*args) if is_called else cls.__new__(cls, *args)
        if state is not None and hasattr(cls, "__setstate__"):
            obj.__setstate__(state)
        else:
            for part in state if type(state) is tuple else [state]:  # `__dict__`, and slots.
                access.write(obj, {} if part is None else dict(part))
        return obj

    return split, join


def _record_codec(cls: type, fields: list[str], new: Callable[[Any], object]) -> Codec:
    access = _AttributeAccess(cls)

    def split(obj: object) -> tuple[object, Attributes]:
        attributes = access.read(obj)
        if _ATTRS_HASH in attributes:
            attributes[_ATTRS_HASH] = None
        return fields, attributes

    def join(sent_fields: Any, attributes: Attributes) -> object:
        _check_fields(sent_fields, fields)
        return access.write(new(cls), attributes)

    return _with_hooks(cls, fields, split, join)


def _struct_codec(cls: Any) -> Codec:
    access = _AttributeAccess(cls, (_MSGSPEC_HASH,))
    fields = list(cls.__struct_fields__)

    def join(sent_fields: Any, attributes: Attributes) -> object:
        _check_fields(sent_fields, fields)
        # Only its constructor makes a struct, so what `__post_init__` assigns is undone afterwards.
        return access.write(cls(**{name: attributes[name] for name in fields}), attributes)

    return _with_hooks(cls, fields, lambda obj: (fields, access.read(obj)), join)


def _model_codec(cls: Any) -> Codec:
    access = _AttributeAccess(cls, _MODEL_SLOTS)
    fields = list(cls.model_fields)
    all_set = set(fields)
    # By the slots themselves, since a model's `__setattr__` validates, or refuses if it is frozen.
    base = vars(sys.modules["pydantic.main"].BaseModel)
    put_set, put_extra, put_private = [base[name].__set__ for name in _MODEL_SLOTS]

    def split(model: Any) -> tuple[object, Attributes]:
        given = model.__pydantic_fields_set__
        extra, private = model.__pydantic_extra__, model.__pydantic_private__
        if extra is None and private is None and given == all_set:
            return fields, access.read(model)
        return [fields, list(given), extra, private], access.read(model)

    def join(state: Any, attributes: Attributes) -> object:
        is_long = bool(state) and type(state[0]) is list
        sent_fields, given, extra, private = state if is_long else (state, state, None, None)
        _check_fields(sent_fields, fields)
        if type(given) is not list:
            raise TypeError("the names of the fields that were set are not a list")
        model = object.__new__(cls)
        put_set(model, set(given))
        put_extra(model, extra)
        put_private(model, private)
        return access.write(model, attributes)

    return _with_hooks(cls, fields, split, join)


def _named_tuple_codec(cls: Any) -> Codec:
    access = _AttributeAccess(cls)
    fields = list(cls._fields)

    def split(obj: Any) -> tuple[object, Attributes]:
        return fields, dict(zip(fields, obj, strict=True)) | access.read(obj)

    def join(sent_fields: Any, attributes: Attributes) -> object:
        _check_fields(sent_fields, fields)
        values = [attributes.pop(name) for name in fields]
        return access.write(tuple.__new__(cls, values), attributes)

    return _with_hooks(cls, fields, split, join)


def _array_codec(cls: Any) -> Codec:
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
