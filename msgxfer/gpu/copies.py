"""One chunk's copy between GPU arrays and a flat buffer, on msgxfer's own streams."""

import functools
import math
import threading
from collections import deque
from typing import Any

from msgxfer.arrays.memory import address_of
from msgxfer.errors import DeviceError
from msgxfer.gpu import cuda, pinned, workers
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import Block, Lengths, Run, packed_strides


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
        self._scratch: Any = None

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
            self._stream.synchronize()

    def _copy_flat(self, array: int, buffer: int, nbytes: int) -> None:
        runtime = cuda.cupy().cuda.runtime
        destination, source = (buffer, array) if self._outward else (array, buffer)
        runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def _copy_rows(self, block: Block, packed: int) -> None:
        """Gather into or scatter from device memory at `packed`, in words, which keep every bit."""
        cupy = cuda.cupy()
        if self._outward and block.fields is not None:
            cupy.cuda.runtime.memsetAsync(packed, 0, block.nbytes, self._stream.ptr)
        sides = [(block.address, block.strides[:-1]), (packed, packed_strides(block.shape, 1)[:-1])]
        for start, stop in [(0, block.shape[-1])] if block.fields is None else block.fields:
            word = math.gcd(8, start, stop, block.address, packed, *sides[0][1], *sides[1][1])
            shape = (*block.shape[:-1], (stop - start) // word)
            array, buffer = (
                view(address + start, shape, (*strides, word), word, self.device, None)
                for address, strides in sides
            )
            cupy.copyto(*((buffer, array) if self._outward else (array, buffer)))


@functools.cache
def copier(device: int, outward: bool) -> Copier:
    return Copier(device, outward)


def view(address: int, shape: Lengths, strides: Lengths, word: int, device: int, owner: Any) -> Any:
    """A CuPy array of unsigned integers of `word` bytes, in memory that is there already."""
    cupy = cuda.cupy()
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    before = -sum(step for step in reach if step < 0)
    memory = cupy.cuda.UnownedMemory(address - before, sum(map(abs, reach)) + word, owner, device)
    return cupy.ndarray(shape, f"u{word}", cupy.cuda.MemoryPointer(memory, before), strides)


def failure(error: BaseException) -> DeviceError:
    raised = DeviceError(f"a copy to or from the GPU failed: {error}")
    raised.__cause__ = error
    return raised


class Copy(workers.Outcome):
    """Starts when the gate opens. `buffer` is a host memoryview, or a flat CuPy array."""

    def __init__(self, copier: Copier, gate: Gate, run: Run, start: int, buffer: Any) -> None:
        super().__init__()
        self.run = run
        self.start = start
        self.buffer = buffer
        self._copier = copier
        self._gate = gate
        self._running = threading.Lock()
        gate.then(self._submit)

    def stop(self) -> None:
        """See that the arrays aren't touched again. It never waits for the caller's streams."""
        with self._running:
            self.finish()
        # The gate may hold on to this copy for as long as a kernel runs.
        del self.run, self.buffer

    def _submit(self) -> None:
        try:
            workers.submit(self._copier, self._run)
        except RuntimeError as error:  # No thread could be started.
            self.finish(error)

    def _run(self) -> None:
        with self._running:
            if self.done:
                return
            error = self._gate.error
            if error is None:
                try:
                    self._copier.copy(self.run, self.start, self.buffer)
                except Exception as raised:
                    error = raised
        self.finish(error)


def stop_all(copies: deque[Copy]) -> None:
    # Last first, so that waiting for one doesn't give the next the time to start.
    while copies:
        copies.pop().stop()
