"""Keeps a torch storage from being resized while its memory is read or written by address.

torch refuses to resize a storage that NumPy has seen, but has no call that undoes this, and FSDP
and others need to resize afterwards. So the flag is set and cleared in place.
"""

import sys
import threading
from functools import cache
from typing import Any

from msgxfer.arrays.memory import flat_view, memory_at

# Less than any torch's StorageImpl takes.
_SEARCHED_BYTES = 64

# By StorageImpl: how many locks it has.
_counts: dict[int, int] = {}
# Reentrant, since a collection can run `__del__` anywhere.
_mutex = threading.RLock()


class StorageLock:
    """Holds until it is dropped. Several may be held on one storage."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self._address = 0
        with _mutex:
            address = storage._cdata
            if address in _counts or storage.resizable():
                _set_resizable(address, False)
                _counts[address] = _counts.get(address, 0) + 1
                self._address = address

    def is_only_user(self) -> bool:
        """Whether the memory is torch's own, private, and no tensor's."""
        count_users = sys.modules["torch"]._C._storage_Use_Count
        return (
            bool(self._address and count_users(self._address) == 1) and not self.storage.is_shared()
        )

    def __del__(self) -> None:
        if self._address:
            with _mutex:
                _counts[self._address] -= 1
                if not _counts[self._address]:
                    del _counts[self._address]
                    _set_resizable(self._address, True)


def _set_resizable(address: int, is_resizable: bool) -> None:
    flat_view(memory_at(address + _flag_offset(), 1, None))[0] = is_resizable


@cache
def _flag_offset() -> int:
    """Where this torch keeps the flag: the one byte that `numpy()` changes."""
    probe = sys.modules["torch"].empty(1, dtype=sys.modules["torch"].uint8, device="cpu")
    fields = flat_view(memory_at(probe.untyped_storage()._cdata, _SEARCHED_BYTES, probe))
    before = bytes(fields)
    probe.numpy()
    # The first 16 bytes hold a table of methods and the reference counts.
    [offset] = [at for at in range(16, _SEARCHED_BYTES) if (before[at], fields[at]) == (1, 0)]
    return offset
