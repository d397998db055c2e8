"""GPU arrays as a `payload.Source`."""

from collections.abc import Callable
from typing import Any

from msgxfer.arrays.strided import EMPTY
from msgxfer.gpu import copies, pinned
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, Run, runs_of
from msgxfer.payload import GPU, Part


class DeviceSource:
    """Reads a run's first `nbytes`, once the gate has opened.

    `read` gives host pieces, and keeps the next ones' copies going meanwhile. A channel that
    can send GPU memory calls `read_device` instead, or `copy_to` and `skip`.
    Reading raises DeviceError.
    """

    kind = GPU

    def __init__(self, run: Run | None, gate: Gate, nbytes: int) -> None:
        self._run = run
        self._gate = gate
        self._copies: list[copies.Copy] = []
        self._started = 0
        self._pause_at: int | None = None
        self.nbytes = nbytes

    @property
    def run(self) -> Run:
        assert self._run is not None
        return self._run

    @property
    def left(self) -> int:
        """How much no copy has been started for."""
        return self.nbytes - self._started

    @property
    def owners(self) -> list[object]:
        arrays = [] if self._run is None else self._run.arrays
        return [each for array in arrays if type(array.owner) is tuple for each in array.owner]

    def ready(self) -> bool:
        """Whether the arrays' streams are done. A send that is only queued holds no buffer."""
        return self._gate.poll()

    def read(self) -> memoryview | None:
        if not self._is_open():
            return None
        # The piece that was handed out last is the other chunk in flight.
        end = self.nbytes if self._pause_at is None else self._pause_at
        while len(self._copies) < pinned.CHUNKS_IN_FLIGHT - 1 and self._started < end:
            self._start_copy(min(pinned.CHUNK_BYTES, end - self._started), True)
        piece: memoryview | None = self._take_finished() if self._copies else EMPTY
        return piece

    def read_device(self, nbytes: int) -> Any:
        """Return the next `nbytes` (at least 1) as a flat DeviceArray, with no host staging.

        None means: `notify`, then ask again with the same arguments. The piece is a copy on the
        same device, which is complete for every stream.
        """
        if not self._is_open():
            return None
        if not self._copies:
            if self._run is None or not 0 < nbytes <= self.nbytes - self._started:
                raise ValueError(f"{nbytes} bytes are asked for, which isn't what is left")
            self._start_copy(nbytes, False)
        return self._take_finished()

    def pause_after(self, nbytes: int) -> None:
        """Allow so many more bytes to be read. From now on, `read` only unless it `is_paused`."""
        self._pause_at = self._started + nbytes

    def is_paused(self) -> bool:
        """Whether there are bytes left, and `pause_after` has allowed none of them."""
        return (self._pause_at or 0) <= self._started < self.nbytes and not self._copies

    def copy_to(self, buffer: DeviceArray, ahead: int) -> copies.Copy:
        """Start to fill GPU memory from `ahead` bytes on. The caller must see the copy end."""
        try:
            copier = copies.copier(self.run.device, True)
        except RuntimeError as error:
            raise copies.failure(error) from error
        return copies.start_copy(copier, self._gate, self.run, self._started + ahead, buffer)

    def skip(self, nbytes: int) -> None:
        self._started += nbytes

    def notify(self, callback: Callable[[], None]) -> None:
        (self._copies[0] if self._copies else self._gate).then(callback)

    def snapshot(self) -> "DeviceSource":
        if self._run is None:
            return self
        clones = [copies.clone(array) for array in self._run.arrays]
        gate = Gate(clones)
        source = DeviceSource(runs_of(clones)[0], gate, self.nbytes)
        gate.then(clones.clear)  # They must outlive their copies, even if the send doesn't.
        self.close()
        return source

    def close(self) -> None:
        copies.stop_all(self._copies)
        given_up, self._gate.given_up = self._gate.given_up, None
        if given_up is not None and not given_up.poll():
            given_up.stop()
        self._run = None
        self._started = self.nbytes

    def _is_open(self) -> bool:
        if not self._gate.poll():
            return False
        if self._gate.error is not None:
            raise copies.failure(self._gate.error)
        return True

    def _start_copy(self, nbytes: int, on_host: bool) -> None:
        run = self.run
        try:
            copier = copies.copier(run.device, True)
            if on_host:
                copier.prepare(run)
                buffer: Any = pinned.pool.take(nbytes, run.device)
            else:
                buffer = copier.allocate(nbytes, run.is_tensor)
        except (RuntimeError, MemoryError) as error:
            raise copies.failure(error) from error
        self._copies.append(copies.start_copy(copier, self._gate, run, self._started, buffer))
        self._started += nbytes

    def _take_finished(self) -> Any:
        copy = self._copies[0]
        if not copy.poll():
            return None
        if copy.error is not None:
            raise copies.failure(copy.error)
        return self._copies.pop(0).buffer


def sources_for(arrays: list[DeviceArray], gate: Gate) -> list[Part]:
    return [DeviceSource(run, gate, run.nbytes) for run in runs_of(arrays)]


def lead_with_gate(parts: list[Part], gate: Gate) -> None:
    """Only a message's first source is asked whether it is ready, so that must know the gate."""
    for part in parts:
        if type(part) is DeviceSource:
            return
        if not isinstance(part, (bytes, memoryview)):
            break
    parts.insert(0, DeviceSource(None, gate, 0))
