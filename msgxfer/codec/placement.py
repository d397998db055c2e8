"""Which of a message's frames go to a GPU, and the arrays that they go into."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import is_
from typing import Any

import numpy as np

from msgxfer.arrays.base import Memory
from msgxfer.arrays.dtypes import Dtype
from msgxfer.arrays.memory import flat_view
from msgxfer.codec import libraries
from msgxfer.codec.targets import Destination
from msgxfer.gpu import at_once, cuda, cupy, torch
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
        # By the frame's index. A new array's order and padding need no care, so it is mere bytes.
        self.values: dict[int, object] = {}
        self._arrays: dict[int, DeviceArray] = {}
        self._frame_count = len(frames)
        for index in range(len(frames)):
            self._place(index, frames[index])

    def sink(self, host: dict[int, Memory], build: Callable[[bool], object]) -> DeviceSink:
        """`host` has the memory of each other frame."""
        stretches: list[Run | memoryview] = []
        neighbours: list[DeviceArray] = []
        for index in range(self._frame_count):
            if index in self._arrays:
                neighbours.append(self._arrays[index])
            elif index in host and len(host[index]):
                stretches += [*runs_of(neighbours), flat_view(host[index])]
                neighbours = []
        stretches += runs_of(neighbours)
        return DeviceSink(stretches, Gate([*self._arrays.values()]), self._serves, build)

    def upload(self, frames: Sequence[memoryview]) -> None:
        """Fill the arrays from all of the message's frames, blocking until that is done."""
        parts: list[Part] = [frames[index] for index in self._arrays if frames[index]]
        _fill_now(parts, self.sink({}, _nothing))

    def upload_at_once(self, frames: list[Frame], payload: bytes, seconds: float) -> bool:
        """Like `upload`, but it gives up after polling, and the arrays are then of no use."""
        arrays = list(self._arrays.values())
        if len(arrays) < len(frames):
            ends = list(accumulate([frame.nbytes for frame in frames], initial=0))
            payload = b"".join([payload[ends[index] : ends[index + 1]] for index in self._arrays])
        return at_once.upload(arrays, payload, Gate(arrays), seconds)

    def _place(self, index: int, frame: Frame) -> None:
        form = frame.form
        if self._moves(form):
            self._check_device(self._target.device or form.device)
            dtype = libraries.library_of(form).storage_dtype(form.dtype)
            check_size(frame, dtype.itemsize)
            self.values[index], self._arrays[index] = self._allocate(frame, dtype)

    def _moves(self, form: Form) -> bool:
        is_wanted = self._target.device is not None or form.device != "cpu"
        return is_wanted and form.library in _MOVABLE_LIBRARIES

    def _check_device(self, device: str) -> None:
        if device != "cuda" and not device.startswith("cuda:"):
            raise cuda.unavailable(device, "this release of msgxfer doesn't know it")
        if not self.values:
            cuda.require("cuda", None)

    def _serves(self, other: Any) -> bool:
        return self._target.is_like(other)

    def _allocate(self, frame: Frame, dtype: Dtype) -> tuple[object, DeviceArray]:
        current = self._target.current
        try:
            if frame.form.library == "torch":
                return torch.empty(frame, current.torch)
            return cupy.empty(frame, dtype, current.cupy)
        except Exception as error:
            reason = f"allocating an array of shape {frame.shape} failed ({error})"
            raise cuda.unavailable(self._target.device or "cuda", reason) from error


def sink_in(target: Destination, array: DeviceArray) -> DeviceSink:
    """For `recv_into`. `array` is `out`, seen so that its C order is the order on the wire."""
    assert target.gate is not None
    out, serves = target.out, partial(is_, target)
    return DeviceSink(runs_of([array]), target.gate, serves, lambda _: out, target.end_writing)


def download(device_arrays: list[DeviceArray]) -> list[memoryview]:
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
