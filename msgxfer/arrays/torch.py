"""PyTorch tensors. torch is imported only to rebuild one."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported
from msgxfer.arrays.dtypes import Dtype
from msgxfer.arrays.strided import Array
from msgxfer.errors import quote_peer
from msgxfer.header import NUMERIC, DtypeSpec
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message, type_name

_SHARED_WITH_NUMPY = {
    dtype.name: dtypes.describe(dtype) for dtype in map(np.dtype, "?bBhHiIlLefdFD")
}
_TORCH_NAMES = {spec: name for name, spec in _SHARED_WITH_NUMPY.items()}
_COPIED_BELOW = 4096


def is_tensor(obj: object) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(obj, tensor_class)


def check(tensor: Any, writable: bool) -> Any:
    """Return a tensor whose memory holds this one's values. Raises Unsupported."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Unsupported(f"{type_name(type(tensor))} is a subclass of torch.Tensor")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported("it is a sparse, nested or quantized tensor, and not a dense one")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unsupported(f"it is a tensor on the device {tensor.device}, not on the CPU or CUDA")
    if any(getattr(tensor, "names", ())):
        raise Unsupported("it is a tensor with named dimensions")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise Unsupported("it is a lazily conjugated or negated view")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        # Sharded training frees a tensor's storage and keeps its shape.
        if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
            raise RuntimeError("it has none, or it has been freed")
    except (RuntimeError, TypeError) as error:
        raise Unsupported(f"the tensor's memory can't be reached ({error})") from error
    return tensor


def export(tensor: Any, writable: bool) -> Exported:
    """`tensor` is on the host, and has passed `check`."""
    spec = spec_of(tensor.dtype)
    return Exported("torch", spec, "cpu", _on_host(tensor, spec, writable))


@functools.cache
def spec_of(dtype: Any) -> DtypeSpec:
    name = str(dtype).removeprefix("torch.")
    spec = _SHARED_WITH_NUMPY.get(name)
    if spec is None:
        spec = dtypes.NATIVE + name
        if dtypes.extension_name(spec) is None:
            raise Unsupported(f"the dtype torch.{name} has no portable description")
    return spec


def _storage_dtype(spec: DtypeSpec, itemsize: int) -> Dtype:
    return NUMERIC[spec] if spec in _TORCH_NAMES else np.dtype(f"i{itemsize}")


def _on_host(tensor: Any, spec: DtypeSpec, writable: bool) -> Array:
    array: Array
    nbytes = tensor.nbytes
    if nbytes < _COPIED_BELOW and not writable and tensor.is_contiguous():
        # `numpy()` stops the storage from ever growing, and small buffers, such as those of
        # quantization's observers, are resized on first use.
        data = ctypes.string_at(tensor.data_ptr(), nbytes)
        array = np.ndarray(tensor.shape, _storage_dtype(spec, tensor.itemsize), data)
    elif spec in _TORCH_NAMES:
        array = tensor.detach().numpy()
    else:
        integer = getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}")
        array = tensor.detach().view(integer).numpy()
    return array


class TorchLibrary:
    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        return _storage_dtype(spec, self.public_dtype(spec).itemsize)

    def public_dtype(self, spec: DtypeSpec) -> Any:
        torch = import_for_message("torch", "a PyTorch tensor")
        name = _TORCH_NAMES.get(spec) or dtypes.extension_name(spec)
        # Not getattr, with which torch imports submodules on demand.
        dtype = vars(torch).get(name or "")
        if not isinstance(dtype, torch.dtype) or (spec not in _TORCH_NAMES and dtype.itemsize > 8):
            raise cannot_rebuild(f"the installed torch has no dtype {quote_peer(spec)}")
        return dtype

    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        tensor = sys.modules["torch"].from_numpy(array)
        return tensor if spec in _TORCH_NAMES else tensor.view(self.public_dtype(spec))
