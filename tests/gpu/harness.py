"""What the tests do to a GPU, in the same words for a real one and for the stand-in."""

import contextlib
import functools
import importlib
import sys

import numpy as np
import pytest

from msgxfer.gpu import copies, pinned
from tests.gpu import stand_in
from tests.gpu.stand_in import libcuda
from tests.gpu.stand_in.machine import Hold
from tests.support.tasks import start

_SPIN = """
extern "C" __global__ void spin(volatile int* released) {
    long long start = clock64();
    while (!*released && clock64() - start < 30000000000LL) {}
}
"""


@functools.cache
def why_no_real_gpu():
    try:
        if not importlib.import_module("cupy").cuda.runtime.getDeviceCount():
            return "CUDA finds no device"
    except (ImportError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


class Gpu:
    """`upload` and `peek` use a stream of their own, so they wait for nothing else."""

    def __init__(self, machine):
        self.machine = machine
        """None on a real GPU."""
        self.cupy = sys.modules["cupy"]
        self._holds = []
        self._kept = []
        self._side_streams = {}

    def stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        self._kept.append(stream)
        return stream

    def upload(self, host):
        with self._aside():
            return self.cupy.asarray(host)

    def peek(self, array):
        """What a stream that is ordered after no other finds in the array now."""
        assert type(array) is self.cupy.ndarray
        with array.device, self._aside():
            return array.get()

    def hold(self, stream):
        """Queue a kernel that runs until it is released."""
        if self.machine is None:
            hold = _SpinningKernel(self.cupy, stream)
        else:
            hold = Hold(self.machine)
            self.machine.enqueue(self.machine.queue(stream.ptr), hold)
        self._holds.append(hold)
        return hold

    def copy_later(self, stream, destination, source):
        """Queue a copy between flat arrays behind a held kernel, and return the hold."""
        hold = self.hold(stream)
        runtime = self.cupy.cuda.runtime
        pointers = destination.data.ptr, source.data.ptr
        runtime.memcpyAsync(*pointers, source.nbytes, runtime.memcpyDefault, stream.ptr)
        return hold

    def fill_later(self, stream, array, host):
        values = self.upload(host)
        self._kept.append(values)
        return self.copy_later(stream, array, values)

    def view(self, address, nbytes, owner):
        cuda = self.cupy.cuda
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, owner), 0)
        return self.cupy.ndarray((nbytes,), np.uint8, pointer)

    @contextlib.contextmanager
    def memory_limit(self, nbytes):
        """Make allocations of more than this fail."""
        if self.machine is not None:
            self.machine.memory_limit = nbytes
            yield
            self.machine.memory_limit = 0
            return
        pool = self.cupy.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(size=pool.total_bytes() + nbytes)
        try:
            yield
        finally:
            pool.set_limit(size=0)

    def release_all(self):
        for hold in self._holds:
            hold.release()
        if self.machine is None:
            self.cupy.cuda.Device().synchronize()

    @contextlib.contextmanager
    def _aside(self):
        device = self.cupy.cuda.Device().id
        if device not in self._side_streams:
            self._side_streams[device] = self.stream()
        previous = self.cupy.cuda.get_current_stream()
        stream = self._side_streams[device].use()
        try:
            yield
            stream.synchronize()
        finally:
            previous.use()


class _SpinningKernel:
    def __init__(self, cupy, stream):
        memory = cupy.cuda.alloc_pinned_memory(4)
        self._released = np.frombuffer(memory, np.int32, 1)
        self._released[0] = 0
        _spin_kernel(cupy)((1,), (1,), (np.uint64(memory.ptr),), stream=stream)

    def release(self):
        self._released[0] = 1


@functools.cache
def _spin_kernel(cupy):
    return cupy.RawKernel(_SPIN, "spin")


@contextlib.contextmanager
def open_gpu(is_real, devices=2):
    if not is_real and not libcuda.is_free_to_bind():
        pytest.skip("the stand-in can't share a process with a real GPU: hide that to run this")
    with contextlib.ExitStack() as stack:
        if is_real:
            importlib.import_module("cupy")
            # Tests change the size of a chunk.
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(pinned, "pool", pinned.Pool())
            stack.callback(copies.copiers.clear)
            stack.callback(stand_in.unmap_all)
        gpu = Gpu(None if is_real else stack.enter_context(stand_in.installed(devices)))
        stack.callback(gpu.release_all)
        yield gpu


async def exchange(pair, message, receiving, receive_first=True):
    if receive_first:
        receiving = await start(receiving)
    await pair[0].send(message)
    if not receive_first:
        await pair[0].send(None, "behind it")
        await pair[1].recv("behind it")
    return await receiving


def carried(*endpoints):
    """What has gone from GPU to GPU. Both ends of a connection must agree."""
    [nbytes] = {ep.stats.bytes_by_channel.get("gpu", 0) for ep in endpoints}
    return nbytes


class Interface:
    """A producer that has nothing but `__cuda_array_interface__`."""

    def __init__(self, array, **changes):
        self._array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class DLPack:
    """A producer that has nothing but DLPack, and that does its work on `stream`."""

    def __init__(self, array, stream):
        self._array = array
        self._stream = stream

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self._stream:
            return self._array.__dlpack__(**options)
