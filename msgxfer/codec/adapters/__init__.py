"""Values of other libraries, each as a name and some fields that can travel.

An adapter is a module here with `split(value)`, which returns the name and the fields or None, and
`JOIN`, which maps each name to what rebuilds the value. It is loaded when it is first needed.
A peer's bytes choose among those functions, and can name nothing else.
"""

import importlib
from typing import Any

from msgxfer.errors import SerializationError, quote_peer
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message, too_new

Fields = tuple[Any, ...]

_STANDARD = ("builtins", "collections", "decimal", "fractions", "pathlib", "uuid")
_LIBRARIES = ("numpy", "pandas", "pyarrow", "scipy", "torch")
_ADAPTER_OF = dict.fromkeys(_STANDARD, "standard") | {name: name for name in _LIBRARIES}
_ADAPTER_OF["ml_dtypes"] = "numpy"


class Pieces(list[memoryview]):
    """A field that is flat buffers. They travel uncopied, and arrive as one array of bytes."""


def split(value: object) -> tuple[str, Fields] | None:
    """None if no adapter knows the type. Raises Unsupported if one can't do this value."""
    adapter = _ADAPTER_OF.get(type(value).__module__.partition(".")[0])
    if adapter is None:
        return None
    try:
        parts = importlib.import_module(f"{__name__}.{adapter}").split(value)
    except (Unsupported, MemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"taking it apart raised {error!r:.300}") from error
    return None if parts is None else (f"{adapter}.{parts[0]}", parts[1:])


def join(name: str, *fields: object) -> object:
    adapter, _, kind = name.partition(".")
    if adapter not in _ADAPTER_OF.values():
        raise too_new(f"a {quote_peer(name)}")
    if adapter in _LIBRARIES:
        import_for_message(adapter, f"a value of {adapter}")
    try:
        rebuild = importlib.import_module(f"{__name__}.{adapter}").JOIN.get(kind)
        if rebuild is None:
            raise too_new(f"a {quote_peer(name)}")
        return rebuild(*fields)
    except SerializationError:
        raise
    except Exception as error:
        raise cannot_rebuild(f"making a {name} raised {error!a:.300}") from error


def exactly(kind: type[Any], value: Any) -> Any:
    """Check a field. A library may do anything with an argument that it doesn't expect."""
    if type(value) is not kind:
        raise TypeError(f"a field is of type {type(value).__name__}, not {kind.__name__}")
    return value
