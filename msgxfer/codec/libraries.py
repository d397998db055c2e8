"""One adapter for each array library, and the choice between them."""

from typing import Any

import numpy as np

from msgxfer.arrays import foreign, torch
from msgxfer.arrays import numpy as numpy_arrays
from msgxfer.arrays.base import Exported, Library
from msgxfer.arrays.strided import Array
from msgxfer.errors import quote_peer
from msgxfer.gpu import cupy
from msgxfer.gpu import torch as gpu_torch
from msgxfer.header import Form, Shape, check_size
from msgxfer.refusal import too_new

INNER = "inner"
"""The library of a NumPy array that another value is made from, so it has to stay on the host."""

_LIBRARIES: dict[str, Library] = {
    "numpy": numpy_arrays.NumpyLibrary(),
    "recarray": numpy_arrays.NumpyLibrary(np.recarray),
    INNER: numpy_arrays.NumpyLibrary(),
    "cupy": numpy_arrays.NumpyLibrary(),
    "torch": torch.TorchLibrary(),
}


def export(obj: Any, *, writable: bool = False) -> Exported | None:
    """Describe an object as one frame.

    Returns None if it is no such array, and raises Unsupported if it is one that can't travel.
    """
    library = numpy_arrays.LIBRARY_OF.get(type(obj))
    if library is not None:
        return None if obj.dtype.hasobject else numpy_arrays.export(obj, library)
    if isinstance(obj, (np.ndarray, np.generic, bytes, bytearray, str, int, float)):
        # These are more than their memory, or have an encoding of their own.
        return None
    if torch.is_tensor(obj):
        tensor = torch.check(obj, writable)
        return torch.export(tensor, writable) if tensor.is_cpu else gpu_torch.export(tensor)
    if (on_gpu := cupy.export(obj, writable=writable)) is not None:
        return on_gpu
    array = foreign.view(obj)
    return None if array is None else export(array)


def library_of(form: Form) -> Library:
    library = _LIBRARIES.get(form.library)
    if library is None:
        raise too_new(f"an array of the library {quote_peer(form.library)}")
    return library


def rebuild(form: Form, shape: Shape, memory: Array) -> object:
    """Make an array in `memory`, which is the frame's bytes, writable and aligned."""
    library = library_of(form)
    dtype = library.storage_dtype(form.dtype)
    check_size(shape, dtype.itemsize, memory.nbytes)
    array: Array = np.ndarray(shape, dtype, memory, 0, None, form.order)
    return library.wrap(array, form.dtype)
