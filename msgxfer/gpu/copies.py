"""One chunk's copy between GPU arrays and a flat buffer, on msgxfer's own streams."""

import contextlib
import math
import threading
from typing import Any

from msgxfer.arrays.memory import address_of
from msgxfer.errors import DeviceError
from msgxfer.gpu import driver, pinned, workers
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import Block, DeviceArray, Run, extent_of, flat_array, packed_strides
from msgxfer.gpu.libraries import Words, library_of
from msgxfer.gpu.workers import Outcome
from msgxfer.payload import block_on

# The caller's own thread queues the copies of such a run, which takes it under a millisecond.
_SHORT_RUN_BYTES = 2**20
_SHORT_RUN_ARRAYS = 256
# A clone can't be put off, and the capture that it waits for may be this very thread's.
_CAPTURE_SECONDS = 5.0
_NO_WORKER = contextlib.nullcontext()


class Copier:
    """A stream and a thread for one direction on one device. The directions overlap."""

    def __init__(self, device: int, outward: bool) -> None:
        self.device = device
        self._outward = outward
        self._gpu = driver.device(device)
        self._stream = self._gpu.new_stream()
        self._allocation_stream = self._gpu.new_stream()
        self._scratch: Any = None
        # Keeps the memory of each alive until it has finished, even if its call is forgotten.
        self.queued: set[Copy] = set()

    def prepare(self, run: Run) -> None:
        """Allocate what the run's copies will need, so that a full device is found out early."""
        if self._scratch is None and not run.is_flat:
            self._scratch = self.allocate(pinned.CHUNK_BYTES, run.is_tensor)

    def allocate(self, nbytes: int, is_tensor: bool) -> DeviceArray:
        """Flat memory that any stream may use at once, and that must be idle when it is freed."""
        stream = self._allocation_stream
        with driver.entered(self._gpu):
            address, owner = library_of(is_tensor).allocate(nbytes, self.device, stream)
        # An allocator may be stream-ordered. Nothing else is ever queued here.
        self._gpu.call("cuStreamSynchronize", stream)
        return flat_array(address, nbytes, self.device, owner, None, is_tensor)

    def queue(self, run: Run, start: int, buffer: Any) -> driver.Event:
        """Like `copy` for flat arrays and no pageable memory, but it returns an event to poll."""
        address, left = _address_of(buffer), buffer.nbytes
        arrays, inside = run.overlapping(start, start + left)
        was_pushed = self._gpu.enter()
        try:
            for array in arrays:
                count = min(array.nbytes - inside, left)
                self._copy_flat(array.address + inside, address, count)
                address, left, inside = address + count, left - count, 0
            return self._gpu.record(self._stream)
        finally:
            self._gpu.leave(was_pushed)

    def forget_finished(self) -> None:
        """Nothing polls the copies of a message whose receive was cancelled."""
        for copy in list(self.queued):
            if copy._event is not None and copy._event.is_done():
                self.queued.discard(copy)

    def wait(self, event: driver.Event | None = None) -> None:
        """In the copier's thread: wait for the event, or else for all that is queued."""
        try:
            with driver.entered(self._gpu):
                # This sleeps, where a stream's wait spins.
                (event or self._gpu.record(self._stream)).wait()
        except RuntimeError:
            self._gpu.call("cuStreamSynchronize", self._stream)

    def copy(self, run: Run, start: int, buffer: Any) -> None:
        """In the copier's thread: copy between `buffer` and the run's bytes from `start` on."""
        address, is_on_host = _address_of(buffer), type(buffer) is memoryview
        try:
            with driver.entered(self._gpu):
                for block in run.blocks(start, start + buffer.nbytes):
                    if block.is_flat:
                        self._copy_flat(block.address, address, block.nbytes)
                    elif not is_on_host:
                        self._copy_rows(block, address)
                    elif self._outward:
                        self._copy_rows(block, self._scratch.address)
                        self._copy_flat(self._scratch.address, address, block.nbytes)
                    else:
                        self._copy_flat(self._scratch.address, address, block.nbytes)
                        self._copy_rows(block, self._scratch.address)
                    address += block.nbytes
        finally:
            self.wait()

    def _copy_flat(self, array: int, buffer: int, nbytes: int) -> None:
        if self._outward:
            self._gpu.copy(buffer, array, nbytes, self._stream)
        else:
            self._gpu.copy(array, buffer, nbytes, self._stream)

    def _copy_rows(self, block: Block, packed: int) -> None:
        """Gather into or scatter from device memory at `packed`."""
        if self._outward and block.fields is not None:
            self._gpu.call("cuMemsetD8Async", packed, 0, block.nbytes, self._stream)
        sides = [(block.address, block.strides[:-1]), (packed, packed_strides(block.shape, 1)[:-1])]
        for start, stop in [(0, block.shape[-1])] if block.fields is None else block.fields:
            word = math.gcd(8, start, stop, block.address, packed, *sides[0][1], *sides[1][1])
            shape = (*block.shape[:-1], (stop - start) // word)
            array, buffer = (
                Words(address + start, shape, (*strides, word), word) for address, strides in sides
            )
            destination, source = (buffer, array) if self._outward else (array, buffer)
            library_of(block.is_tensor).copy(destination, source, self.device, self._stream)


copiers: dict[tuple[int, bool], Copier] = {}


def copier(device: int, outward: bool) -> Copier:
    key = device, outward
    return copiers.get(key) or copiers.setdefault(key, Copier(device, outward))


def _address_of(buffer: Any) -> int:
    return address_of(buffer) if type(buffer) is memoryview else int(buffer.address)


def clone(array: DeviceArray) -> DeviceArray:
    """A copy that is queued on the array's own stream, and so before whatever is queued next.

    It takes the gaps of a strided array too, since packing would compile a kernel in this thread.
    """
    device, stream = array.device, array.stream
    low, high = extent_of(array)
    try:
        gpu, memory = (
            driver.device(device),
            copier(device, True).allocate(high - low, array.is_tensor),
        )
        if (stream or driver.LEGACY_STREAM) == driver.LEGACY_STREAM:
            gpu.outwait_capture(_CAPTURE_SECONDS)
        gpu.call("cuMemcpyAsync", memory.address, low, high - low, stream or driver.LEGACY_STREAM)
        if stream is None:  # There is no telling which stream will write it next.
            gpu.call("cuStreamSynchronize", driver.LEGACY_STREAM)
    except (RuntimeError, MemoryError) as error:
        raise failure(error) from error
    address, layout = (
        memory.address + array.address - low,
        (array.shape, array.strides, array.dtype),
    )
    return DeviceArray(address, *layout, device, stream, (memory, array), array.is_tensor)


def failure(error: BaseException) -> DeviceError:
    raised = DeviceError(f"a copy to or from the GPU failed: {error}")
    raised.__cause__ = error
    return raised


class Copy(Outcome):
    """Starts when the gate opens. `buffer` is a host memoryview, or a flat DeviceArray.

    A quick copy is queued by whoever polls it, and needs no thread unless it is then waited for.
    """

    def _begin(self, copier: Copier, gate: Gate, run: Run, start: int, buffer: Any) -> None:
        self._reset()
        self.run = run
        self.start = start
        self.buffer = buffer
        self._copier = copier
        self._gate = gate
        self._event: driver.Event | None = None
        self._queueing_error: Exception | None = None
        self._is_queued = self.has_begun = False
        self._running: Any = _NO_WORKER
        if _is_quick(run, start, buffer):
            self._advance()
        else:
            self.leave_to_worker()

    def stop(self) -> None:
        """See that the arrays aren't touched again. It never waits for the caller's streams."""
        if self._is_queued:
            block_on(self.then)
        with self._running:
            self.finish()
        # The gate may hold on to this copy for as long as a kernel runs.
        self.run = self.buffer = None  # type: ignore[assignment]

    def _advance(self) -> None:
        if not self._is_queued and self._gate.poll():
            if self._gate.error is not None:
                self.finish(self._gate.error)
                return
            self._is_queued = self.has_begun = True
            try:
                if self._copier.queued:
                    self._copier.forget_finished()
                self._copier.queued.add(self)
                self._event = self._copier.queue(self.run, self.start, self.buffer)
            except Exception as error:  # Part of it may be queued.
                self._queueing_error = error
                self.leave_to_worker()
            except BaseException:
                self._queueing_error = RuntimeError("it was interrupted")
                self.leave_to_worker()
                raise
        try:
            is_done = self._event is not None and self._event.is_done()
        except RuntimeError as error:
            self._queueing_error, is_done = error, False
            self.leave_to_worker()
        if is_done:
            self._copier.queued.discard(self)
            self.finish()

    def _hand_over(self) -> None:
        self._running = threading.Lock()
        self._gate.then(self._submit)

    def _submit(self) -> None:
        try:
            workers.submit(self._copier, self._run)
        except RuntimeError as error:  # No thread could be started.
            if self._is_queued:
                self._run()
            self.finish(error)

    def _run(self) -> None:
        with self._running:
            if self.done:
                return
            error = self._gate.error or self._queueing_error
            try:
                if self._is_queued:
                    self._copier.wait(self._event)
                elif error is None:
                    self.has_begun = True
                    self._copier.copy(self.run, self.start, self.buffer)
            except Exception as raised:
                error = raised
            self._copier.queued.discard(self)
        self.finish(error)


def is_short(run: Run) -> bool:
    return run.is_flat and run.nbytes <= _SHORT_RUN_BYTES and len(run.arrays) <= _SHORT_RUN_ARRAYS


def _is_quick(run: Run, start: int, buffer: Any) -> bool:
    """Whether the caller's own thread may queue the copy."""
    if type(buffer) is memoryview:
        return is_short(run) and pinned.is_pinned(buffer)
    arrays = run.overlapping(start, start + buffer.nbytes)[0]
    return len(arrays) <= _SHORT_RUN_ARRAYS and (run.is_flat or _are_flat(arrays))


def _are_flat(arrays: list[DeviceArray]) -> bool:
    return all(array.is_flat() for array in arrays)


def start_copy(copier: Copier, gate: Gate, run: Run, start: int, buffer: Any) -> Copy:
    copy = Copy.__new__(Copy)  # Compiled, this is much quicker than a call.
    copy._begin(copier, gate, run, start, buffer)
    return copy


def stop_all(copies: list[Copy]) -> None:
    # Last first, so that waiting for one doesn't give the next the time to start.
    while copies:
        copies.pop().stop()
