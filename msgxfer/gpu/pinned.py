"""The host buffers that GPU data passes through.

Nobody ever waits for one. A transfer keeps its buffers for as long as its peer is slow, and that
peer may be in this process, so waiting could deadlock. When the pool has none left, a transfer
gets ordinary memory, which is only slower. CUDA blocks while it copies that, so a worker does.
"""

import threading

import numpy as np

from msgxfer.arrays.memory import memory_at, owner_of
from msgxfer.gpu import driver

# Several chunks are in flight, so copies overlap with the connection. Not tuned on a real GPU.
CHUNK_BYTES = 2 * 2**20
POOL_CHUNKS = 32
CHUNKS_IN_FLIGHT = 4
"""The most that one transfer holds."""


class _Loan:
    _memory: int
    _free: list[int]

    def __del__(self) -> None:
        self._free.append(self._memory)


def is_pinned(buffer: object) -> bool:
    """For a view from `Pool.take`, or an array on a GPU."""
    return type(buffer) is memoryview and type(owner_of(buffer.obj)) is _Loan


class Pool:
    """Grows on demand and never shrinks, since freeing pinned memory waits for the whole device."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._count = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int, device: int) -> memoryview:
        """Lend up to a chunk. It goes back when the last view of it is gone, and so never early."""
        memory = self._find(device)
        if memory is None:
            return np.empty(nbytes, np.uint8).data
        loan = _Loan.__new__(_Loan)  # Compiled, this is much quicker than a call.
        loan._memory, loan._free = memory, self._free
        return memoryview(memory_at(memory, nbytes, loan))

    def _find(self, device: int) -> int | None:
        try:
            return self._free.pop()
        except IndexError:
            pass
        with self._lock:
            if self._count >= POOL_CHUNKS:
                return None
            self._count += 1
        try:
            return driver.device(device).new_pinned(CHUNK_BYTES)
        except RuntimeError:
            return None


pool = Pool()
