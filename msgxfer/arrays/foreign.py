"""Any other host array that speaks DLPack or the buffer protocol. It arrives as a NumPy array."""

import functools
import re
from typing import Any

import numpy as np

from msgxfer.arrays.base import Array
from msgxfer.refusal import Unsupported, type_name

_DLPACK_HOST_DEVICES = (1, 3)
_TABLE_PROTOCOLS = "__arrow_c_array__", "__arrow_c_device_array__", "__arrow_c_stream__"
_NO_ARRAY_PACKAGES = "msgspec", "pandas", "pyarrow"
_FIELD_NAME = re.compile(r":[^:]*:")
_POINTER_FORMAT = re.compile(r"[OP&Xz]|Z(?![efdg])")


@functools.lru_cache(maxsize=256)
def is_more_than_an_array(kind: type) -> bool:
    """Whether the memory that it may offer leaves out its meaning: nulls, a type or labels."""
    return any(hasattr(kind, protocol) for protocol in _TABLE_PROTOCOLS) or any(
        base.__module__.partition(".")[0] in _NO_ARRAY_PACKAGES for base in kind.__mro__
    )


def view(obj: Any) -> Array | None:
    """Return a NumPy view of the object's memory, or None if it offers none."""
    name = type_name(type(obj))
    if hasattr(type(obj), "__dlpack__"):
        try:
            if obj.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
                return np.asarray(obj) if _has_ml_dtype(obj) else np.from_dlpack(obj)
        except Exception as error:
            raise Unsupported(f"this {name} failed to export DLPack ({error})") from error
        raise Unsupported(f"this {name} is not in host memory or CUDA memory")
    try:
        buffer = memoryview(obj)
    except TypeError:
        return None
    except Exception as error:
        raise Unsupported(f"this {name} failed to export a buffer ({error})") from error
    if buffer.format != "B" and _POINTER_FORMAT.search(_FIELD_NAME.sub("", buffer.format)):
        raise Unsupported(f"this {name} holds pointers")
    try:
        return np.asarray(buffer)
    except (ValueError, TypeError, RuntimeError, BufferError, RuntimeWarning) as error:
        raise Unsupported(f"NumPy can't read this {name}'s format {buffer.format!r}") from error


def _has_ml_dtype(obj: Any) -> bool:
    """As JAX's bfloat16 arrays do. NumPy's DLPack import lacks those dtypes."""
    dtype = getattr(obj, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes"
