"""How a queue pickles PyTorch's tensors.

torch's own reducers move a tensor to fresh shared memory, which can't be received once the sender
has exited. Plain pickle copies its whole storage. These copy just the items that it shows.
"""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from msgxfer.arrays import torch
from msgxfer.codec.registry import BY_TYPE

REDUCERS_MODULE = "torch.multiprocessing.reductions"
_LARGEST_SPARE_COPY = 16 * 2**20


def is_frame(obj: Any) -> bool:
    """Whether the codec gives just what is wanted."""
    return torch.is_bare(obj) and type(obj) not in BY_TYPE and not _stays_shared(obj)


def reduce(obj: Any, torchs_reducer: Any) -> Any:
    """For anything else that torch has a reducer for. NotImplemented leaves it to plain pickle."""
    library = sys.modules["torch"]
    if isinstance(obj, (library.UntypedStorage, library.TypedStorage)):
        storage = getattr(obj, "_untyped_storage", obj)
        return torchs_reducer(obj) if _is_meant_to_be_shared(storage) else NotImplemented
    if not isinstance(obj, library.Tensor):
        return torchs_reducer(obj)
    if not _is_dense(obj) or type(obj) is not library.Tensor or library.Tensor in BY_TYPE:
        return NotImplemented  # Its parts come back here.
    if obj.requires_grad or vars(obj):
        return _with_state, (obj.detach(), obj.requires_grad, obj.__getstate__())
    if _stays_shared(obj):
        # Only a living sender can hand over the memory.
        spare = obj.clone() if obj.nbytes <= _LARGEST_SPARE_COPY else None
        return _shared, (bytes(ForkingPickler.dumps(obj)), spare)
    items, strides = _compact(obj)
    if not is_frame(items):
        return NotImplemented
    return _laid_out, (items, tuple(obj.shape), strides, str(obj.device))


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    is_special = tensor.is_nested or tensor.is_quantized or any(getattr(tensor, "names", ()))
    return is_strided and not is_special and (tensor.is_cpu or tensor.is_cuda)


def _stays_shared(tensor: Any) -> bool:
    return _is_meant_to_be_shared(tensor.untyped_storage())


def _is_meant_to_be_shared(storage: Any) -> bool:
    """A DataLoader's worker puts its batches in shared memory only to send them."""
    if not storage.is_shared() or storage.is_cuda:
        return False
    return sys.modules["torch"].utils.data.get_worker_info() is None


def _compact(tensor: Any) -> tuple[Any, tuple[int, ...]]:
    """A flat host tensor with each item once, and the strides that make `tensor` of it."""
    shape = tensor.shape
    for axis, stride in enumerate(tensor.stride()):
        if not stride and shape[axis]:
            tensor = tensor.narrow(axis, 0, 1)
    tensor = tensor.resolve_conj().resolve_neg()
    if _span_of(tensor) > tensor.numel():
        tensor = tensor.clone()
    items = tensor.as_strided((_span_of(tensor),), (1,)).cpu()
    return items, tensor.expand(shape).stride()


def _span_of(tensor: Any) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0


def _laid_out(items: Any, shape: tuple[int, ...], strides: tuple[int, ...], device: str) -> Any:
    items = items.to(device)
    return items.new_empty(0).set_(items.untyped_storage(), 0, shape, strides)


def _with_state(tensor: Any, requires_grad: bool, state: dict[str, Any] | None) -> Any:
    vars(tensor).update(state or {})
    return tensor.requires_grad_(requires_grad)


def _shared(handle: bytes, spare: Any) -> Any:
    try:
        return pickle.loads(handle)
    except (OSError, EOFError, RuntimeError) as error:
        if spare is not None:
            return spare
        error.add_note(
            "A tensor in shared memory is handed over by the process that sent it, which may have "
            "exited. To send a copy, send tensor.clone()."
        )
        raise
