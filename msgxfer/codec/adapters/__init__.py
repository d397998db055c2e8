"""Values of other libraries, each as a name and some fields that can travel.

An adapter is a module here with `split(value)`, which returns the name and the fields or None, and
`JOIN`, which maps each name to what rebuilds the value. It is loaded when it is first needed.
A peer's bytes choose among those functions, and can name nothing else.
"""

import functools
import importlib
from typing import Any

from msgxfer.errors import SerializationError, quote_peer
from msgxfer.refusal import (
    Refusal,
    Unsupported,
    cannot_rebuild,
    check_can_send,
    import_for_message,
    too_new,
)
from msgxfer.system.versions import why_too_old

Fields = tuple[Any, ...]

_STANDARD = ("builtins", "collections", "decimal", "fractions", "ipaddress", "pathlib", "uuid")
_LIBRARIES = ("dateutil", "numpy", "pandas", "pyarrow", "pytz", "scipy", "torch")
_ADAPTER_OF = dict.fromkeys(_STANDARD, "standard") | {name: name for name in _LIBRARIES}
_ADAPTER_OF["ml_dtypes"] = "numpy"
# These say that they are built in.
_ARROW_INTERVALS = ("MonthDayNano", "DayTime", "Month")


class Pieces(list[memoryview]):
    """A field that is flat buffers. They travel uncopied, and arrive as one array of bytes."""


def trimmed(value: object) -> object:
    """What to pickle in its place. A slice of Arrow data would take all that it was cut from."""
    adapter = _adapter_of(type(value))
    if adapter not in ("pandas", "pyarrow") or why_too_old(importlib.import_module(adapter)):
        return value
    try:
        return _load(adapter).trimmed(value)
    except Exception as error:
        raise Refusal(f"taking it apart raised {error!r:.300}") from error


def split(value: object) -> tuple[str, Fields] | None:
    """None if no adapter knows the type. Raises Unsupported if one can't do this value."""
    adapter = _adapter_of(type(value))
    if adapter is None:
        return None
    try:
        parts = _load(adapter).split(value)
    except (Unsupported, MemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"taking it apart raised {error!r:.300}") from error
    return None if parts is None else (f"{adapter}.{parts[0]}", parts[1:])


def join(name: str, *fields: object) -> object:
    adapter, _, kind = name.partition(".")
    if adapter not in _ADAPTER_OF.values():
        raise too_new(f"a {quote_peer(name)}")
    library = None
    if adapter in _LIBRARIES:
        library = import_for_message(adapter, f"a value of {adapter}")
    try:
        rebuild = _load(adapter).JOIN.get(kind)
        if rebuild is None:
            raise too_new(f"a {quote_peer(name)}")
        return rebuild(*fields)
    except SerializationError:
        raise
    except Exception as error:
        # The sender's may be newer.
        version = "" if library is None else f" with {adapter} {library.__version__}"
        raise cannot_rebuild(f"making a {name}{version} raised {error!a:.300}") from error


def _adapter_of(kind: type) -> str | None:
    package = kind.__module__.partition(".")[0]
    if package == "builtins" and kind.__name__ in _ARROW_INTERVALS:
        return "pyarrow"
    # Arrow's extension types are subclasses, which Arrow itself keeps track of.
    for base in kind.__mro__:
        if base.__module__ == "pyarrow.lib":
            return "pyarrow"
    return _ADAPTER_OF.get(package)


@functools.cache
def _load(adapter: str) -> Any:
    if adapter in _LIBRARIES:
        check_can_send(importlib.import_module(adapter))
    return importlib.import_module(f"{__name__}.{adapter}")


def exactly(kind: type[Any], value: Any) -> Any:
    """Check a field. A library may do anything with an argument that it doesn't expect."""
    if type(value) is not kind:
        raise TypeError(f"a field is of type {type(value).__name__}, not {kind.__name__}")
    return value
