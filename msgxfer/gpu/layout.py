"""Where a GPU array's bytes lie. This is arithmetic alone: no address is ever followed."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from msgxfer.arrays.dtypes import Dtype, has_padding
from msgxfer.arrays.strided import overlaps_itself
from msgxfer.header import Order

Lengths: TypeAlias = tuple[int, ...]
Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Ranges of bytes, as (start, stop)."""


def packed_strides(shape: Lengths, itemsize: int) -> Lengths:
    """The strides of C order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Block(NamedTuple):
    """Rows of bytes in GPU memory. The last axis runs along a row, with a stride of 1."""

    address: int
    shape: Lengths
    strides: Lengths
    fields: Spans | None
    """The only parts of each row that may be touched, if it is a record with padding."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def is_flat(self) -> bool:
        return self.fields is None and len(self.shape) == 1

    def cut(self, start: int, stop: int) -> Iterator["Block"]:
        """Yield the few blocks that hold this non-empty range of its bytes, in C order."""
        address, shape, strides, fields = self
        if len(shape) == 1:
            if fields is not None:
                clipped = ((max(low, start), min(high, stop)) for low, high in fields)
                fields = tuple((low - start, high - start) for low, high in clipped if low < high)
            yield Block(address + start, (stop - start,), strides, fields)
            return
        step = math.prod(shape[1:])
        while start < stop:
            index, inside = divmod(start, step)
            first = address + index * strides[0]
            count = 0 if inside else (stop - start) // step
            if count > 1:
                yield Block(first, (count, *shape[1:]), strides, fields)
                start += count * step
            else:
                end = min(step, inside + stop - start)
                yield from Block(first, shape[1:], strides[1:], fields).cut(inside, end)
                start += end - inside


@dataclass(frozen=True, slots=True)
class DeviceArray:
    """Any library's GPU array. Its dtype may just be one of the same width."""

    address: int
    shape: Lengths
    strides: Lengths
    dtype: Dtype
    device: int
    stream: int | None
    """The handle of the stream whose queued work comes first, if there is one."""
    owner: Any
    """Keeps the memory alive."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> "DeviceArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def order(self) -> Order:
        """The order on the wire, chosen as for a host array."""
        return "F" if self.nbytes and not self._is_packed() and self.T._is_packed() else "C"

    def _is_packed(self) -> bool:
        packed = packed_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, packed, strict=True)
        return all(length == 1 or stride == wanted for length, stride, wanted in axes)

    def overlaps_itself(self) -> bool:
        # NumPy works that out from the layout alone, so this view is never read.
        item = np.empty(1, f"V{self.dtype.itemsize}")
        return self.nbytes > 0 and overlaps_itself(as_strided(item, self.shape, self.strides))

    def block(self) -> Block:
        """All of its bytes, on as few axes as possible."""
        fields = tuple(_field_spans(self.dtype, 0)) if has_padding(self.dtype) else None
        shape, strides = [self.dtype.itemsize], [1]
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if stride == shape[-1] * strides[-1] and (fields is None or len(shape) > 1):
                shape[-1] *= length
            elif length != 1:
                shape.append(length)
                strides.append(stride)
        return Block(self.address, tuple(shape[::-1]), tuple(strides[::-1]), fields)


def flat_array(address: int, nbytes: int, device: int, owner: Any) -> DeviceArray:
    return DeviceArray(address, (nbytes,), (1,), np.dtype(np.uint8), device, None, owner)


def _field_spans(dtype: Any, offset: int) -> Iterator[tuple[int, int]]:
    if not has_padding(dtype):
        yield offset, offset + dtype.itemsize
    elif dtype.subdtype is not None:
        for inside in range(0, dtype.itemsize, dtype.base.itemsize):
            yield from _field_spans(dtype.base, offset + inside)
    else:
        for name in dtype.names:
            field, inside, *_ = dtype.fields[name]
            if field.itemsize:
                yield from _field_spans(field, offset + inside)


class Run:
    """Non-empty arrays on one device, whose bytes follow each other in a payload."""

    __slots__ = ("_arrays", "_blocks", "_starts", "device", "nbytes")

    def __init__(self, arrays: Sequence[DeviceArray]) -> None:
        self._arrays = arrays
        self._blocks = [array.block() for array in arrays]
        self._starts = list(itertools.accumulate((array.nbytes for array in arrays), initial=0))
        self.device = arrays[0].device
        self.nbytes = self._starts[-1]

    def __len__(self) -> int:
        return self.nbytes

    @property
    def is_flat(self) -> bool:
        """Whether plain copies will do for all of it, with no kernel."""
        return all(block.is_flat for block in self._blocks)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            base, end = self._starts[index], min(self._starts[index + 1], stop)
            yield from self._blocks[index].cut(start - base, end - base)
            start = end
            index += 1


def runs_of(arrays: Sequence[DeviceArray]) -> list[Run]:
    """Group consecutive arrays, so that many small ones share a chunk."""
    filled = (array for array in arrays if array.nbytes)
    return [Run(list(group)) for _, group in itertools.groupby(filled, lambda a: a.device)]
