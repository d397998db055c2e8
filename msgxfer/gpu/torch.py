"""PyTorch tensors on a GPU."""

import sys
from typing import Any

import numpy as np

from msgxfer.arrays.base import Exported
from msgxfer.arrays.torch import TorchLibrary, spec_of
from msgxfer.gpu.cuda import Place
from msgxfer.gpu.cupy import require_cupy
from msgxfer.gpu.layout import DeviceArray, packed_strides
from msgxfer.header import Form, Shape


def export(tensor: Any) -> Exported:
    """`tensor` has passed `arrays.torch.check`."""
    spec = spec_of(tensor.dtype)
    require_cupy()
    array = _on_gpu(tensor.detach(), sys.modules["torch"].cuda.current_stream(tensor.device))
    return Exported("torch", spec, f"cuda:{array.device}", array)


def empty(form: Form, shape: Shape, place: Place) -> tuple[object, DeviceArray]:
    """An uninitialised tensor from PyTorch's own allocator."""
    dtype = TorchLibrary().public_dtype(form.dtype)
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():
        raise RuntimeError("the installed torch can't use CUDA")
    stream = torch.cuda.default_stream(place.device) if place.stream is None else place.stream
    device = torch.device("cuda", stream.device_index)
    is_c = form.order == "C"
    strides = packed_strides(shape, 1) if is_c else packed_strides(shape[::-1], 1)[::-1]
    with torch.cuda.stream(stream):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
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
