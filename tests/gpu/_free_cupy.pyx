# cython: language_level=3
"""Compiled, as CuPy is, so that the mock's own calls stay out of the figure."""

from libc.string cimport memcpy

from types import ModuleType

import numpy as np


cdef class Pointer:
    cdef readonly bytearray mem
    cdef readonly size_t ptr
    cdef readonly int device_id


cpdef Pointer alloc(size):
    cdef Pointer pointer = Pointer.__new__(Pointer)
    pointer.mem = bytearray(size)
    pointer.ptr = <size_t><char *>pointer.mem
    return pointer


cdef class ndarray:
    cdef readonly Pointer data
    cdef readonly tuple shape, strides
    cdef readonly object dtype

    def __init__(self, shape, dtype, memptr=None, strides=None, order="C"):
        assert len(shape) == 1 and strides is None, "the mock has only flat arrays"
        self.shape, self.dtype, self.strides = shape, dtype, (dtype.itemsize,)
        self.data = memptr or alloc(shape[0] * dtype.itemsize)

    def get(self):
        return np.frombuffer(self.data.mem, self.dtype).copy()


def asarray(host):
    cdef ndarray array = ndarray(host.shape, host.dtype)
    array.data.mem[:] = host.tobytes()
    return array


class Stream:
    ptr = 0

    def __init__(self, non_blocking=False):
        pass

    def use(self):
        return self

    def synchronize(self):
        pass


class Device(Stream):
    __enter__ = Stream.use

    def __exit__(self, *details):
        pass


def _zero():
    return 0


def _succeed(first=None, second=None):
    return (0,)


def _make(first=None, second=None):
    return 0, 1


def _copy(size_t destination, size_t source, size_t size, stream):
    memcpy(<void *>destination, <void *>source, size)
    return (0,)


def _pin(size, flags):
    _pinned.append(alloc(size))
    return 0, _pinned[-1].ptr


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    return module


_pinned = []
_null = Stream.null = Stream()
cuda = _module(
    "cuda",
    Device=Device,
    Stream=Stream,
    alloc=alloc,
    get_current_stream=lambda device_id=-1: _null,
    driver=_module("driver", CUDADriverError=RuntimeError, ctxGetCurrent=_zero),
    runtime=_module("runtime", getDevice=_zero),
)
# In place of cuda.bindings.driver. It shares no memory, so large arrays go through the host.
bindings = _module(
    "driver",
    CUstreamCaptureMode=_module("modes", CU_STREAM_CAPTURE_MODE_RELAXED=2),
    cuMemcpyAsync=_copy,
    cuMemHostAlloc=_pin,
    **dict.fromkeys(
        "cuInit cuStreamQuery cuStreamSynchronize cuEventRecord cuEventQuery "
        "cuEventSynchronize cuStreamIsCapturing".split(),
        _succeed,
    ),
    **dict.fromkeys(
        "cuDeviceGetCount cuDevicePrimaryCtxRetain cuCtxGetCurrent cuStreamCreate cuEventCreate "
        "cuThreadExchangeStreamCaptureMode".split(),
        _make,
    ),
)
