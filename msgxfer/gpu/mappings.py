"""GPU memory that processes share by a descriptor, and that is let go of when it is idle.

The memory lasts until every process has unmapped it. So a thread sees to that in each of them,
whatever their programs are doing.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

from msgxfer.gpu import driver

logger = logging.getLogger("msgxfer")

# How long an unused mapping is kept. cuMemSetAccess and cuMemUnmap may synchronize the device.
IDLE_SECONDS = 5.0


class Mapping:
    """Shared memory at an address of this process, for one GPU. Every call may block."""

    def __init__(self, index: int, nbytes: int, descriptor: int | None) -> None:
        """Without a descriptor it is new memory on that GPU, of at least this size."""
        self.device = device = driver.device(index)
        api = device.driver.module
        self._kind = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        with contextlib.ExitStack() as undo:
            if descriptor is None:
                self._handle, nbytes = self._create(nbytes)
            else:
                self._handle = device.call("cuMemImportFromShareableHandle", descriptor, self._kind)
            undo.callback(device.call, "cuMemRelease", self._handle)
            self.nbytes = nbytes
            self.address = address = int(device.call("cuMemAddressReserve", nbytes, 0, 0, 0))
            undo.callback(device.call, "cuMemAddressFree", address, nbytes)
            device.call("cuMemMap", address, nbytes, 0, self._handle, 0)
            undo.callback(device.call, "cuMemUnmap", address, nbytes)
            access = self._located(api.CUmemAccessDesc())
            access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            device.call("cuMemSetAccess", address, nbytes, [access], 1)
            self.close = undo.pop_all().close
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.used_at = 0.0

    def export(self) -> int:
        """A new descriptor."""
        return int(self.device.call("cuMemExportToShareableHandle", self._handle, self._kind, 0))

    def _create(self, nbytes: int) -> tuple[Any, int]:
        device, api = self.device, self.device.driver.module
        properties = self._located(api.CUmemAllocationProp())
        properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._kind
        least = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        nbytes += -nbytes % device.call("cuMemGetAllocationGranularity", properties, least)
        return device.call("cuMemCreate", nbytes, properties, 0), nbytes

    def _located(self, description: Any) -> Any:
        kinds = self.device.driver.module.CUmemLocationType
        description.location.type = kinds.CU_MEM_LOCATION_TYPE_DEVICE
        description.location.id = self.device.index
        return description


class Lease:
    """The memory stays mapped for as long as anything refers to this."""

    def __init__(self, mapping: Mapping) -> None:
        self.mapping: Any = mapping
        mapping.leases.add(self)
        mapping.used_at = time.monotonic()


kept: dict[Hashable, Mapping] = {}
_lock = threading.Lock()
_is_watched = False


def lease(key: Hashable) -> Lease | None:
    with _lock:
        return Lease(kept[key]) if key in kept else None


def keep(key: Hashable, mapping: Mapping) -> Lease:
    """Raises RuntimeError if no thread can be started."""
    global _is_watched
    with _lock:
        if not _is_watched:
            threading.Thread(target=_watch, name="msgxfer-gpu-idle", daemon=True).start()
            _is_watched = True
        kept[key] = mapping
        return Lease(mapping)


def _watch() -> None:
    global _is_watched
    while True:
        time.sleep(min(IDLE_SECONDS / 5, 1.0))
        for mapping in _take_idle():
            try:
                mapping.close()
            except RuntimeError as error:
                logger.warning("shared GPU memory couldn't be given back: %s", error)
        with _lock:
            if not kept:
                _is_watched = False
                return


def _take_idle() -> list[Mapping]:
    with _lock:
        now = time.monotonic()
        for mapping in kept.values():
            if mapping.leases:
                mapping.used_at = now
        return [kept.pop(key) for key, each in [*kept.items()] if now - each.used_at > IDLE_SECONDS]
