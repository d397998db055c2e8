"""The part of `cupy` itself that msgxfer, its tests and its example use."""

import math
from types import SimpleNamespace as _Namespace

import numpy as np

from tests.gpu.stand_in import cuda
from tests.gpu.stand_in import machine as _machine

_DLPACK_CUDA = 2


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.dtype = dtype = np.dtype(dtype)
        self.nbytes = math.prod(self.shape) * dtype.itemsize
        if memptr is None:
            is_known = dtype.char in "?bhilqBHILQefdFDV" or dtype.name == "bfloat16"
            if not (is_known and dtype.isnative):
                raise ValueError(f"Unsupported dtype {dtype}")
            memptr = cuda.alloc(self.nbytes)
        self.data = memptr
        if strides is None:
            lengths = self.shape[::-1] if order == "F" else self.shape
            strides = [dtype.itemsize * math.prod(lengths[i + 1 :]) for i in range(len(lengths))]
            strides = strides[::-1] if order == "F" else strides
        self.strides = tuple(strides)

    @property
    def device(self):
        return cuda.Device(self.data.device_id)

    @property
    def flags(self):
        return self._decoy().flags

    @property
    def T(self):
        return self._view(self._decoy().T)

    def transpose(self, *axes):
        return self._view(self._decoy().transpose(*axes))

    def __getitem__(self, key):
        key = np.index_exp[key]
        return self._view(self._decoy()[key if ... in key else (*key, ...)])

    def __iadd__(self, number):
        _launch(lambda array: np.add(array, number, out=array), self)
        return self

    def __array__(self, dtype=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def get(self, stream=None, order="C", out=None, blocking=True):
        host = np.empty(self.shape, self.dtype)
        with self.device:
            _launch(lambda array: np.copyto(_raw(host), _raw(array)), self)
            cuda.get_current_stream().synchronize()
        return host

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.data.ptr if self.nbytes else 0, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": cuda.get_current_stream().ptr or 1,
            "version": 3,
        }

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream != -1:
            cuda.runtime.streamWaitEvent(stream or 1, cuda.get_current_stream().record().ptr)
        return self._decoy().__dlpack__(max_version=max_version)

    def _decoy(self):
        """A NumPy array with the same pointer and layout, which keeps this one alive."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        interface = {"shape": self.shape, "strides": self.strides, "version": 3}
        interface |= {"data": (self.data.ptr, False), "typestr": f"|V{self.dtype.itemsize}"}
        return np.asarray(_Namespace(__array_interface__=interface, owner=self)).view(self.dtype)

    def _view(self, decoy):
        offset = decoy.ctypes.data - self.data.mem.ptr if self.nbytes else 0
        pointer = cuda.MemoryPointer(self.data.mem, offset)
        return ndarray(decoy.shape, decoy.dtype, pointer, decoy.strides)


def _raw(array):
    """Whole items, padding included."""
    return array.view(f"V{array.itemsize}")


def _launch(kernel, *arrays, stream=None):
    """Queue a kernel on the current stream. As in CUDA, it keeps no array alive."""
    machine = _machine.current
    queue = cuda._current_queue() if stream is None else machine.queue(stream)
    machine.forbid_on_event_loop("compiling a kernel")
    if not arrays[0].nbytes:
        return
    for array in arrays:
        if math.gcd(array.data.ptr, *array.strides) % array.dtype.alignment:
            machine.mistake("a kernel was given a misaligned address")
    layouts = [(array.data.ptr, array.shape, array.dtype, array.strides) for array in arrays]

    def step():
        kernel(*(machine.reach(queue, *layout) for layout in layouts))

    machine.enqueue(queue, step)


def asarray(a, dtype=None):
    host = np.array(a, dtype)
    array = ndarray(host.shape, host.dtype, order="F" if host.flags.fnc else "C")
    _launch(lambda destination: np.copyto(_raw(destination), _raw(host)), array)
    return array


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._decoy(), shape))


def copyto(dst, src, casting="same_kind", where=None):
    with dst.device:
        _launch(np.copyto, dst, src)


def from_dlpack(array, *, device=None, copy=None):
    """Takes only a capsule, which is all that msgxfer passes."""
    producer = _Namespace(__dlpack__=lambda **_: array, __dlpack_device__=lambda: (1, 0))
    decoy = np.from_dlpack(producer)
    if decoy.dtype.name.startswith("float8"):  # A newer NumPy takes these, but CuPy doesn't.
        raise TypeError(f"Unsupported dtype {decoy.dtype}")
    address = decoy.ctypes.data if decoy.size else 0
    memory = cuda.UnownedMemory(address, decoy.nbytes, decoy, -1 if address else 0)
    return ndarray(decoy.shape, decoy.dtype, cuda.MemoryPointer(memory, 0), decoy.strides)
