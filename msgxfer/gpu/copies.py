"""One chunk's copy between GPU arrays and a flat buffer, on msgxfer's own streams."""

import contextlib
import math
import threading
from typing import Any

from msgxfer.arrays.memory import address_of
from msgxfer.errors import DeviceError
from msgxfer.gpu import cuda, pinned, workers
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import Block, DeviceArray, Lengths, Run, extent_of, packed_strides
from msgxfer.gpu.workers import Outcome
from msgxfer.payload import block_on

# The caller's own thread queues the copies of such a run, which takes it under a millisecond.
_SHORT_RUN_BYTES = 2**20
_SHORT_RUN_ARRAYS = 256
_NO_WORKER = contextlib.nullcontext()


class Copier:
    """A stream and a thread for one direction on one device. The directions overlap."""

    def __init__(self, device: int, outward: bool) -> None:
        self.device = device
        self._outward = outward
        api = cuda.cupy().cuda
        with api.Device(device):
            # Non-blocking, or they would wait for the default stream.
            self._stream = api.Stream(non_blocking=True)
            self._allocation_stream = api.Stream(non_blocking=True)
        self._handle = self._stream.ptr
        self._scratch: Any = None
        self.spare_events: list[Any] = []
        # Keeps the memory of each alive until it has finished, even if its call is forgotten.
        self.queued: set[Copy] = set()

    def prepare(self, run: Run) -> None:
        """Allocate what the run's copies will need, so that a full device is found out early."""
        if self._scratch is None and not run.is_flat:
            self._scratch = self.allocate(pinned.CHUNK_BYTES)

    def allocate(self, nbytes: int) -> Any:
        """A flat CuPy array that any stream may use at once, and that must be idle when freed."""
        cupy = cuda.cupy()
        with cuda.using(self.device, self._allocation_stream):
            array = cupy.ndarray((nbytes,), "u1")
            # An allocator may be stream-ordered. Nothing else is ever queued here.
            self._allocation_stream.synchronize()
        return array

    def queue(self, run: Run, start: int, buffer: memoryview) -> Any:
        """Like `copy` for a flat run and a pinned buffer, but it returns an event to poll."""
        api = cuda.api()
        if api.getDevice() != self.device:
            with api.Device(self.device):
                return self.queue(run, start, buffer)
        address, left = address_of(buffer), len(buffer)
        for array in run.arrays:
            count = min(array.nbytes - start, left)
            if count > 0:
                self._copy_flat(array.address + start, address, count)
                address, left = address + count, left - count
            start = max(start - array.nbytes, 0)
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = cuda.new_event()
        api.eventRecord(event.ptr, self._handle)
        return event

    def forget_finished(self) -> None:
        """Nothing polls the copies of a message whose receive was cancelled."""
        for copy in list(self.queued):
            if copy._event is not None and copy._event.done:
                self.queued.discard(copy)

    def wait(self) -> None:
        """In the copier's thread: wait for all that is queued."""
        cuda.cupy().cuda.Device(self.device).use()
        self._stream.synchronize()

    def copy(self, run: Run, start: int, buffer: Any) -> None:
        """In the copier's thread: copy between `buffer` and the run's bytes from `start` on."""
        cuda.cupy().cuda.Device(self.device).use()
        self._stream.use()
        on_host = isinstance(buffer, memoryview)
        address = address_of(buffer) if on_host else buffer.data.ptr
        try:
            for block in run.blocks(start, start + buffer.nbytes):
                if block.is_flat:
                    self._copy_flat(block.address, address, block.nbytes)
                elif not on_host:
                    self._copy_rows(block, address)
                elif self._outward:
                    self._copy_rows(block, self._scratch.data.ptr)
                    self._copy_flat(self._scratch.data.ptr, address, block.nbytes)
                else:
                    self._copy_flat(self._scratch.data.ptr, address, block.nbytes)
                    self._copy_rows(block, self._scratch.data.ptr)
                address += block.nbytes
        finally:
            self.wait()

    def _copy_flat(self, array: int, buffer: int, nbytes: int) -> None:
        api = cuda.api()
        destination, source = (buffer, array) if self._outward else (array, buffer)
        api.memcpyAsync(destination, source, nbytes, api.memcpyDefault, self._handle)

    def _copy_rows(self, block: Block, packed: int) -> None:
        """Gather into or scatter from device memory at `packed`, in words, which keep every bit."""
        cupy = cuda.cupy()
        if self._outward and block.fields is not None:
            cupy.cuda.runtime.memsetAsync(packed, 0, block.nbytes, self._handle)
        sides = [(block.address, block.strides[:-1]), (packed, packed_strides(block.shape, 1)[:-1])]
        for start, stop in [(0, block.shape[-1])] if block.fields is None else block.fields:
            word = math.gcd(8, start, stop, block.address, packed, *sides[0][1], *sides[1][1])
            shape = (*block.shape[:-1], (stop - start) // word)
            array, buffer = (
                view(address + start, shape, (*strides, word), word, self.device, None)
                for address, strides in sides
            )
            cupy.copyto(*((buffer, array) if self._outward else (array, buffer)))


copiers: dict[tuple[int, bool], Copier] = {}


def copier(device: int, outward: bool) -> Copier:
    key = device, outward
    return copiers.get(key) or copiers.setdefault(key, Copier(device, outward))


def view(address: int, shape: Lengths, strides: Lengths, word: int, device: int, owner: Any) -> Any:
    """A CuPy array of unsigned integers of `word` bytes, in memory that is there already."""
    cupy = cuda.cupy()
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    before = -sum(step for step in reach if step < 0)
    memory = cupy.cuda.UnownedMemory(address - before, sum(map(abs, reach)) + word, owner, device)
    return cupy.ndarray(shape, f"u{word}", cupy.cuda.MemoryPointer(memory, before), strides)


def clone(array: DeviceArray) -> DeviceArray:
    """A copy that is queued on the array's own stream, and so before whatever is queued next.

    It takes the gaps of a strided array too, since packing would compile a kernel in this thread.
    """
    api, device, stream = cuda.api(), array.device, array.stream
    low, high = extent_of(array)
    try:
        memory = copier(device, True).allocate(high - low)
        with api.Device(device):
            api.memcpyAsync(memory.data.ptr, low, high - low, api.memcpyDefault, stream or 0)
            if stream is None:  # There is no telling which stream will write it next.
                cuda.cupy().cuda.Stream.null.synchronize()
    except (RuntimeError, MemoryError) as error:
        raise failure(error) from error
    address, layout = memory.data.ptr + array.address - low, (array.shape, array.strides)
    return DeviceArray(address, *layout, array.dtype, device, stream, (memory, array))


def failure(error: BaseException) -> DeviceError:
    raised = DeviceError(f"a copy to or from the GPU failed: {error}")
    raised.__cause__ = error
    return raised


class Copy(Outcome):
    """Starts when the gate opens. `buffer` is a host memoryview, or a flat CuPy array.

    A short copy is queued by whoever polls it, and needs no thread unless it is then waited for.
    """

    def _begin(self, copier: Copier, gate: Gate, run: Run, start: int, buffer: Any) -> None:
        self._reset()
        self.run = run
        self.start = start
        self.buffer = buffer
        self._copier = copier
        self._gate = gate
        self._event: Any = None
        self._queueing_error: Exception | None = None
        self._is_queued = self.has_begun = False
        self._running: Any = _NO_WORKER
        if is_short(run) and pinned.is_pinned(buffer):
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
            if self._copier.queued:
                self._copier.forget_finished()
            self._is_queued = self.has_begun = True
            self._copier.queued.add(self)
            try:
                self._event = self._copier.queue(self.run, self.start, self.buffer)
            except Exception as error:  # Part of it may be queued.
                self._queueing_error = error
                self.leave_to_worker()
            except BaseException:
                self._queueing_error = RuntimeError("it was interrupted")
                self.leave_to_worker()
                raise
        if self._event is not None and self._event.done:
            self._copier.queued.discard(self)
            self._copier.spare_events.append(self._event)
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
                    self._copier.wait()
                elif error is None:
                    self.has_begun = True
                    self._copier.copy(self.run, self.start, self.buffer)
            except Exception as raised:
                error = raised
            self._copier.queued.discard(self)
        self.finish(error)


def is_short(run: Run) -> bool:
    return run.is_flat and run.nbytes <= _SHORT_RUN_BYTES and len(run.arrays) <= _SHORT_RUN_ARRAYS


def start_copy(copier: Copier, gate: Gate, run: Run, start: int, buffer: Any) -> Copy:
    copy = Copy.__new__(Copy)  # Compiled, this is much quicker than a call.
    copy._begin(copier, gate, run, start, buffer)
    return copy


def stop_all(copies: list[Copy]) -> None:
    # Last first, so that waiting for one doesn't give the next the time to start.
    while copies:
        copies.pop().stop()
