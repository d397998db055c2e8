"""Dask's list of frames as one msgxfer message.

The message is a table, or a list of the table and some arrays. The table has an entry for each
small frame and for each array, in the frames' order:

- `bytes`: a small frame itself, which is quicker to copy than to describe;
- a list of sizes: the next array, which is one host frame or all the shards of one;
- a string: the next array, which is a device frame, even if a relay had to hold it on the host.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy as np
from distributed.protocol.utils import merge_memoryviews
from distributed.utils import ensure_memoryview

from msgxfer.gpu import cuda

# From this size up, msgxfer aligns an array to 64 bytes. Smaller frames get malloc's 16.
_LARGE = 4096
_BYTE = np.dtype(np.uint8)
_DEVICE_ARRAY = "device"
_RMM_BUFFER = "rmm"
_AS_USUAL = contextlib.nullcontext()


class _HeldOnHost(np.ndarray):
    """The memory of a device frame, in a process that only passes it on and has no GPU for it."""

    kind: str


def pack(frames: Sequence[Any], shard_size: int) -> tuple[object, int]:
    """Return the message, which refers to the large frames' memory, and its size in bytes."""
    table: list[object] = []
    arrays: list[Any] = []
    for frame, shard_sizes in _rejoin_shards(frames, shard_size):
        if type(frame) is bytes and len(frame) < _LARGE:
            table.append(frame)
        elif hasattr(frame, "__cuda_array_interface__"):
            table.append(_RMM_BUFFER if _is_rmm_buffer(frame) else _DEVICE_ARRAY)
            arrays.append(frame)
        elif type(frame) is memoryview and isinstance(held := frame.obj, _HeldOnHost):
            table.append(held.kind)
            arrays.append(np.frombuffer(frame, _BYTE))
        else:
            view = ensure_memoryview(frame)
            if len(view) < _LARGE and shard_sizes is None:
                table.append(view)
            else:
                table.append(shard_sizes or [len(view)])
                arrays.append(np.frombuffer(view, _BYTE))
    packed = msgpack.packb(table)
    if not arrays:
        return np.frombuffer(packed, _BYTE), len(packed)
    return [packed, *arrays], len(packed) + sum(array.nbytes for array in arrays)


def unpack(message: Any, will_deserialize: bool) -> list[Any]:
    """Return the frames. Each is writable, and shares memory only with its fellow shards."""
    if type(message) is np.ndarray:
        return [memoryview(bytearray(frame)) for frame in msgpack.unpackb(message.data)]
    packed, *rest = message
    arrays = iter(rest)
    frames: list[Any] = []
    for entry in msgpack.unpackb(packed):
        if type(entry) is bytes:
            frames.append(memoryview(bytearray(entry)))
        elif type(entry) is str:
            frames.append(_device_frame(next(arrays), entry, will_deserialize))
        else:
            view, start = next(arrays).data, 0
            for size in entry:
                frames.append(view[start : start + size])
                start += size
    return frames


def in_rmm_memory() -> contextlib.AbstractContextManager[object]:
    """Have a receive allocate from RMM if that is in use, since its pool may fill the GPU."""
    return _allocating_from_rmm() if "rmm" in sys.modules else _AS_USUAL


@contextlib.contextmanager
def _allocating_from_rmm() -> Iterator[None]:
    previous = cuda.allocator.get()
    cuda.allocator.set(_allocate_from_rmm)
    try:
        yield
    finally:
        cuda.allocator.set(previous)


def _allocate_from_rmm(nbytes: int) -> Any:
    return importlib.import_module("rmm.allocators.cupy").rmm_cupy_allocator(nbytes)


def _rejoin_shards(
    frames: Sequence[Any], shard_size: int
) -> Iterator[tuple[Any, list[int] | None]]:
    """Yield each frame with None, but the shards of one buffer as one frame, with their sizes.

    Dask rejoins shards without a copy only if they arrive side by side in one object.
    """
    start = 0
    while start < len(frames):
        end = start + 1
        while end < len(frames) and _may_continue(frames[end - 1], frames[end], shard_size):
            end += 1
        if end == start + 1:
            yield frames[start], None
        else:
            yield from _merge(frames[start:end])
        start = end


def _may_continue(previous: object, frame: object, shard_size: int) -> bool:
    return (
        type(previous) is memoryview
        and type(frame) is memoryview
        # A shard holds whole items, so a full one may be a little short.
        and previous.nbytes > shard_size // 2
        and previous.obj is frame.obj
    )


def _merge(shards: Sequence[memoryview]) -> list[tuple[Any, list[int] | None]]:
    try:
        return [(merge_memoryviews(shards), [shard.nbytes for shard in shards])]
    except (ValueError, TypeError):  # They are parts of one object, but not one after the other.
        return [(shard, None) for shard in shards]


def _is_rmm_buffer(frame: object) -> bool:
    return type(frame) is getattr(sys.modules.get("rmm"), "DeviceBuffer", None)


def _device_frame(array: Any, kind: str, will_deserialize: bool) -> object:
    if isinstance(array, np.ndarray):  # This process, or one before it, had no room on a GPU.
        if not will_deserialize:
            held = array.view(_HeldOnHost)
            held.kind = kind
            return held.data
        array = importlib.import_module("cupy").asarray(array)
    if kind == _RMM_BUFFER:
        # Dask's deserializer for these takes nothing else.
        owner = getattr(array.data.mem, "_owner", None)
        if _is_rmm_buffer(owner):
            return owner
        import rmm

        return rmm.DeviceBuffer(ptr=array.data.ptr, size=array.nbytes)
    return array
