"""The choice between the adapters of the array libraries."""

from functools import partial
from typing import Any

import numpy as np

from msgxfer.arrays import base, foreign, torch
from msgxfer.arrays.base import LIBRARY_OF, Exported, Library, RecordLibrary
from msgxfer.arrays.blobs import FORM_OF, BlobLibrary
from msgxfer.arrays.dtypes import Dtype
from msgxfer.errors import quote_peer
from msgxfer.gpu import cupy
from msgxfer.gpu.torch import describe as describe_on_gpu
from msgxfer.header import DtypeSpec, Form
from msgxfer.refusal import Unsupported, raise_if_interrupted, too_new

INNER = "inner"
"""The library of a NumPy array that another value is made from, so it has to stay on the host."""
INNER_TENSOR = "inner torch"


_LIBRARIES: dict[str, Library] = {
    "numpy": Library(),
    "recarray": RecordLibrary(),
    INNER: Library(),
    "cupy": Library(),
    "torch": torch.TorchLibrary(),
    INNER_TENSOR: torch.TorchLibrary(),
    **{cls.__name__: BlobLibrary(cls) for cls in FORM_OF},
}
# These are more than their memory, or have an encoding of their own.
_NO_FRAMES = (np.ndarray, np.generic, bytes, bytearray, str, int, float)


class _UnknownLibrary(Library):
    """Its frames can land, so that the connection goes on, but they make no value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        raise too_new(f"an array of the library {quote_peer(self._name)}")


def export(obj: Any, writable: bool) -> Exported | None:
    """Describe an object as one frame.

    Returns None if it is no such array, and raises Unsupported if it is one that can't travel.
    """
    try:
        return _export(obj, writable)
    except Unsupported as reason:
        # The caller may go on another way, and so would hide it.
        raise_if_interrupted(reason, partial(_export_again, obj, writable))
        raise


def _export_again(obj: Any, writable: bool) -> None:
    _export(obj, writable)


def _export(obj: Any, writable: bool) -> Exported | None:
    if cupy.is_cupy_array(obj):
        return cupy.export(obj, writable)
    if torch.is_tensor(obj):
        return torch.export(obj, writable, describe_on_gpu)
    library = LIBRARY_OF.get(type(obj))
    if library is not None:
        return None if obj.dtype.hasobject else base.export(obj, library)
    kind: type = type(obj)
    if isinstance(obj, _NO_FRAMES) or (not writable and foreign.is_more_than_an_array(kind)):
        return None
    if (on_gpu := cupy.export(obj, writable)) is not None:
        return on_gpu
    array = foreign.view(obj)
    return None if array is None else export(array, False)


def library_of(form: Form) -> Library:
    if form.adapter is None:
        known = _LIBRARIES.get(form.library)
        if known is None:  # Threads share forms, so what one stores there must live for good.
            return _UnknownLibrary(form.library)
        form.adapter = known
    library: Library = form.adapter
    return library
