"""NumPy arrays."""

from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported
from msgxfer.arrays.dtypes import Dtype
from msgxfer.arrays.strided import Array
from msgxfer.header import DtypeSpec, malformed

LIBRARY_OF: dict[type, str] = {np.ndarray: "numpy", np.memmap: "numpy", np.recarray: "recarray"}


def export(array: Array, library: str = "numpy") -> Exported:
    """`array` holds no objects."""
    return Exported(library, dtypes.describe(array.dtype), "cpu", np.asarray(array))


class NumpyLibrary:
    def __init__(self, cls: type[Array] = np.ndarray) -> None:
        self._cls = cls

    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        dtype = dtypes.resolve(spec)
        if dtype.hasobject or dtype.subdtype is not None:
            raise malformed("a frame's dtype holds objects, or is a bare subarray")
        return dtype

    def public_dtype(self, spec: DtypeSpec) -> Any:
        return self.storage_dtype(spec)

    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        return array if self._cls is np.ndarray else array.view(self._cls)
