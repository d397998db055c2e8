"""Which of a message's frames go to a GPU, and the arrays that they go into."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from msgxfer.arrays.base import Memory
from msgxfer.arrays.dtypes import Dtype
from msgxfer.arrays.memory import flat_view
from msgxfer.codec import libraries
from msgxfer.codec.targets import Destination
from msgxfer.gpu import cuda, cupy, torch
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, Run, runs_of
from msgxfer.gpu.sink import DeviceSink
from msgxfer.gpu.source import sources_for
from msgxfer.header import Form, Frame, check_size
from msgxfer.payload import Part, PayloadCopy, block_on

_MOVABLE_LIBRARIES = ("numpy", "cupy", "torch")


class Placement:
    """Allocates the GPU arrays of one message, as the receive's own code would have.

    They come from the library's allocator, on the stream that was current for the receive, so
    freeing one later is safe. That memory may have been freed a moment ago by work that is still
    queued on the same stream, which is why even a new array has a gate.
    """

    def __init__(self, target: Destination, frames: Sequence[Frame]) -> None:
        """Raises DeviceError, or what rebuilding the frames on the host would raise."""
        self._target = target
        self.values: dict[int, object] = {}
        """By the frame's index."""
        self._arrays: dict[int, DeviceArray] = {}
        moving = [index for index, frame in enumerate(frames) if self._moves(frame.form)]
        for device in {target.device or frames[index].form.device for index in moving}:
            if device.partition(":")[0] != "cuda":
                raise cuda.unavailable(device, "this release of msgxfer doesn't know it")
            cuda.require("cuda", None)
        for index in moving:
            frame = frames[index]
            dtype = libraries.library_of(frame.form).storage_dtype(frame.form.dtype)
            check_size(frame, dtype.itemsize)
            self.values[index], array = self._allocate(frame, dtype)
            # As mere bytes, since a new array's order and padding need no care.
            self._arrays[index] = replace(
                array, shape=(frame.nbytes,), strides=(1,), dtype=np.dtype(np.uint8)
            )

    def sink(self, host: dict[int, Memory], build: Callable[[bool], object]) -> DeviceSink:
        """`host` has the memory of each other frame."""
        views = {index: flat_view(memory) for index, memory in host.items() if len(memory)}
        frames = [frame for _, frame in sorted({**self._arrays, **views}.items())]
        stretches: list[Run | memoryview] = []
        for kind, group in itertools.groupby(frames, type):
            alike: list[Any] = list(group)
            stretches += runs_of(alike) if kind is DeviceArray else alike
        return DeviceSink(stretches, Gate(self._arrays.values()), self._serves, build)

    def upload(self, frames: Sequence[memoryview]) -> None:
        """Fill the arrays from all of the message's frames, blocking until that is done."""
        parts: list[Part] = [frames[index] for index in self._arrays if frames[index]]
        _fill_now(parts, self.sink({}, _nothing))

    def _moves(self, form: Form) -> bool:
        is_wanted = self._target.device is not None or form.device != "cpu"
        return is_wanted and form.library in _MOVABLE_LIBRARIES

    def _serves(self, other: Any) -> bool:
        ours = self._target.device, self._target.current
        return other.out is None and (other.device, other.current) == ours

    def _allocate(self, frame: Frame, dtype: Dtype) -> tuple[object, DeviceArray]:
        current = self._target.current
        try:
            if frame.form.library == "torch":
                return torch.empty(frame, current.torch)
            return cupy.empty(frame.form, frame.shape, dtype, current.cupy)
        except Exception as error:
            reason = f"allocating an array of shape {frame.shape} failed ({error})"
            raise cuda.unavailable(self._target.device or "cuda", reason) from error


def sink_in(target: Destination, array: DeviceArray) -> DeviceSink:
    """For `recv_into`. `array` is `out`, seen so that its C order is the order on the wire."""
    assert target.gate is not None
    out = target.out
    return DeviceSink(
        runs_of([array]),
        target.gate,
        lambda other: other is target,
        lambda _: out,
        target.note_write,
    )


def download(device_arrays: Sequence[DeviceArray]) -> list[memoryview]:
    """Each array's bytes in new host memory, blocking until its stream's work is done."""
    frames = [np.empty(array.nbytes, np.uint8).data for array in device_arrays]
    gate = Gate(device_arrays)
    sink = DeviceSink(list(filter(len, frames)), gate, lambda _: False, _nothing)
    _fill_now(sources_for(device_arrays, gate), sink)
    return frames


def _nothing(allow_pickle: bool) -> None:
    """Stands for `build` where the caller has the memory already."""


def _fill_now(parts: list[Part], sink: DeviceSink) -> None:
    try:
        with PayloadCopy(parts, sink) as copy:
            copy.finish_blocking()
        while not sink.settled():
            block_on(sink.notify)
    finally:
        sink.close()
