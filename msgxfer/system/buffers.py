"""Aligned, uninitialised memory for received arrays.

Fresh pages cost more than the copy that fills them, so a few recent blocks are remembered and
used again once no array refers to them.
"""

import math
import sys
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from msgxfer.system.intrinsics import has_exact_count
from msgxfer.system.lock import Lock

ALIGNMENT = 64
ALIGNED_FROM = 4096

# AMD's copy instruction runs at half speed when its destination is just past its source, counted
# within a page. A socket's payload often starts early in a page, and so does a large allocation.
_PAGE_MARGIN = 512
_MARGIN_FROM = 2**18

_POOL_BYTES = 200 * 2**20
_POOL_SIZES = 32
_BLOCKS_PER_SIZE = 3

# The memory, and the offset of its first aligned byte.
_Block: TypeAlias = tuple[npt.NDArray[np.uint8], int]

_pool: dict[int, tuple[_Block, ...]] = {}
_pool_lock = Lock()
# A list, since appending and popping are atomic.
_users: list[None] = []


def allocate(
    shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"] = "C"
) -> npt.NDArray[Any]:
    """Like `numpy.empty`, but 64-byte aligned from 4 KiB up. `dtype` holds no references."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < ALIGNED_FROM:
        return np.empty(shape, dtype, order)
    memory, offset = take_block(nbytes)
    return np.ndarray(shape, dtype, memory, offset, None, order)


def add_user() -> None:
    _users.append(None)


def remove_user() -> None:
    """Let go of the remembered blocks when the last connection ends."""
    _users.pop()
    if not _users:
        _pool.clear()


def pooled() -> list[_Block]:
    """Each refers to its memory once, and the pool doesn't use that while anything else does."""
    return [block for blocks in _pool.copy().values() for block in blocks]


def _references(block: _Block) -> int:
    return sys.getrefcount(block[0])


_UNUSED = _references((np.empty(0, np.uint8), 0))


def take_block(nbytes: int) -> _Block:
    """It is in use for as long as anything refers to its memory."""
    # Never waits: a forked child may have inherited the lock held.
    if _pool_lock.try_acquire():
        try:
            for block in _pool.get(nbytes, ()):
                if has_exact_count(block[0]) and _references(block) == _UNUSED:
                    return block[0], block[1]
        finally:
            _pool_lock.release()
    spare = _PAGE_MARGIN if nbytes >= _MARGIN_FROM else 0
    memory = np.empty(nbytes + spare + ALIGNMENT - 1, np.uint8)
    address = memory.__array_interface__["data"][0]
    offset = -address % ALIGNMENT
    if (address + offset) % 4096 < _PAGE_MARGIN:
        offset += spare
    if _users and nbytes <= _POOL_BYTES // 2:
        _remember(nbytes, (memory, offset))
    return memory, offset


def _remember(nbytes: int, block: _Block) -> None:
    if not _pool_lock.try_acquire():
        return
    try:
        _pool[nbytes] = (block, *_pool.pop(nbytes, ()))[:_BLOCKS_PER_SIZE]
        total = 0
        for rank, (size, blocks) in enumerate(reversed(list(_pool.items()))):
            kept = blocks[: (_POOL_BYTES - total) // size] if rank < _POOL_SIZES else ()
            total += size * len(kept)
            if kept:
                _pool[size] = kept
            else:
                _pool.pop(size, None)
    finally:
        _pool_lock.release()
