"""torch's `default_collate`, without fresh shared memory for each batch."""

import sys
from typing import Any

from msgxfer.arrays.base import BYTE, LARGE_FRAME
from msgxfer.system import buffers


def collate(batch: Any) -> Any:
    """For `DataLoader(collate_fn=...)`, beside `multiprocessing_context=get_context()`."""
    import torch
    from torch.utils.data._utils import collate as torchs

    functions = dict(torchs.default_collate_fn_map)
    is_in_worker = torch.utils.data.get_worker_info() is not None
    if is_in_worker and functions.get(torch.Tensor) is torchs.collate_tensor_fn:
        functions[torch.Tensor] = _stack
    return torchs.collate(batch, collate_fn_map=functions)


def _stack(batch: Any, *, collate_fn_map: Any) -> Any:
    torch, first = sys.modules["torch"], batch[0]
    is_ordinary = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
    if not is_ordinary or first.is_nested or first.is_quantized:
        return torch.utils.data._utils.collate.collate_tensor_fn(batch)
    shape, nbytes = (len(batch), *first.shape), len(batch) * first.nbytes
    if nbytes < LARGE_FRAME:
        return torch.stack(batch, out=first.new_empty(shape))
    # These pages were an earlier batch's, once nothing refers to that.
    memory = torch.from_numpy(buffers.allocate((nbytes,), BYTE))
    return torch.stack(batch, out=memory.view(first.dtype).view(shape))
