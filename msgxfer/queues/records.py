"""Dataclass instances that pickle would treat as a class's name and a dict of attributes.

Sending just those two takes half the time, since pickle runs the import system for every name.
"""

import importlib
import sys
from typing import Any

# Each changes what pickle does with an instance.
_HOOKS = frozenset(
    {
        *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__slots__"),
        *("__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"),
    }
)
_IMMUTABLE_TYPE = 1 << 8  # The flag of classes that are written in C.

MARK = 0
"""The first byte of a name, with which no pickle begins."""


def name_of(cls: type) -> bytes | None:
    """None unless it is such a dataclass, at the top of its module."""
    if type(cls) is not type or not hasattr(cls, "__dataclass_fields__"):
        return None
    for base in cls.__mro__[:-1]:
        if base.__flags__ & _IMMUTABLE_TYPE or not _HOOKS.isdisjoint(vars(base)):
            return None
    module, name = cls.__module__, cls.__qualname__
    if getattr(sys.modules.get(module), name, None) is not cls:
        return None
    return f"\0{module}:{name}".encode()


def rebuild(name: bytes, attributes: dict[str, Any]) -> Any:
    module, _, qualname = name[1:].decode().rpartition(":")
    # Importing also waits for a module that another thread is still running.
    cls = getattr(sys.modules.get(module), qualname, None)
    record = object.__new__(cls or getattr(importlib.import_module(module), qualname))
    vars(record).update(attributes)
    return record
