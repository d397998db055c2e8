"""Makes PyTorch put "CUDA" tensors on the machine.

They are real CPU tensors over a decoy, so views, dtypes and parameters are PyTorch's own, and
computing with one on the host gives poison. Only what asks about devices and streams is replaced.
"""

import contextlib
import math
import threading
from types import SimpleNamespace

import numpy as np
import torch

from tests.gpu.stand_in import arrays, cuda
from tests.gpu.stand_in import machine as _machine


def _index(device):
    if isinstance(device, (str, torch.device)):
        device = torch.device(device).index
    return cuda.runtime.getDevice() if device is None else device


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = _index(device)
        with cuda.Device(self.device_index):
            self.cuda_stream = cuda.Stream(non_blocking=True).ptr


class Cuda:
    """What `torch.cuda` gets. Its current streams are not CuPy's."""

    Stream = Stream

    def __init__(self):
        self._thread = threading.local()

    @property
    def _streams(self):
        return vars(self._thread)

    def is_available(self):
        return _machine.current.devices > 0

    def is_initialized(self):
        return bool(_machine.current.contexts)

    def default_stream(self, device=None):
        stream = Stream.__new__(Stream)
        stream.device_index, stream.cuda_stream = _index(device), 0
        return stream

    def ExternalStream(self, stream_ptr, device=None):
        stream = self.default_stream(device)
        stream.cuda_stream = stream_ptr
        return stream

    def current_stream(self, device=None):
        return self._streams.get(_index(device)) or self.default_stream(device)

    @contextlib.contextmanager
    def stream(self, stream):
        previous = self.current_stream(stream.device_index)
        self._streams[stream.device_index] = stream
        try:
            with cuda.Device(stream.device_index):
                yield
        finally:
            self._streams[stream.device_index] = previous


CUDA_NAMES = [name for name in vars(Cuda) if not name.startswith("_")]


def _as_array(tensor):
    size, memory = tensor.element_size(), cuda.UnownedMemory(tensor.data_ptr(), 0, tensor)
    strides = [size * step for step in tensor.stride()]
    return arrays.ndarray(tensor.shape, f"u{size}", cuda.MemoryPointer(memory, 0), strides)


def install(patch):
    replacement = Cuda()
    for name in CUDA_NAMES:
        patch.setattr(torch.cuda, name, getattr(replacement, name))

    def device_of(tensor):
        block = _machine.current.find(tensor.untyped_storage().data_ptr())
        return torch.device("cpu") if block is None else torch.device("cuda", block.queue.device)

    def empty_strided(size, stride, *, dtype, device):
        """For dense layouts. An empty tensor gets an item, so that it has a device."""
        with cuda.Device(_index(device)):
            queue = _machine.current.queue(replacement.current_stream().cuda_stream)
        nbytes = max(math.prod(size), 1) * dtype.itemsize
        memory = cuda.MemoryPointer(cuda._PooledMemory(nbytes, queue), 0)
        decoy = arrays.ndarray((nbytes,), "u1", memory)._decoy()
        return torch.from_numpy(decoy).view(dtype).as_strided(size, stride)

    def as_tensor(data, dtype=None, device=None):
        """PyTorch makes the same checks of an interface as it does of a NumPy array."""
        interface = data.__cuda_array_interface__ | {"version": 3}
        assert _machine.current.find(interface["data"][0]).queue.device == device.index
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))

    def copy_(destination, source):
        if not destination.is_cuda:
            return real_copy(destination, source)
        stream = replacement.current_stream(destination.device).cuda_stream
        arrays._launch(np.copyto, _as_array(destination), _as_array(source), stream=stream)
        return destination

    real_copy = torch.Tensor.copy_
    patch.setattr(torch, "empty_strided", empty_strided)
    patch.setattr(torch, "as_tensor", as_tensor)
    patch.setattr(torch.Tensor, "copy_", copy_)
    for name, getter in {
        "device": device_of,
        "is_cuda": lambda tensor: device_of(tensor).type == "cuda",
        "is_cpu": lambda tensor: device_of(tensor).type == "cpu",
    }.items():
        patch.setattr(torch.Tensor, name, property(getter), raising=False)
