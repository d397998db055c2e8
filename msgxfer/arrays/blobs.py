"""Frames that are just bytes: `bytes`, `bytearray` and long strings."""

import ctypes

from msgxfer.arrays.base import LARGE_FRAME, Array, Library, Memory
from msgxfer.arrays.memory import address_of, flat_view, memory_at, owner_of
from msgxfer.header import Form, Frame, form_of, malformed
from msgxfer.system.packing import TEXT_ERRORS

FORM_OF: dict[type, Form] = {
    cls: form_of(cls.__name__, "|u1", "C", "cpu") for cls in (bytes, bytearray, str)
}

# `bytearray(n)` would touch every page before the first byte has arrived. So would `bytes(n)`, with
# the allocator of a free-threaded Python.
_Maker = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)
_uninitialised_bytearray = _Maker(("PyByteArray_FromStringAndSize", ctypes.pythonapi))
_uninitialised_bytes = _Maker(("PyBytes_FromStringAndSize", ctypes.pythonapi))


class BlobLibrary(Library):
    """Makes one of the three types. They have no shape or dtype, and share no memory."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def allocate(self, nbytes: int) -> Memory:
        is_large = nbytes >= LARGE_FRAME
        if self.cls is bytes and nbytes:
            # Filling new bytes that nobody has seen is what C code does.
            blob = _uninitialised_bytes(None, nbytes) if is_large else bytes(nbytes)
            return memory_at(address_of(blob), nbytes, blob)
        if self.cls is bytearray:
            return _uninitialised_bytearray(None, nbytes) if is_large else bytearray(nbytes)
        return Library.allocate(self, nbytes)

    def adopt(self, frame: Frame, memory: Memory) -> object:
        if self.cls is bytes and frame.nbytes:
            return owner_of(memory)
        return memory if self.cls is bytearray else self.copy(frame, memory, 0)

    def copy(self, frame: Frame, source: Memory, start: int) -> object:
        if self.cls is bytes and type(source) is bytes:
            whole: bytes = source
            return whole[start : start + frame.nbytes]
        data = flat_view(source)[start : start + frame.nbytes]
        try:
            return str(data, "utf-8", TEXT_ERRORS) if self.cls is str else self.cls(data)
        except UnicodeDecodeError:
            raise malformed("a string's frame is not UTF-8") from None

    def share(self, frame: Frame, data: memoryview) -> object:
        return self.copy(frame, data, 0)

    def view(self, frame: Frame, memory: Array) -> object:
        return self.copy(frame, memory, 0)
