"""The shared-memory rings as a stream. A Unix socket is the doorbell, and tells of death."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable
from functools import partial

from msgxfer.errors import ProtocolError
from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.wire import CHUNK_BYTES
from msgxfer.system import forks, memfd
from msgxfer.system.reactor import Reactor, Timer
from msgxfer.transports.shm.doorbell import Doorbell
from msgxfer.transports.shm.gpu.channel import GpuChannel
from msgxfer.transports.shm.lending import LoanChannel
from msgxfer.transports.shm.moves import MoveChannel

CHANNELS = (MoveChannel, GpuChannel, LoanChannel)

# Half of each ring is a reserve, which holds one chunk. So a close fits even after a cancelled
# send has filled the rest.
RING_BYTES = 2**21

# A ring that takes less than this in so long is idle, even if heartbeats go through it.
# Freeing its pages isn't free: the next 2 MiB took 4.6 ms, against 1.7 ms with the pages kept.
IDLE_BYTES = 2**16
IDLE_SECONDS = 1.0

try:
    from msgxfer.transports.shm import _ring
except ImportError as error:
    UNAVAILABLE: str | None = (
        f"msgxfer's compiled core is missing ({error}); "
        "reinstall it on Linux with a C compiler and Python's headers"
    )
    LACKS_ONLY_CORE = sys.platform == "linux"
else:
    LACKS_ONLY_CORE = False
    UNAVAILABLE = None if sys.platform == "linux" else "it needs Linux"


def features() -> list[str]:
    return [each.feature for each in CHANNELS if each.feature and each.is_available()]


def create_memory() -> int:
    """Return a descriptor of memory for two rings. Its size is sealed, so it can't fault."""
    return memfd.create("msgxfer", _ring.CONTROL_BYTES + 2 * RING_BYTES)


class RingStream:
    name = "shm"
    chunk_bytes = CHUNK_BYTES

    def __init__(self, doorbell: socket.socket, memory: int, is_listener: bool) -> None:
        self.wire = _map_rings(memory, int(is_listener), doorbell)
        self._doorbell = Doorbell(doorbell)
        self._descriptor = doorbell.fileno()
        self._reactor: Reactor | None = None
        self._trim_timer: Timer | None = None
        # Once this much has been written, there are pages worth giving back.
        self._trim_from = IDLE_BYTES
        forks.in_child(self, lambda stream: stream.wire.unmap())

    def open_channels(self, context: ChannelContext) -> list[Channel]:
        usable = [each for each in CHANNELS if each.feature in {None, *context.features}]
        return [each(context, self._doorbell) for each in usable]

    def attach(self, reactor: Reactor, on_ready: Callable[[], None]) -> None:
        self._reactor = reactor
        reactor.watch_reads(self._descriptor, partial(self._on_doorbell, on_ready))

    def arm(self, reading: bool, writing: bool) -> bool:
        if self._trim_timer is None and self.wire.written >= self._trim_from:
            self._trim_later()
        return self.wire.arm(reading, writing)

    def disarm(self) -> None:
        self.wire.disarm()

    def use_reserve(self) -> None:
        self.wire.use_reserve()

    def is_flushed(self) -> bool:
        return True

    def is_unanswered(self) -> bool:
        return False

    def confirmed(self) -> int:
        return self.wire.confirmed()

    def close(self, delivers: bool = False) -> None:
        self._stop_listening()
        self.wire.unmap()
        self._doorbell.close()

    def _stop_listening(self) -> None:
        if self._reactor is not None:
            self._reactor.watch_reads(self._descriptor, None)
        if self._trim_timer is not None:
            self._trim_timer.cancel()
        self._reactor = self._trim_timer = None

    def _trim_later(self) -> None:
        if self._reactor is not None:
            self._trim_from = self.wire.written + IDLE_BYTES
            self._trim_timer = self._reactor.call_later(IDLE_SECONDS, self._trim_if_idle)

    def _trim_if_idle(self) -> None:
        self._trim_timer = None
        if self.wire.written >= self._trim_from:
            self._trim_later()
            return
        # A write that needs the peer's position will report that it is impossible.
        with contextlib.suppress(ProtocolError):
            if self.wire.trim() >= IDLE_BYTES:
                self._trim_later()  # Nothing will tell when a busy peer has read the rest.

    def _on_doorbell(self, on_ready: Callable[[], None]) -> None:
        if self._doorbell.has_hung_up():
            self.wire.peer_gone = True
            self._stop_listening()
        on_ready()


def _map_rings(memory: int, side: int, doorbell: socket.socket) -> "_ring.RingPair":
    memfd.check_safe_to_map(memory)
    status = os.fstat(memory)
    capacity = max(0, status.st_size - _ring.CONTROL_BYTES) // 2
    try:
        return _ring.RingPair(memory, capacity, side, doorbell.fileno())
    except ValueError as error:
        raise ProtocolError(f"the shared memory has the wrong size: {error}") from None
