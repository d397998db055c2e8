"""PyTorch tensors. torch is imported only to rebuild one.

`Tensor.numpy` and `torch.from_numpy` both leave a storage that can never be resized, which FSDP
and others need. So a tensor is read and written by its address, and torch allocates its memory.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import (
    LARGE_FRAME,
    Array,
    Exported,
    Library,
    Memory,
    exported,
)
from msgxfer.arrays.dtypes import MAX_NUMPY_DIMENSIONS, Dtype
from msgxfer.arrays.memory import (
    fill,
    memory_at,
    owner_of,
    prefer_huge_pages,
)
from msgxfer.arrays.storages import StorageHold
from msgxfer.errors import BufferMismatch, ProtocolError, quote_peer
from msgxfer.header import NUMERIC, DtypeSpec, Form, Frame, Shape, check_size, count_items, form_of
from msgxfer.refusal import (
    Unsupported,
    cannot_rebuild,
    check_can_send,
    import_for_message,
    type_name,
)
from msgxfer.system.intrinsics import plain_tuple

_SHARED_WITH_NUMPY = {
    dtype.name: dtypes.describe(dtype) for dtype in map(np.dtype, "?bBhHiIlLefdFD")
}
_TORCH_NAMES = {spec: name for name, spec in _SHARED_WITH_NUMPY.items()}


class TensorType:
    """What is known of one of torch's dtypes. Asking torch costs as much as a message does."""

    def __init__(self, torch: Any, dtype: Any) -> None:
        check_can_send(torch)
        name = str(dtype).removeprefix("torch.")
        spec = _SHARED_WITH_NUMPY.get(name, dtypes.NATIVE + name)
        is_shared = spec in _TORCH_NAMES
        if not is_shared and (dtypes.extension_name(spec) is None or dtype.itemsize > 8):
            raise Unsupported(f"the dtype torch.{name} has no portable description")
        self.dtype = dtype
        self.spec = spec
        self.itemsize = dtype.itemsize
        self.is_complex = dtype.is_complex
        self.can_have_names = hasattr(torch.Tensor, "names")
        self.numpy_dtype: Dtype = NUMERIC[spec] if is_shared else np.dtype(f"i{dtype.itemsize}")
        self.flat_form = form_of("torch", spec, "C", "cpu")
        self.allocator = _allocator_of(torch)

    def empty(self, shape: Shape, is_fortran: bool) -> Any:
        return self.allocator(shape, strides_of(shape, is_fortran), self.dtype)


def _allocator_of(torch: Any) -> Callable[[Shape, Shape, Any], Any]:
    """What torch.compile's output allocates with, in half the time. It isn't public, though."""

    def public(shape: Shape, strides: Shape, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    try:
        return torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[no-any-return]
    except AttributeError:
        return public


_by_dtype: dict[Any, TensorType] = {}
_by_spec: dict[DtypeSpec, TensorType] = {}
# torch.Tensor, once one has been seen.
_tensor_class: type | None = None


def is_tensor(obj: object) -> bool:
    global _tensor_class
    if type(obj) is _tensor_class:
        return True
    found: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    if found is None:
        return False
    if found is not _tensor_class:  # Other threads are reading it.
        _tensor_class = found
    return isinstance(obj, found)


def type_of(dtype: Any) -> TensorType:
    known = _by_dtype.get(dtype)
    if known is None:
        known = _by_dtype[dtype] = TensorType(sys.modules["torch"], dtype)
    return known


def type_named(spec: DtypeSpec) -> TensorType:
    known = _by_spec.get(spec)
    if known is None:
        torch = import_for_message("torch", "a PyTorch tensor")
        name = _TORCH_NAMES.get(spec) or dtypes.extension_name(spec)
        # Not getattr, with which torch imports submodules on demand.
        dtype = vars(torch).get(name or "")
        if not isinstance(dtype, torch.dtype) or (spec not in _TORCH_NAMES and dtype.itemsize > 8):
            raise cannot_rebuild(f"the installed torch has no dtype {quote_peer(spec)}")
        known = _by_spec[spec] = type_of(dtype)
    return known


def is_exact_tensor(obj: object) -> bool:
    """Whether it is of exactly torch's own class, once `is_tensor` has seen that."""
    return type(obj) is _tensor_class


def is_bare(obj: Any) -> bool:
    """Whether it is a host tensor of which a frame keeps all that pickle would."""
    if (
        not (is_tensor(obj) and is_exact_tensor(obj))
        or not obj.is_cpu
        or obj.requires_grad
        or vars(obj)
    ):
        return False
    try:
        if export_flat(obj, sys.maxsize) is None:
            export(obj, False, NotImplemented)
    except Unsupported:
        return False
    # Pickle keeps strides, and so doesn't expand a broadcast.
    return bool(obj.is_contiguous())


def export_flat(tensor: Any, copy_below: int) -> tuple[Form, Shape, Memory] | None:
    """Like `export` and much quicker, for a plain tensor that is its own bytes in host memory.

    Memory of under `copy_below` bytes must be copied at once.
    """
    kind = _by_dtype.get(tensor.dtype)
    if kind is None or kind.is_complex or not tensor.is_cpu or tensor.is_neg():
        return None
    try:
        if (kind.can_have_names and any(tensor.names)) or not tensor.is_contiguous():
            return None
        shape = plain_tuple(tensor.shape)
        if len(shape) > MAX_NUMPY_DIMENSIONS:
            return None
        nbytes = count_items(shape) * kind.itemsize
        return kind.flat_form, shape, _memory_of(tensor, kind, nbytes, nbytes >= copy_below)
    except (ProtocolError, RuntimeError, TypeError, ValueError):
        return None


def export(tensor: Any, writable: bool, on_gpu: Callable[[Any], tuple[str, Any]]) -> Exported:
    """`on_gpu` gives the device and the DeviceArray of a CUDA tensor that has passed the checks."""
    if type(tensor) is not _tensor_class and type(tensor) is not sys.modules["torch"].nn.Parameter:
        raise Unsupported(f"{type_name(type(tensor))} is a subclass of torch.Tensor")
    is_on_host = tensor.is_cpu
    if not (is_on_host or tensor.is_cuda):
        raise Unsupported(f"it is a tensor on the device {tensor.device}, not on the CPU or CUDA")
    try:
        kind = type_of(tensor.dtype)
        if kind.can_have_names and tensor.has_names():
            raise Unsupported("it is a tensor with named dimensions")
        if tensor.is_neg() or (kind.is_complex and tensor.is_conj()):
            if writable:
                raise Unsupported("it is a lazily conjugated or negated view")
            tensor = tensor.detach().resolve_conj().resolve_neg()
        # A receive holds `out` only once its message has come.
        array = _array_over(tensor, kind, not writable)
        device, data = ("cpu", cast(Any, array)) if is_on_host else on_gpu(tensor)
        if not is_on_host:
            data.owner = data.owner, array
    except (Unsupported, ProtocolError, RuntimeError, TypeError, ValueError) as error:
        # Tensors that aren't dense have no storage, shape or portable dtype, so they end up here.
        is_strided = tensor.layout is sys.modules["torch"].strided
        if not is_strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported(
                "it is a sparse, nested or quantized tensor, and not a dense one"
            ) from None
        if isinstance(error, Unsupported):
            raise
        raise Unsupported(f"the tensor's memory can't be reached ({error})") from error
    made = exported("torch", kind.spec, device, data)
    if writable:
        made.on_write = partial(_note_written, tensor)
        made.hold = partial(_hold_unmoved, tensor, tensor.data_ptr(), tensor.shape)
    return made


def _note_written(tensor: Any) -> None:
    """Autograd can then tell that a value which it saved has been overwritten."""
    if not tensor.is_inference():  # That has no version, and torch 2.4 raises.
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def _hold_unmoved(tensor: Any, address: int, shape: Shape) -> StorageHold:
    if (tensor.data_ptr(), tensor.shape) != (address, shape):
        raise BufferMismatch("out was resized during the call. The message stays queued")
    return StorageHold(tensor)


def _array_over(tensor: Any, kind: TensorType, holds: bool) -> Array:
    """Checks that the items lie in the storage. No item is touched, so it can be a GPU's."""
    shape = plain_tuple(tensor.shape)
    if len(shape) > MAX_NUMPY_DIMENSIONS:
        raise Unsupported(f"it has more than {MAX_NUMPY_DIMENSIONS} dimensions")
    strides = None
    reach = count_items(shape) * kind.itemsize
    if reach and not tensor.is_contiguous():
        strides = [stride * kind.itemsize for stride in tensor.stride()]
        reach = kind.itemsize
        for length, stride in zip(shape, strides, strict=True):
            reach += (length - 1) * stride
    return np.ndarray(shape, kind.numpy_dtype, _memory_of(tensor, kind, reach, holds), 0, strides)


def _memory_of(tensor: Any, kind: TensorType, reach: int, holds: bool) -> Memory:
    storage = tensor.untyped_storage()
    owner = StorageHold(tensor) if holds else storage
    address = tensor.data_ptr()
    offset = tensor.storage_offset() * kind.itemsize
    # Sharded training frees a tensor's storage and keeps its shape.
    if reach and offset + reach > storage.nbytes():
        raise RuntimeError("it has been freed")
    # Autograd's zeros and functionalized tensors have a storage with a size and no address.
    if reach and address == offset:
        raise RuntimeError("it has none")
    return memory_at(address, reach, owner)


def strides_of(shape: Shape, is_fortran: bool) -> Shape:
    """The strides of a dense tensor, in items."""
    if len(shape) == 1:
        return (1,)
    strides = []
    step = 1
    for length in shape if is_fortran else shape[::-1]:
        strides.append(step)
        step *= length or 1
    return tuple(strides if is_fortran else strides[::-1])


class TorchLibrary(Library):
    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        return type_named(spec).numpy_dtype

    def public_dtype(self, spec: DtypeSpec) -> Any:
        return type_named(spec).dtype

    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        tensor = sys.modules["torch"].from_numpy(array)
        return tensor if spec in _TORCH_NAMES else tensor.view(type_named(spec).dtype)

    def allocate(self, nbytes: int) -> Memory:
        """A message that nobody has asked for imports nothing, so without torch it is copied."""
        storage_class = getattr(sys.modules.get("torch"), "UntypedStorage", None)
        if nbytes < LARGE_FRAME or storage_class is None:
            return Library.allocate(self, nbytes)
        try:
            # Its `__init__` does nothing, but is Python code, in which Ctrl-C could land.
            storage = storage_class.__new__(storage_class, nbytes, device="cpu")
        except RuntimeError as error:
            raise MemoryError(str(error)) from None
        memory = memory_at(storage.data_ptr(), nbytes, storage)
        prefer_huge_pages(memory)
        return memory

    def adopt(self, frame: Frame, memory: Memory) -> object:
        storage = owner_of(memory)
        if storage is None:
            return self.copy(frame, memory, 0)
        kind = type_named(frame.form.dtype)
        check_size(frame, kind.itemsize)
        strides = strides_of(frame.shape, frame.form.is_fortran)
        return kind.empty((0,), False).set_(storage, 0, frame.shape, strides)

    def copy(self, frame: Frame, source: Memory, start: int) -> object:
        kind, shape = type_named(frame.form.dtype), frame.shape
        check_size(frame, kind.itemsize)
        try:
            tensor = kind.empty(shape, frame.form.is_fortran)
            memory = memory_at(tensor.data_ptr(), frame.nbytes, tensor)
        except (RuntimeError, ValueError) as error:
            raise cannot_rebuild(f"torch can't allocate a tensor ({error})") from error
        fill(memory, source, start)
        return tensor
