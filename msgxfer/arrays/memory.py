"""Arrays and their raw memory. `memory.pyx` replaces this where it compiles, with NumPy's C API.

"Flat" memory is a C-contiguous array of any dtype without references, or a buffer of bytes.
"""

from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from msgxfer.system.packing import Packer

_NUMBERS = {dtype.type: dtype.num for dtype in map(np.dtype, "?bBhHiIlLqQefdFD")}

is_contiguous: Callable[[Any], bool] = attrgetter("flags.c_contiguous")
dtype_of = attrgetter("dtype")
shape_of = attrgetter("shape")
empty = np.empty


def numeric_code(dtype: np.dtype[Any]) -> int:
    """The `num` of a plain, native dtype of numbers other than long doubles. Otherwise -1.

    This goes by content, since an unpickled dtype is equal to NumPy's own but another object.
    """
    is_ordinary = dtype.isnative and dtype.metadata is None and dtype.names is None
    return _NUMBERS.get(dtype.type, -1) if is_ordinary else -1


def is_fillable(obj: object) -> bool:
    """Whether it is a plain array of numbers, flat and writable."""
    if type(obj) is not np.ndarray or numeric_code(obj.dtype) < 0:
        return False
    return obj.flags.c_contiguous and obj.flags.writeable


def size_of(memory: Any) -> int:
    """The bytes in flat memory."""
    return memory.nbytes if isinstance(memory, np.ndarray) else len(memory)


def array_in(
    memory: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> npt.NDArray[Any]:
    """A C-ordered array in writable, flat memory, which it keeps alive."""
    return np.ndarray(shape, dtype, memory, offset)


def address_of(memory: Any) -> int:
    """Where non-empty, flat memory starts."""
    return int(np.frombuffer(memory, np.uint8).__array_interface__["data"][0])


def memory_at(address: int, nbytes: int, owner: object) -> Any:
    """Writable, flat memory that `owner` keeps valid. Its length is `nbytes`."""
    if not nbytes:
        return np.empty(0, np.uint8)
    if not address:
        raise ValueError("there is no memory at address 0")
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def owner_of(memory: Any) -> Any:
    """The owner of non-empty memory from `memory_at`, and None for an array's own."""
    return getattr(getattr(memory, "base", None), "owner", None)


def prefer_huge_pages(memory: Any) -> None:
    """Ask for what NumPy asks for its own large arrays. It takes compiled code."""


def flat_view(memory: Any) -> memoryview:
    """The bytes of flat memory, in place."""
    # The buffer protocol has no format for some dtypes, and `frombuffer` asks for none.
    return np.frombuffer(memory, np.uint8).data if size_of(memory) else memoryview(b"")


def append_to(packer: Packer, memory: Any) -> None:
    packer.raw(bytes(flat_view(memory)))


def fill(destination: Any, source: Any, start: int) -> None:
    """Fill flat memory with the bytes that other flat memory has from `start` on."""
    if nbytes := size_of(destination):
        flat_view(destination)[:] = flat_view(source)[start : start + nbytes]


def scalar_bytes(scalar: np.generic) -> bytes:
    """For a scalar whose dtype has a `numeric_code`."""
    return scalar.tobytes()


def scalar_from(data: bytes, dtype: np.dtype[Any]) -> object:
    """The inverse of `scalar_bytes`."""
    return np.frombuffer(data, dtype)[0]
