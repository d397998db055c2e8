"""Where a GPU array's bytes lie. This is arithmetic alone: no address is ever followed."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from msgxfer.arrays.base import BYTE
from msgxfer.arrays.dtypes import Dtype, has_padding
from msgxfer.arrays.memory import numeric_code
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
    is_tensor: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def is_flat(self) -> bool:
        return self.fields is None and len(self.shape) == 1

    def cut(self, start: int, stop: int) -> Iterator["Block"]:
        """Yield the few blocks that hold this non-empty range of its bytes, in C order."""
        address, shape, strides, fields, is_tensor = self
        if len(shape) == 1:
            if fields is not None:
                clipped = ((max(low, start), min(high, stop)) for low, high in fields)
                fields = tuple((low - start, high - start) for low, high in clipped if low < high)
            yield Block(address + start, (stop - start,), strides, fields, is_tensor)
            return
        step = math.prod(shape[1:])
        while start < stop:
            index, inside = divmod(start, step)
            first = address + index * strides[0]
            count = 0 if inside else (stop - start) // step
            if count > 1:
                yield Block(first, (count, *shape[1:]), strides, fields, is_tensor)
                start += count * step
            else:
                end = min(step, inside + stop - start)
                yield from Block(first, shape[1:], strides[1:], fields, is_tensor).cut(inside, end)
                start += end - inside


class DeviceArray:
    """Any library's GPU array. Its dtype may just be one of the same width.

    `stream` is the handle of the stream whose queued work comes first, if there is one. `owner`
    keeps the memory alive. `is_tensor` says that PyTorch packs it, and not CuPy.
    """

    def __init__(
        self,
        address: int,
        shape: Lengths,
        strides: Lengths,
        dtype: Dtype,
        device: int,
        stream: int | None,
        owner: Any,
        is_tensor: bool = False,
    ) -> None:
        self.address, self.shape, self.strides, self.dtype = address, shape, strides, dtype
        self.device, self.stream, self.owner = device, stream, owner
        self.is_tensor = is_tensor
        self.nbytes: int = dtype.itemsize
        self._is_packed = True
        for axis in range(len(shape) - 1, -1, -1):
            if shape[axis] != 1 and strides[axis] != self.nbytes:
                self._is_packed = False
            self.nbytes *= shape[axis]

    @property
    def T(self) -> "DeviceArray":
        layout = self.shape[::-1], self.strides[::-1], self.dtype
        return DeviceArray(
            self.address, *layout, self.device, self.stream, self.owner, self.is_tensor
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Its bytes, if it is flat."""
        data = self.address, False
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": data, "version": 3}

    @property
    def order(self) -> Order:
        """The order on the wire, chosen as for a host array."""
        return "F" if self.nbytes and not self._is_packed and self.T._is_packed else "C"

    def is_flat(self) -> bool:
        """Whether its memory is exactly its bytes on the wire."""
        return self._is_packed and (numeric_code(self.dtype) >= 0 or not has_padding(self.dtype))

    def overlaps_itself(self) -> bool:
        if self._is_packed:
            return False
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
        return Block(self.address, tuple(shape[::-1]), tuple(strides[::-1]), fields, self.is_tensor)


def extent_of(array: Any) -> tuple[int, int]:
    """The addresses between which the items of a GPU's array, or of NumPy's, lie."""
    first = array.address if type(array) is DeviceArray else array.__array_interface__["data"][0]
    reaches = [(count - 1) * step for count, step in zip(array.shape, array.strides, strict=True)]
    low = first + sum([min(reach, 0) for reach in reaches])
    return low, low + sum(map(abs, reaches)) + array.dtype.itemsize


def flat_array(
    address: int,
    nbytes: int,
    device: int,
    owner: Any,
    stream: int | None = None,
    is_tensor: bool = False,
) -> DeviceArray:
    return DeviceArray(address, (nbytes,), (1,), BYTE, device, stream, owner, is_tensor)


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

    def _begin(self, first: DeviceArray) -> None:
        self.arrays: list[DeviceArray] = []
        self.device, self.is_tensor = first.device, first.is_tensor
        self.nbytes = 0
        # Whether plain copies will do for all of it, with no kernel.
        self.is_flat = True
        self._starts = [0]
        self.add(first)

    def add(self, array: DeviceArray) -> None:
        self.arrays.append(array)
        self.nbytes += array.nbytes
        self.is_flat = self.is_flat and array.is_flat()
        self._starts.append(self.nbytes)

    def __len__(self) -> int:
        return self.nbytes

    def overlapping(self, start: int, stop: int) -> tuple[list[DeviceArray], int]:
        """The arrays that hold this range of its bytes, and where that begins in the first."""
        if not start and stop == self.nbytes:
            return self.arrays, 0
        first = bisect.bisect_right(self._starts, start) - 1
        end = bisect.bisect_left(self._starts, stop)
        return self.arrays[first:end], start - self._starts[first]

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            base, end = self._starts[index], min(self._starts[index + 1], stop)
            yield from self.arrays[index].block().cut(start - base, end - base)
            start = end
            index += 1


def run_of(array: DeviceArray) -> Run:
    run = Run.__new__(Run)  # Compiled, this is much quicker than a call.
    run._begin(array)
    return run


def runs_of(arrays: list[DeviceArray]) -> list[Run]:
    """Group consecutive arrays, so that many small ones share a chunk."""
    runs: list[Run] = []
    run = None
    for array in arrays:
        if not array.nbytes:
            continue
        if run is not None and run.device == array.device:
            run.add(array)
        else:
            run = run_of(array)
            runs.append(run)
    return runs
