"""PyTorch tensors on a GPU."""

import sys
from typing import Any

import numpy as np

from msgxfer.arrays import torch as host_tensors
from msgxfer.gpu.cuda import Place
from msgxfer.gpu.cupy import require_cupy
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import Frame


def describe(tensor: Any) -> tuple[str, DeviceArray]:
    require_cupy()
    array = _on_gpu(tensor.detach(), sys.modules["torch"].cuda.current_stream(tensor.device))
    return f"cuda:{array.device}", array


def empty(frame: Frame, place: Place) -> tuple[object, DeviceArray]:
    """An uninitialised tensor from PyTorch's own allocator."""
    dtype = host_tensors.type_named(frame.form.dtype).dtype
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():
        raise RuntimeError("the installed torch can't use CUDA")
    stream = torch.cuda.default_stream(place.device) if place.stream is None else place.stream
    device = torch.device("cuda", stream.device_index)
    strides = host_tensors.strides_of(frame.shape, frame.form.is_fortran)
    with torch.cuda.stream(stream):
        tensor = torch.empty_strided(frame.shape, strides, dtype=dtype, device=device)
    return tensor, _on_gpu(tensor, stream)


def _on_gpu(tensor: Any, stream: Any) -> DeviceArray:
    itemsize = tensor.element_size()
    return DeviceArray(
        address=tensor.data_ptr(),
        shape=tuple(tensor.shape),
        strides=tuple(itemsize * stride for stride in tensor.stride()),
        dtype=np.dtype(f"V{itemsize}"),
        device=tensor.device.index,
        stream=stream.cuda_stream,
        owner=tensor,
    )
