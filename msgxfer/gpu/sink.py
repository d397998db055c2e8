"""GPU arrays, and any host frames between them, as a `payload.Sink`."""

from collections.abc import Callable, Sequence
from typing import Any

from msgxfer.gpu import copies, cuda, pinned
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import Run, flat_array, run_of
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import Part, Sink, Target


class DeviceSink(Sink):
    """Fills non-empty stretches in turn. Nothing is written to a run before the gate has opened.

    Bytes for a run are gathered in a chunk, whose copy starts when it is full. If a copy fails,
    that chunk and all later ones stay on the host, so the message can still be had there.

    A channel that can receive into GPU memory may use `device_window` in place of `window`.
    """

    def __init__(
        self,
        stretches: Sequence[Run | memoryview],
        gate: Gate,
        serves: Callable[[Target], bool],
        build: Callable[[bool], object],
        on_close: Callable[[], None] | None = None,
    ) -> None:
        """Raises DeviceError."""
        self._serves = serves
        self._build = build
        self._on_close = on_close
        self._stretches = stretches
        self._gate = gate
        self._index = 0
        # How much of the current stretch has come, apart from what is in `_chunk`.
        self._position = 0
        self._chunk: memoryview | None = None
        self._chunk_filled = 0
        self._device_window: Any = None
        self._copies: list[copies.Copy] = []
        try:
            for stretch in stretches:
                if isinstance(stretch, Run):
                    copies.copier(stretch.device, False).prepare(stretch)
        except (RuntimeError, MemoryError) as error:
            raise cuda.unavailable("cuda", f"preparing to copy failed ({error})") from error

    def window(self) -> memoryview | None:
        stretch = self._stretches[self._index]
        if not isinstance(stretch, Run):
            return stretch[self._position :]
        if self._chunk is None:
            if not self._has_room():
                return None
            nbytes = min(pinned.CHUNK_BYTES, stretch.nbytes - self._position)
            self._chunk = pinned.pool.take(nbytes, stretch.device)
        return self._chunk[self._chunk_filled :] if self._chunk_filled else self._chunk

    def room(self) -> list[memoryview]:
        views: list[memoryview] = []
        for stretch in self._stretches[self._index :]:
            if not isinstance(stretch, memoryview):
                break
            views.append(stretch if views else stretch[self._position :])
        return views

    def advance(self, count: int) -> None:
        window, self._device_window = self._device_window, None
        if window is not None:
            self._start_copy(window)
        elif self._chunk is None:
            self._move_on(count)
        else:
            self._chunk_filled += count
            if self._chunk_filled == len(self._chunk):
                self._flush_chunk()

    @property
    def device_bytes_ahead(self) -> int:
        """How many of the next bytes go to one GPU. Zero if the next one goes to the host."""
        if self._index == len(self._stretches):
            return 0
        stretch = self._stretches[self._index]
        ahead = len(stretch) - self._position - self._chunk_filled
        return ahead if isinstance(stretch, Run) else 0

    def device_window(self, nbytes: int) -> Any:
        """Return a flat uint8 CuPy array for the next `nbytes`, from 1 to `device_bytes_ahead`.

        None means: `notify`, then ask again. The window is a buffer of its own, which any stream
        may write at once. All of it must be filled before `advance`. Raises DeviceError.
        """
        if not 0 < nbytes <= self.device_bytes_ahead:
            raise ValueError(f"the next {nbytes} bytes don't all go to one GPU")
        self._flush_chunk()
        run = self._stretches[self._index]
        assert isinstance(run, Run)
        if not (self._has_room() and self._gate.poll()):
            return None
        if self._gate.error is not None:
            raise copies.failure(self._gate.error)
        try:
            self._device_window = copies.copier(run.device, False).allocate(nbytes)
        except (RuntimeError, MemoryError) as error:
            raise copies.failure(error) from error
        return self._device_window

    def settled(self) -> bool:
        """Raises DeviceError if a copy has failed."""
        if (error := self._reap()) is not None:
            raise copies.failure(error)
        return not self._copies

    def notify(self, callback: Callable[[], None]) -> None:
        (self._copies[0] if self._copies else self._gate).then(callback)

    def serves(self, target: Target) -> bool:
        """Never after a failed copy, so that the next receive starts afresh from `contents`."""
        return self._reap() is None and self._serves(target)

    def build(self, allow_pickle: bool) -> object:
        return self._build(allow_pickle)

    def contents(self) -> list[Part]:
        """Chunks that aren't copied yet come from the host, so no caller's kernel is awaited."""
        self._reap()
        waiting: dict[int, list[copies.Copy]] = {}
        for copy in self._copies:
            waiting.setdefault(id(copy.run), []).append(copy)
        parts: list[Part] = []
        for index, stretch in enumerate(self._stretches[: self._index + 1]):
            filled = self._position if index == self._index else len(stretch)
            if isinstance(stretch, Run):
                parts += self._contents_of(stretch, filled, waiting.get(id(stretch), []))
            elif filled:
                parts.append(stretch[:filled])
        if self._chunk is not None and self._chunk_filled:
            parts.append(self._chunk[: self._chunk_filled])
        return parts

    def close(self) -> None:
        copies.stop_all(self._copies)
        self._stretches = ()
        self._chunk = self._device_window = None
        if self._on_close is not None:
            self._on_close()

    def _contents_of(self, run: Run, filled: int, waiting: list[copies.Copy]) -> list[Part]:
        copied = waiting[0].start if waiting else filled
        parts: list[Part] = [DeviceSource(run, self._gate, copied)] if copied else []
        for buffer in [copy.buffer for copy in waiting]:
            if not isinstance(buffer, memoryview):
                array = flat_array(buffer.data.ptr, buffer.nbytes, run.device, buffer)
                buffer = DeviceSource(run_of(array), self._gate, array.nbytes)
            parts.append(buffer)
        return parts

    def _reap(self) -> Exception | None:
        """Forget the copies that are complete, up to the first that failed."""
        while self._copies:
            copy = self._copies[0]
            if not copy.poll():
                break
            if copy.error is not None:
                return copy.error
            del self._copies[0]
        return None

    def _has_room(self) -> bool:
        return self._reap() is not None or len(self._copies) < pinned.CHUNKS_IN_FLIGHT

    def _flush_chunk(self) -> None:
        chunk, filled = self._chunk, self._chunk_filled
        self._chunk, self._chunk_filled = None, 0
        if chunk is not None and filled:
            self._start_copy(chunk[:filled] if filled < len(chunk) else chunk)

    def _start_copy(self, buffer: Any) -> None:
        run = self._stretches[self._index]
        assert isinstance(run, Run)
        copier = copies.copier(run.device, False)
        self._copies.append(copies.start_copy(copier, self._gate, run, self._position, buffer))
        self._move_on(buffer.nbytes)

    def _move_on(self, count: int) -> None:
        self._position += count
        if self._position == len(self._stretches[self._index]):
            self._index += 1
            self._position = 0
