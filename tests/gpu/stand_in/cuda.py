"""The part of `cupy.cuda` that msgxfer and its tests use. Nothing here waits for a whole device."""

import numpy as np

from tests.gpu.stand_in import machine as _machine

_NOT_READY = 600


class runtime:
    memcpyDefault = 4

    class CUDARuntimeError(RuntimeError):
        pass

    @staticmethod
    def getDeviceCount():
        _machine.current.is_driver_started = True
        if not _machine.current.devices:
            raise runtime.CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return _machine.current.devices

    @staticmethod
    def getDevice():
        runtime.getDeviceCount()
        return _machine.current.thread.device

    @staticmethod
    def setDevice(device):
        if not 0 <= device < runtime.getDeviceCount():
            raise runtime.CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _machine.current.thread.device = device
        _machine.current.context()

    @staticmethod
    def eventRecord(event, stream):
        queue = _machine.current.queue(stream)
        if event._device != queue.device:
            raise runtime.CUDARuntimeError("cudaErrorInvalidResourceHandle")
        event._mark, event._polls = _machine.current.enqueue(queue, None), 0

    @staticmethod
    def memcpyAsync(dst, src, size, kind, stream):
        assert kind == runtime.memcpyDefault
        _machine.current.copy(dst, src, size, _machine.current.queue(stream))

    @staticmethod
    def memsetAsync(ptr, value, size, stream):
        machine = _machine.current
        queue = machine.queue(stream)
        machine.enqueue(queue, lambda: machine.reach(queue, ptr, (size,), np.uint8).fill(value))

    @staticmethod
    def streamQuery(stream):
        machine = _machine.current
        return 0 if machine.enqueue(machine.queue(stream), None).is_passed() else _NOT_READY

    @staticmethod
    def streamWaitEvent(stream, event, flags=0):
        _machine.current.enqueue(_machine.current.queue(stream), event._mark.reach)


class driver:
    class CUDADriverError(RuntimeError):
        pass

    @staticmethod
    def ctxGetCurrent():
        if not _machine.current.is_driver_started:
            raise driver.CUDADriverError("CUDA_ERROR_NOT_INITIALIZED: initialization error")
        return int(_machine.current.thread.device in _machine.current.contexts)


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)

    def use(self):
        runtime.setDevice(self.id)
        return self

    def __enter__(self):
        previous = runtime.getDevice()
        self.use()
        _machine.current.thread.entered_devices.append(previous)
        return self

    def __exit__(self, *args):
        runtime.setDevice(_machine.current.thread.entered_devices.pop())


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = _machine.current.context()
        self._mark = None
        self._polls = 0
        self.ptr = self

    @property
    def done(self):
        self._polls += 1
        return self._mark is None or _machine.current.poll(self._mark, self._polls)

    def synchronize(self):
        _machine.current.context()
        if self._mark is not None:
            _machine.current.wait(self._mark)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr = 0 if null else _machine.current.new_stream(not non_blocking)
        self.device_id = -1 if null else runtime.getDevice()

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def use(self):
        device = runtime.getDevice()
        if self.device_id not in (-1, device):
            raise RuntimeError("the stream's device is not the current device")
        _machine.current.thread.streams[device] = self
        return self

    def __enter__(self):
        _machine.current.thread.entered_streams[runtime.getDevice()].append(self.use())
        return self

    def __exit__(self, *args):
        # As in CuPy, this forgets any stream that was made current by `use`.
        entered = _machine.current.thread.entered_streams[runtime.getDevice()]
        entered.pop()
        (entered[-1] if entered else Stream.null).use()

    def record(self, event=None):
        event = event or Event()
        runtime.eventRecord(event.ptr, self.ptr)
        return event

    def synchronize(self):
        machine = _machine.current
        machine.wait(machine.enqueue(machine.queue(self.ptr), None))


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    current = runtime.getDevice()
    return _machine.current.thread.streams.get(current if device_id < 0 else device_id, Stream.null)


def _current_queue():
    return _machine.current.queue(get_current_stream().ptr)


class _PooledMemory:
    ptr = 0

    def __init__(self, size, queue):
        self._machine = _machine.current
        self.device_id = queue.device
        if size:
            self._block = self._machine.allocate(size, queue)
            self.ptr = self._block.address

    def __del__(self):
        if self.ptr:
            self._machine.free(self._block)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0:
            if not ptr:
                raise RuntimeError("a null pointer needs a device")
            _machine.current.context()
            block = _machine.current.find(ptr)
            device_id = -2 if block is None else block.queue.device
        self.ptr = ptr
        self.device_id = device_id
        self._owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id


def alloc(size):
    return MemoryPointer(_PooledMemory(size, _current_queue()), 0)


def alloc_pinned_memory(size):
    _machine.current.context()
    memory = np.full(size, _machine.UNINITIALISED, np.uint8)
    _machine.current.pinned.append(memory)
    return memory.data.cast("b")
