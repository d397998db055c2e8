"""Any other host array that speaks DLPack or the buffer protocol. It arrives as a NumPy array."""

import re
from typing import Any

import numpy as np

from msgxfer.arrays.base import Array
from msgxfer.refusal import Unsupported, type_name

_DLPACK_HOST_DEVICES = (1, 3)
_FIELD_NAME = re.compile(r":[^:]*:")
_POINTER_FORMAT = re.compile(r"[OP&Xz]|Z(?![efdg])")


def view_by_ml_dtypes(obj: Any) -> Array | None:
    """For a host array such as JAX's, whose dtype NumPy's DLPack import lacks."""
    dtype = getattr(obj, "dtype", None) if hasattr(type(obj), "__dlpack__") else None
    if not (isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes"):
        return None
    if isinstance(obj, np.ndarray) or obj.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        return None
    return np.asarray(obj)


def view(obj: Any) -> Array | None:
    """Return a NumPy view of the object's memory, or None if it offers none."""
    name = type_name(type(obj))
    if hasattr(type(obj), "__dlpack__"):
        try:
            if obj.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
                return np.from_dlpack(obj)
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
