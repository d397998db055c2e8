"""What the codec needs from an array library."""

from typing import Any, NamedTuple, Protocol

from msgxfer.arrays.dtypes import Dtype
from msgxfer.arrays.strided import Array
from msgxfer.header import DtypeSpec


class Exported(NamedTuple):
    """A library's array, in the header's terms."""

    library: str
    dtype: DtypeSpec
    device: str
    data: Any
    """An ndarray or a `DeviceArray` of the same memory, shape and strides.

    Its dtype may just be one of the same width.
    """


class Library(Protocol):
    """Turns a received frame into one library's array.

    Each method raises SerializationError when the library or the dtype is missing here.
    """

    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        """The NumPy dtype of the array that `wrap` takes."""

    def public_dtype(self, spec: DtypeSpec) -> Any:
        """The `dtype` attribute of what `wrap` returns."""

    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        """Return the library's array, in the same memory."""
