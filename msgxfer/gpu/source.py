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
    can send GPU memory calls `read_device` instead. Both raise DeviceError.
    """

    kind = GPU

    def __init__(self, run: Run | None, gate: Gate, nbytes: int) -> None:
        self._run = run
        self._gate = gate
        self._copies: list[copies.Copy] = []
        self._started = 0
        self.nbytes = nbytes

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
        while len(self._copies) < pinned.CHUNKS_IN_FLIGHT - 1 and self._started < self.nbytes:
            self._start_copy(min(pinned.CHUNK_BYTES, self.nbytes - self._started), True)
        piece: memoryview | None = self._take_finished() if self._copies else EMPTY
        return piece

    def read_device(self, nbytes: int) -> Any:
        """Return the next `nbytes` (at least 1) as a flat uint8 CuPy array, with no host staging.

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
        run = self._run
        assert run is not None
        try:
            copier = copies.copier(run.device, True)
            if not self._started:
                copier.prepare(run)
            buffer = pinned.pool.take(nbytes, run.device) if on_host else copier.allocate(nbytes)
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
