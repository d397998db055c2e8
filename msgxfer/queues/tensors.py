"""How a queue pickles PyTorch's tensors.

torch's own reducers move a tensor to fresh shared memory, which can't be received once the sender
has exited. Plain pickle copies its whole storage. These copy just the items that it shows.
"""

import ctypes
import math
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from msgxfer.arrays import torch
from msgxfer.codec.registry import BY_TYPE

REDUCERS_MODULE = "torch.multiprocessing.reductions"


class Spares:
    """Only a living sender can hand over shared memory, so an item has copies to fall back on."""

    MOST_BYTES = 16 * 2**20

    def __init__(self) -> None:
        self.nbytes = 0

    def copy_of(self, tensor: Any) -> Any:
        if self.nbytes + tensor.nbytes > self.MOST_BYTES:
            return None
        self.nbytes += tensor.nbytes
        return _Copy(tensor)


def is_frame(obj: Any) -> bool:
    """Whether the codec gives just what is wanted."""
    return torch.is_bare(obj) and type(obj) not in BY_TYPE and not _stays_shared(obj)


def reduce(obj: Any, torchs_reducer: Any, spares: Spares) -> Any:
    """For anything else that torch has a reducer for. NotImplemented leaves it to plain pickle."""
    library = sys.modules["torch"]
    if isinstance(obj, (library.UntypedStorage, library.TypedStorage)):
        storage = getattr(obj, "_untyped_storage", obj)
        return torchs_reducer(obj) if _is_meant_to_be_shared(storage) else NotImplemented
    if not isinstance(obj, library.Tensor):
        return torchs_reducer(obj)
    if not _is_ordinary(obj) or type(obj) is not library.Tensor or library.Tensor in BY_TYPE:
        return NotImplemented  # Its parts come back here.
    if obj.requires_grad or vars(obj):
        return _with_state, (obj.detach(), obj.requires_grad, obj.__getstate__())
    if _stays_shared(obj):
        return _shared, (bytes(ForkingPickler.dumps(obj)), spares.copy_of(obj))
    return _Copy(obj).__reduce__()


def own_copy(tensor: Any) -> Any:
    """Of one that has just been received. Unlike `clone`, it needs none of torch's threads."""
    copy = sys.modules["torch"].empty_like(tensor)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def _is_ordinary(tensor: Any) -> bool:
    """Whether it is dense, and frames can have its dtype."""
    is_strided = tensor.layout is sys.modules["torch"].strided
    is_special = tensor.is_nested or tensor.is_quantized or any(getattr(tensor, "names", ()))
    if not is_strided or is_special or not (tensor.is_cpu or tensor.is_cuda):
        return False
    return torch.is_bare(sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu"))


def _stays_shared(tensor: Any) -> bool:
    return _is_meant_to_be_shared(tensor.untyped_storage())


def _is_meant_to_be_shared(storage: Any) -> bool:
    """A DataLoader's worker puts its batches in shared memory only to send them."""
    if not storage.is_shared() or storage.is_cuda:
        return False
    return sys.modules["torch"].utils.data.get_worker_info() is None


class Frame:
    """Has the pickler set aside a host tensor of any layout. It arrives in C order."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _Copy:
    """Pickles as a copy that has each of a tensor's items once.

    It makes only views, since torch's threaded kernels can hang in a forked process.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor
        shape, strides = tuple(tensor.shape), list(tensor.stride())
        # From the outermost, without those that are broadcast.
        axes = sorted(filter(strides.__getitem__, range(len(shape))), key=strides.__getitem__)[::-1]
        lengths = tuple([shape[axis] for axis in axes])
        if _span_of(tensor) <= math.prod(lengths):
            items = tensor.as_strided((_span_of(tensor),), (1,))
        else:
            items = tensor.as_strided(lengths, [strides[axis] for axis in axes])
            for axis, stride in zip(axes, torch.strides_of(lengths, False), strict=True):
                strides[axis] = stride
        return _laid_out, (Frame(items.cpu()), shape, tuple(strides), str(tensor.device))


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
