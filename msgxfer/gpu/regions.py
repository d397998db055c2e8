"""GPU arrays as the regions of a sink."""

from collections.abc import Callable
from typing import Any

from msgxfer.gpu import copies, cuda, pinned
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, Run, run_of
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import GPU, Part
from msgxfer.sink import Region, Staging


class Uploads(Staging):
    """All the GPU regions of a sink share one, which bounds the chunks that the message holds.

    If a copy fails, that chunk and all later ones stay on the host, so nothing is lost.
    """

    def __init__(self) -> None:
        self.in_flight: list[copies.Copy] = []
        # From a peer's GPU memory. Their bytes count only once they have arrived.
        self.fetches: list[copies.Copy] = []
        self._has_written = False

    def settled(self) -> bool:
        if (error := self._reap()) is not None:
            raise copies.failure(error)
        return not self.in_flight

    def has_failed(self) -> bool:
        return self._reap() is not None

    def has_room(self) -> bool:
        return self.has_failed() or len(self.in_flight) < pinned.CHUNKS_IN_FLIGHT

    def has_written(self) -> bool:
        return self._has_written or any(copy.has_begun for copy in self.in_flight + self.fetches)

    def notify(self, callback: Callable[[], None]) -> None:
        if self.in_flight:
            self.in_flight[0].then(callback)
        else:
            callback()

    def stop(self) -> None:
        self._stop(self.in_flight)
        self._stop(self.fetches)

    def _stop(self, running: list[copies.Copy]) -> None:
        if running:
            stopped = running.copy()
            copies.stop_all(running)
            for copy in stopped:
                self._has_written |= copy.has_begun

    def _reap(self) -> Exception | None:
        """Forget the copies that are complete, up to the first that failed."""
        while self.in_flight:
            copy = self.in_flight[0]
            if not copy.poll():
                break
            if copy.error is not None:
                return copy.error
            self._has_written = True
            del self.in_flight[0]
        return None


class DeviceRegion(Region):
    """Neighbouring arrays on one GPU. Nothing is written to them before the gate has opened.

    Bytes are gathered in a chunk of pinned memory, whose copy starts when it is full. A channel
    that can receive into GPU memory uses `get_device_buffer` in place of `get_buffer`, and one
    whose bytes are in GPU memory already uses `fetch`.
    """

    def __init__(self, run: Run, gate: Gate, uploads: Uploads, is_in_out: bool) -> None:
        """Raises DeviceError."""
        self.kind, self.nbytes, self.filled, self.is_in_out = GPU, run.nbytes, 0, is_in_out
        self.run = run
        self.gate = gate
        self._uploads = uploads
        self._chunk: memoryview | None = None
        self._in_chunk = 0
        self._has_fetched = False
        self._device_buffer: Any = None
        try:
            copies.copier(run.device, False).prepare(run)
        except (RuntimeError, MemoryError) as error:
            raise cuda.unavailable("cuda", f"preparing to copy failed ({error})") from error

    def get_buffer(self) -> memoryview | None:
        if self._chunk is None:
            if not self._uploads.has_room():
                return None
            nbytes = min(pinned.CHUNK_BYTES, self.nbytes - self.filled)
            self._chunk = pinned.pool.take(nbytes, self.run.device)
        return self._chunk[self._in_chunk :] if self._in_chunk else self._chunk

    def get_device_buffer(self, nbytes: int) -> Any:
        """Return a flat DeviceArray for the next `nbytes`, which all lie in this region.

        None means: `notify`, then ask again. The buffer is memory of its own, which any stream
        may write at once. All of it must be filled before `advance`. Raises DeviceError.
        """
        if not 0 < nbytes <= self.nbytes - self.filled:
            raise ValueError(f"the next {nbytes} bytes don't all go to one GPU")
        self._flush_chunk()
        if not (self._uploads.has_room() and self.gate.poll()):
            return None
        if self.gate.error is not None:
            raise copies.failure(self.gate.error)
        try:
            copier = copies.copier(self.run.device, False)
            self._device_buffer = copier.allocate(nbytes, self.run.is_tensor)
        except (RuntimeError, MemoryError) as error:
            raise copies.failure(error) from error
        return self._device_buffer

    def may_fetch(self) -> bool:
        """Whether what came through the host is in place. Raises DeviceError if that failed."""
        self._flush_chunk()
        return self._uploads.settled()

    def fetch(self, buffer: DeviceArray, ahead: int) -> copies.Copy:
        """Start a copy to `ahead` bytes past what is filled. `advance` once it has succeeded."""
        copier = copies.copier(self.run.device, False)
        copy = copies.start_copy(copier, self.gate, self.run, self.filled + ahead, buffer)
        self._uploads.fetches.append(copy)
        self._has_fetched = True
        return copy

    def stop_fetching(self) -> None:
        self._uploads._stop(self._uploads.fetches)

    def advance(self, count: int) -> None:
        buffer, self._device_buffer = self._device_buffer, None
        self.filled += count
        if self._uploads.fetches:
            del self._uploads.fetches[0]
            self._uploads._has_written = True
            return
        if buffer is not None:
            self._start_copy(buffer)
            return
        assert self._chunk is not None
        self._in_chunk += count
        if self._in_chunk == len(self._chunk):
            self._flush_chunk()

    def notify(self, callback: Callable[[], None]) -> None:
        if self._uploads.in_flight:
            self._uploads.notify(callback)
        else:
            self.gate.then(callback)

    def has_written(self) -> bool:
        return (self.filled > 0 or self._has_fetched) and self._uploads.has_written()

    def contents(self) -> list[Part]:
        """Chunks that aren't copied yet come from the host, so no caller's kernel is awaited."""
        self._uploads.has_failed()
        run = self.run
        waiting = [copy for copy in self._uploads.in_flight if copy.run is run]
        copied = waiting[0].start if waiting else self.filled - self._in_chunk
        parts: list[Part] = [DeviceSource(run, self.gate, copied)] if copied else []
        for buffer in [copy.buffer for copy in waiting]:
            if not isinstance(buffer, memoryview):
                buffer = DeviceSource(run_of(buffer), self.gate, buffer.nbytes)
            parts.append(buffer)
        if self._chunk is not None and self._in_chunk:
            parts.append(self._chunk[: self._in_chunk])
        return parts

    def _flush_chunk(self) -> None:
        chunk, count = self._chunk, self._in_chunk
        self._chunk, self._in_chunk = None, 0
        if chunk is not None and count:
            self._start_copy(chunk[:count] if count < len(chunk) else chunk)

    def _start_copy(self, buffer: Any) -> None:
        """For the bytes that came last."""
        run, start = self.run, self.filled - buffer.nbytes
        copier = copies.copier(run.device, False)
        self._uploads.in_flight.append(copies.start_copy(copier, self.gate, run, start, buffer))
