"""Frames that are just bytes: `bytes`, `bytearray` and long strings."""

import ctypes
from types import SimpleNamespace

import numpy as np

from msgxfer.arrays.strided import BYTE, Array
from msgxfer.header import TEXT_ERRORS, FormFields, malformed

FORM_OF: dict[type, FormFields] = {
    cls: (cls.__name__, "|u1", "C", "cpu") for cls in (bytes, bytearray, str)
}
BINARY = ("bytes", "bytearray")
LIBRARIES = (*BINARY, "str")

# `bytearray(n)` would touch every page before the first byte has arrived.
_uninitialised_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


def allocate(library: str | None, nbytes: int) -> bytes | bytearray:
    """The final object of a large frame, to be filled through `writable_view`."""
    if library == "bytes":
        return bytes(nbytes)
    blob: bytearray = _uninitialised_bytearray(None, nbytes)
    return blob


def writable_view(blob: bytes | bytearray) -> memoryview:
    """For a blob from `allocate`. Filling new bytes that nobody has seen is what C code does."""
    if isinstance(blob, bytearray):
        return memoryview(blob)
    interface = dict(np.frombuffer(blob, BYTE).__array_interface__)
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=blob)).data


def rebuild(library: str, data: Array | memoryview | bytes | bytearray) -> object:
    if type(data).__name__ == library:
        return data
    view = data.data if isinstance(data, np.ndarray) else data
    if library == "bytes":
        return bytes(view)
    if library == "bytearray":
        return bytearray(view)
    try:
        return str(view, "utf-8", TEXT_ERRORS)
    except UnicodeDecodeError:
        raise malformed("a string's frame is not UTF-8") from None
