"""PyTorch tensors on a GPU."""

import sys
from typing import Any

from msgxfer.arrays import torch as host_tensors
from msgxfer.gpu import driver
from msgxfer.gpu.cuda import Place
from msgxfer.gpu.layout import DeviceArray, flat_array
from msgxfer.header import Frame


def describe(tensor: Any) -> tuple[str, DeviceArray]:
    device, dtype = tensor.device, host_tensors.type_of(tensor.dtype).numpy_dtype
    stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    layout = tuple(tensor.shape), tuple([dtype.itemsize * step for step in tensor.stride()])
    owner = tensor.detach()
    array = DeviceArray(tensor.data_ptr(), *layout, dtype, device.index, stream, owner, True)
    return f"cuda:{device.index}", array


def empty(frame: Frame, place: Place) -> tuple[object, DeviceArray]:
    """An uninitialised tensor from PyTorch's own allocator, and its bytes."""
    dtype = host_tensors.type_named(frame.form.dtype).dtype
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():
        raise RuntimeError("the installed torch can't use CUDA")
    stream = torch.cuda.default_stream(place.device) if place.stream is None else place.stream
    device = torch.device("cuda", stream.device_index)
    strides = host_tensors.strides_of(frame.shape, frame.form.is_fortran)
    # Leaving a stream goes back to the previous device, and would make a context there.
    with driver.entered(driver.device(device.index)), torch.cuda.stream(stream):
        tensor = torch.empty_strided(frame.shape, strides, dtype=dtype, device=device)
    address, handle = tensor.data_ptr(), stream.cuda_stream
    return tensor, flat_array(address, frame.nbytes, device.index, tensor, handle, True)
