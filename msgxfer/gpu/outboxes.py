"""The GPU memory through which a process sends to others on its host.

It is msgxfer's own, so no caller's memory is exported and every allocator works. A process has one
outbox for each GPU that it sends from, which all of its connections share. The outbox ends in a
test pattern, which a receiver must read correctly before it reads anything else.
"""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from msgxfer.gpu import copies, driver, mappings, workers
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, flat_array, run_of
from msgxfer.gpu.mappings import Lease, Mapping
from msgxfer.payload import block_on
from msgxfer.system.forks import Descriptors

# With the pattern, and rounded up to whole pages, about 194 MiB. Not tuned on a real GPU.
SLOT_BYTES = 32 * 2**20
SLOTS = 6
NAME_BYTES = 16
PATTERN_BYTES = 4096


class Outbox(Mapping):
    def __init__(self, index: int) -> None:
        super().__init__(index, SLOTS * SLOT_BYTES + PATTERN_BYTES, None)
        self.name = os.urandom(NAME_BYTES)
        self.slot_bytes = SLOT_BYTES
        # When a slot was last taken or given back.
        self.moved_at = 0.0
        self._free = [slot * SLOT_BYTES for slot in range(SLOTS)]
        self._waiting: dict[Callable[[], None], None] = {}
        self._lock = threading.Lock()

    def take(self, retry: Callable[[], None]) -> int | None:
        """The offset of a free slot. If there is none, `retry` is called when there may be."""
        with self._lock:
            if not self._free:
                self._waiting[retry] = None
                return None
            self.moved_at = time.monotonic()
            return self._free.pop()

    def give_back(self, offset: int) -> None:
        with self._lock:
            self._free.append(offset)
            self.moved_at = time.monotonic()
            waiting, self._waiting = self._waiting, {}
        for retry in waiting:
            retry()


def window(lease: Lease, offset: int, nbytes: int) -> DeviceArray:
    """Some of an outbox, which stays mapped for as long as a copy needs it."""
    return flat_array(lease.mapping.address + offset, nbytes, lease.mapping.device.index, lease)


def own(device: int) -> Lease | None:
    return mappings.lease(device)


def of_peer(name: bytes, device: int) -> Lease | None:
    """If it is mapped for this GPU, and so has passed its test."""
    return mappings.lease((name, device))


def make(device: int, is_tensor: bool) -> Future[Lease]:
    """`is_tensor` says which library may be asked for memory."""
    return _in_thread(lambda: own(device) or _make(device, is_tensor))


def attach(
    passed: Descriptors, name: bytes, uuid: bytes, nbytes: int, device: int, is_tensor: bool
) -> Future[Lease]:
    """Map and test the outbox that a peer has on the GPU `uuid`. It closes the descriptor."""

    def job() -> Lease:
        with contextlib.closing(passed):
            if (lease := of_peer(name, device)) is not None:
                return lease
            _check_reach(device, uuid)
            mapping = Mapping(device, nbytes, passed.numbers[0])
        with contextlib.ExitStack() as undo:
            undo.callback(mapping.close)
            if _read_pattern(mapping, is_tensor) != _pattern_of(name):
                raise RuntimeError("the test pattern arrived changed")
            lease = mappings.keep((name, device), mapping)
            undo.pop_all()
        return lease

    future = _in_thread(job)
    future.add_done_callback(lambda _: passed.close())
    return future


def _make(device: int, is_tensor: bool) -> Lease:
    outbox = Outbox(device)
    with contextlib.ExitStack() as undo:
        undo.callback(outbox.close)
        array = copies.copier(device, True).allocate(PATTERN_BYTES, is_tensor)
        _copy(array, memoryview(_pattern_of(outbox.name)), outward=False)
        _copy(array, _end_of(outbox), outward=True)
        lease = mappings.keep(device, outbox)
        undo.pop_all()
    return lease


def _read_pattern(mapping: Mapping, is_tensor: bool) -> bytes:
    array = copies.copier(mapping.device.index, False).allocate(PATTERN_BYTES, is_tensor)
    found = np.zeros(PATTERN_BYTES, np.uint8)
    _copy(array, _end_of(mapping), outward=False)
    _copy(array, found.data, outward=True)
    return found.tobytes()


def _check_reach(device: int, uuid: bytes) -> None:
    cuda = driver.started()
    visible = [cuda.uuid_of(index) for index in range(cuda.count)]
    if uuid not in visible:
        raise RuntimeError("the receiver can't see the sender's GPU (see CUDA_VISIBLE_DEVICES)")
    theirs = visible.index(uuid)
    if theirs != device and not cuda.call("cuDeviceCanAccessPeer", device, theirs):
        raise RuntimeError("the receiver's GPU has no peer access to the sender's")


def _pattern_of(name: bytes) -> bytes:
    return hashlib.shake_128(name).digest(PATTERN_BYTES)


def _end_of(mapping: Mapping) -> DeviceArray:
    return window(Lease(mapping), mapping.nbytes - PATTERN_BYTES, PATTERN_BYTES)


def _copy(array: DeviceArray, buffer: Any, outward: bool) -> None:
    """By the same means as a message's chunks."""
    copier = copies.copier(array.device, outward)
    copy = copies.start_copy(copier, Gate([]), run_of(array), 0, buffer)
    block_on(copy.then)
    if copy.error is not None:
        raise copy.error


def _in_thread(job: Callable[[], Lease]) -> Future[Lease]:
    """One at a time, so that no outbox is made or mapped twice."""
    future: Future[Lease] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(RuntimeError(str(error)))  # A traceback would keep memory.

    try:
        workers.submit(Outbox, run)
    except RuntimeError as error:  # No thread could be started.
        future.set_exception(error)
    return future
