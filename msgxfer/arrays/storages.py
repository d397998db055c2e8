"""Keeps a torch storage's memory valid while it is read or written by address.

`resize_` and `share_memory_` give a storage new memory and free the old. torch can only forbid a
resize for good, and FSDP and others need to resize afterwards. So for the length of a call, the
storage's deleter is swapped for one that does nothing. No public call does that.
"""

import struct
import sys
import threading
from functools import cache
from typing import Any

from msgxfer.arrays.memory import flat_view, memory_at

_WORD = struct.calcsize("P")
# Less than any torch's StorageImpl takes.
_SEARCHED_BYTES = 6 * _WORD

# By StorageImpl and address: the real deleter with its context, and how many holds there are.
_held: dict[tuple[int, int], list[Any]] = {}
# Reentrant, since a collection can run `__del__` anywhere.
_mutex = threading.RLock()


class StorageHold:
    """Lasts until it is dropped. A GPU's memory isn't held, since its allocator keeps it mapped."""

    def __init__(self, tensor: Any) -> None:
        self._key: tuple[int, int] | None = None
        self.storage = storage = tensor.untyped_storage()
        self._address = storage.data_ptr()
        if not (self._address and tensor.is_cpu):
            return
        if storage.is_shared():
            # torch knows shared memory by its deleter. What NumPy has seen can't be resized.
            tensor.new_empty(0, dtype=sys.modules["torch"].uint8).set_(storage).numpy()
            return
        key = storage._cdata, self._address
        with _mutex:
            if key not in _held:
                deleter = _deleter_of(storage)
                _held[key] = [deleter.tobytes(), 0]
                deleter[:] = _layout()[1]
            _held[key][1] += 1
            self._key = key

    def has_moved(self) -> bool:
        return bool(self.storage.data_ptr() != self._address)

    def is_only_user(self) -> bool:
        """Whether the memory is torch's own, and no tensor's."""
        if self._key is None or not self.storage.resizable():
            return False
        return bool(sys.modules["torch"]._C._storage_Use_Count(self._key[0]) == 1)

    def __del__(self) -> None:
        if self._key is None or sys.is_finalizing():
            return
        with _mutex:
            _held[self._key][1] -= 1
            if not _held[self._key][1]:
                # A storage that is dropped at once frees the memory that the tensor has left.
                owner = _borrowing_storage(self._address) if self.has_moved() else self.storage
                _deleter_of(owner)[:] = _held.pop(self._key)[0]


def _deleter_of(storage: Any) -> Any:
    return flat_view(memory_at(storage._cdata + _layout()[0], 2 * _WORD, storage))


def _borrowing_storage(address: int) -> Any:
    torch = sys.modules["torch"]
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), 0)


@cache
def _layout() -> tuple[int, bytes]:
    """Where a StorageImpl has its deleter and context, and a pair that does nothing.

    They follow the address of its memory.
    """
    address = id(_held)
    probe = _borrowing_storage(address)
    fields = flat_view(memory_at(probe._cdata, _SEARCHED_BYTES, probe)).tobytes()
    offset = fields.index(struct.pack("P", address)) + _WORD
    return offset, fields[offset : offset + 2 * _WORD]
