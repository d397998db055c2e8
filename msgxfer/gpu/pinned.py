"""The host buffers that GPU data passes through.

Nobody ever waits for one. A transfer keeps its buffers for as long as its peer is slow, and that
peer may be in this process, so waiting could deadlock. When the pool has none left, a transfer
gets ordinary memory, which is only slower: the copy runs in a worker thread either way.
"""

import threading
import weakref
from typing import Any

import numpy as np

from msgxfer.gpu import cuda

CHUNK_BYTES = 2 * 2**20
POOL_CHUNKS = 32
CHUNKS_IN_FLIGHT = 4
"""The most that one transfer holds."""


class Pool:
    """Grows on demand and never shrinks, since freeing pinned memory waits for the whole device."""

    def __init__(self) -> None:
        self._free: list[Any] = []
        self._count = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int, device: int) -> memoryview:
        """Lend up to a chunk. It goes back when the last view of it is gone, and so never early."""
        memory = self._find(device)
        if memory is None:
            return np.empty(nbytes, np.uint8).data
        loan = np.frombuffer(memory, np.uint8, nbytes)
        weakref.finalize(loan, self._free.append, memory)
        return loan.data

    def _find(self, device: int) -> Any:
        with self._lock:
            if self._free:
                return self._free.pop()
            if self._count >= POOL_CHUNKS:
                return None
            self._count += 1
        api = cuda.cupy().cuda
        try:
            with api.Device(device):
                return api.alloc_pinned_memory(CHUNK_BYTES)
        except (RuntimeError, MemoryError):
            return None


pool = Pool()
