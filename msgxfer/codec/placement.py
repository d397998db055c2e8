"""Allocating for a message: which memory each of its frames lands in."""

from typing import Any

from msgxfer.arrays.base import BYTE, COPY_BUDGET, LARGE_FRAME, MEDIUM_FRAME, Array, is_flat
from msgxfer.arrays.dtypes import MAX_NUMPY_DIMENSIONS
from msgxfer.arrays.memory import array_in, empty
from msgxfer.codec.libraries import library_of
from msgxfer.codec.regions import ADOPTED, IN_OUT, STAGED, VALUE, StridedRegion, empty_region
from msgxfer.codec.targets import Destination
from msgxfer.gpu import cuda, cupy, driver, torch
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, run_of, runs_of
from msgxfer.gpu.regions import DeviceRegion, Uploads
from msgxfer.header import Frame, check_size
from msgxfer.sink import Plan, Region, Sink, new_sink
from msgxfer.system.buffers import ALIGNED_FROM, allocate, take_block

_MOVABLE_LIBRARIES = ("numpy", "cupy", "torch")
# Small frames share a block of up to about this size.
_BLOCK_BYTES = 2**20


class Placement:
    """Lays a message's frames out in regions.

    First say which frames go somewhere special, and `finish` finds host memory for the rest: its
    own for a large frame, and a block for neighbouring small ones, which are then copied out.
    """

    def __init__(self, plan: Plan, frames: list[Frame], target: Destination | None) -> None:
        self._plan = plan
        self._frames = frames
        self._target = target
        # Each of these is by a frame's index.
        self.values: dict[int, object] = {}
        self._regions: dict[int, Region] = {}
        self._on_gpu: dict[int, DeviceArray] = {}
        self._repeats: dict[int, list[Region]] = {}
        self._new_on_gpu: dict[int, DeviceArray] = {}
        self._new_gate: Gate | None = None
        self._uploads: Uploads | None = None

    def use_region(self, index: int, region: Region) -> None:
        self._regions[index] = region

    def use_out(self, index: int, array: Any) -> None:
        """`array` is one of `out`, seen so that its C order is the order on the wire."""
        if type(array) is DeviceArray:
            self._on_gpu[index] = array
        elif array.nbytes:
            self._regions[index] = self._region_in(array)

    def repeat_in_out(self, index: int, array: Any) -> None:
        """Have a frame that lands elsewhere copied to an array of `out` as well."""
        if array.nbytes:
            self._repeats.setdefault(index, []).append(self._region_in(array))

    def allocate_on_gpu(self) -> None:
        """For each frame that has no value yet, and that the target wants on a GPU.

        The arrays come from their library's allocator, on the stream that was current for the
        receive, as its own code's would. That memory may have been freed a moment ago by work that
        is still queued on the same stream, which is why even a new array has a gate.

        Raises DeviceError, or what rebuilding the frames on the host would raise.
        """
        target = self._target
        assert target is not None
        for index in range(len(self._frames)):
            frame = self._frames[index]
            form = frame.form
            is_wanted = target.device is not None or not form.is_on_host
            if is_wanted and form.library in _MOVABLE_LIBRARIES and index not in self.values:
                self.values[index], array = _allocate_on_gpu(frame, target, not self._new_on_gpu)
                self._on_gpu[index] = self._new_on_gpu[index] = array
        self._new_gate = Gate(list(self._new_on_gpu.values()))

    def is_on_gpu(self, index: int) -> bool:
        return index in self._on_gpu

    def finish(self) -> Sink:
        regions: list[Region] = []
        repeats: list[tuple[Region, Region]] = []
        frames, large_from = self._frames, self._large_from()
        index = 0
        while index < len(frames):
            frame = frames[index]
            end = index + 1
            if not frame.nbytes:
                index = end
                continue
            if index in self._regions:
                regions.append(self._regions[index])
            elif index in self._on_gpu:
                end = self._add_gpu_region(index, regions)
            elif frame.nbytes >= large_from or index in self._repeats:
                regions.append(empty_region(library_of(frame.form).allocate(frame.nbytes), ADOPTED))
            else:
                end = self._add_block(index, large_from, regions)
            if index in self._repeats:
                repeats += [(regions[-1], each) for each in self._repeats[index]]
            index = end
        sink = new_sink(self._plan, self._target, regions)
        sink.values, sink.staging, sink.repeats = (
            self.values or None,
            self._uploads,
            repeats or None,
        )
        return sink

    def _large_from(self) -> int:
        if len(self._frames) == 1:
            return 1
        if self._plan.nbytes <= COPY_BUDGET:
            return LARGE_FRAME
        small = sum([frame.nbytes for frame in self._frames if frame.nbytes < LARGE_FRAME])
        return MEDIUM_FRAME if small > COPY_BUDGET else LARGE_FRAME

    def _add_block(self, index: int, large_from: int, regions: list[Region]) -> int:
        """Return the index of the first frame after it."""
        nbytes, has_special = 0, bool(self._regions or self._on_gpu or self._repeats)
        while index < len(self._frames) and nbytes < _BLOCK_BYTES:
            frame = self._frames[index]
            if frame.nbytes >= large_from or (has_special and self._is_special(index)):
                break
            nbytes += frame.nbytes
            index += 1
        regions.append(block_of(nbytes))
        return index

    def _is_special(self, index: int) -> bool:
        return index in self._regions or index in self._on_gpu or index in self._repeats

    def _add_gpu_region(self, index: int, regions: list[Region]) -> int:
        """Neighbours share a region, and so their chunks. Returns the index after it."""
        first = self._on_gpu[index]
        is_new = index in self._new_on_gpu
        arrays, end = [first], index + 1
        while index not in self._repeats and end in self._on_gpu and end not in self._repeats:
            array = self._on_gpu[end]
            if array.device != first.device or (end in self._new_on_gpu) != is_new:
                break
            arrays.append(array)
            end += 1
        regions.append(self._gpu_region(runs_of(arrays)[0], not is_new))
        return end

    def _region_in(self, array: Any) -> Region:
        if type(array) is DeviceArray:
            return self._gpu_region(run_of(array), True)
        return empty_region(array, IN_OUT) if is_flat(array) else StridedRegion(array)

    def _gpu_region(self, run: Any, is_in_out: bool) -> Region:
        assert self._target is not None
        gate = self._target.gate if is_in_out else self._new_gate
        assert gate is not None
        if self._uploads is None:
            self._uploads = Uploads()
        return DeviceRegion(run, gate, self._uploads, is_in_out)


def block_of(nbytes: int) -> Region:
    """Memory for small frames, which are copied out of it."""
    shape = (nbytes,)
    return empty_region(
        empty(shape, BYTE) if nbytes < LARGE_FRAME else allocate(shape, BYTE), STAGED
    )


def sink_for_numbers(plan: Plan, frame: Frame) -> Sink | None:
    """For the commonest message, one NumPy array of numbers, which is made at once."""
    form = frame.form
    if form.numeric is None or not frame.nbytes or len(frame.shape) > MAX_NUMPY_DIMENSIONS:
        return None
    shape = frame.shape[::-1] if form.is_fortran else frame.shape
    array: Array
    if frame.nbytes >= ALIGNED_FROM:
        block, offset = take_block(frame.nbytes)
        array = array_in(block, offset, shape, form.numeric)
    else:
        array = empty(shape, form.numeric)
    sink = new_sink(plan, None, [empty_region(array, VALUE)])
    if form.is_fortran:
        sink.values = {0: array.T}
    return sink


def _allocate_on_gpu(frame: Frame, target: Destination, is_first: bool) -> tuple[object, Any]:
    """The array, and its bytes. A new array's order and padding need no care."""
    form = frame.form
    device = target.device or form.device
    if device != "cuda" and not device.startswith("cuda:"):
        raise cuda.unavailable(device, "this release of msgxfer doesn't know it")
    if is_first:
        cuda.require("cuda", None)
    dtype = library_of(form).storage_dtype(form.dtype)
    check_size(frame, dtype.itemsize)
    try:
        mode = driver.started().relax()
        try:
            if form.library == "torch":
                return torch.empty(frame, target.current.torch)
            return cupy.empty(frame, dtype, target.current.cupy)
        finally:
            driver.started().restore(mode)
    except Exception as error:
        reason = f"allocating an array of shape {frame.shape} failed ({error})"
        raise cuda.unavailable(target.device or "cuda", reason) from error
