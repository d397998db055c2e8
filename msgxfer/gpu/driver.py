"""CUDA's driver, through NVIDIA's cuda-bindings. Every failure is a RuntimeError.

While any thread captures a CUDA graph, CUDA by default forbids the others to query, wait or
allocate, and spoils the capture if they try. So such calls are made in the relaxed capture mode.
"""

import contextlib
import importlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from msgxfer.system import extras

# PyTorch and CuPy mean this by 0, which a setting of cuda-bindings makes the per-thread stream.
LEGACY_STREAM = 1

_NOT_INITIALIZED, _NOT_READY = 3, 600
_WOULD_JOIN_CAPTURE = 906
_CAPTURE_POLL_SECONDS = 1e-3
_NON_BLOCKING = _PORTABLE = 1
_SLEEPING_AND_UNTIMED = 3
_FORKED = (
    "CUDA doesn't work in a child that was forked after its parent had used it. Start the "
    "child with multiprocessing's spawn or forkserver method"
)


class Driver:
    """The started driver. What every message calls is looked up once."""

    def __init__(self) -> None:
        try:
            self.module = module = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            extra = extras.suited("cuda")
            raise RuntimeError(
                f"NVIDIA's cuda-bindings can't be imported: install it, or the `{extra}` extra"
            ) from error
        _check_version()
        [status] = module.cuInit(0)
        if status == _NOT_INITIALIZED:
            raise RuntimeError(_FORKED)
        if status:
            raise _failure("cuInit", status)
        self.count: int = self.call("cuDeviceGetCount")
        self.devices: dict[int, Device] = {}
        self._get_context, self._copy = module.cuCtxGetCurrent, module.cuMemcpyAsync
        self._query_stream, self._query_event = module.cuStreamQuery, module.cuEventQuery
        self._record = module.cuEventRecord
        self._exchange_mode = module.cuThreadExchangeStreamCaptureMode
        self._relaxed = module.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def call(self, name: str, *arguments: Any) -> Any:
        """Return the function's result, if it has one."""
        status, *results = getattr(self.module, name)(*arguments)
        if status:
            raise _failure(name, status)
        return results[0] if results else None

    def relax(self) -> Any:
        """Return the thread's capture mode, for `restore`."""
        status, previous = self._exchange_mode(self._relaxed)
        if status:
            raise _failure("cuThreadExchangeStreamCaptureMode", status)
        return previous

    def restore(self, mode: Any) -> None:
        self._exchange_mode(mode)

    def device_holding(self, address: int) -> int | None:
        attribute = self.module.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = self.module.cuPointerGetAttribute(attribute, address)
        return None if status or index < 0 else int(index)

    def uuid_of(self, index: int) -> bytes:
        """Unlike its index, this is the same in every process."""
        return bytes(self.call("cuDeviceGetUuid", index).bytes)

    def _is_over(self, query: Any, handle: Any, name: str) -> bool:
        mode = self.relax()
        try:
            status = query(handle)[0]
        finally:
            self.restore(mode)
        if status and status != _NOT_READY:
            raise _failure(name, status)
        return not status


class Event:
    """A point in a stream. It is used again once nothing refers to it."""

    _device: "Device"
    _handle: Any

    def is_done(self) -> bool:
        driver = self._device.driver
        return driver._is_over(driver._query_event, self._handle, "cuEventQuery")

    def wait(self) -> None:
        self._device.call("cuEventSynchronize", self._handle)

    def __del__(self) -> None:
        self._device._spare_events.append(self._handle)


class Device:
    """One GPU's primary context, which PyTorch and CuPy use too. Streams are their handles."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self.index = index
        self._context = int(driver.call("cuDevicePrimaryCtxRetain", index))
        self._spare_events: list[Any] = []

    def call(self, name: str, *arguments: Any) -> Any:
        with entered(self):
            return self.driver.call(name, *arguments)

    def new_stream(self) -> int:
        """Non-blocking, or it would wait for the default stream."""
        return int(self.call("cuStreamCreate", _NON_BLOCKING))

    def new_pinned(self, nbytes: int) -> int:
        return int(self.call("cuMemHostAlloc", nbytes, _PORTABLE))

    def mark(self, stream: int) -> Event | None:
        """An event behind the work that is queued now on the stream, if any is."""
        driver, stream = self.driver, stream or LEGACY_STREAM
        was_pushed = self.enter()
        try:
            if stream == LEGACY_STREAM and self._is_legacy_barred():
                return _EventAfterCapture(self)
            is_idle = driver._is_over(driver._query_stream, stream, "cuStreamQuery")
            return None if is_idle else self.record(stream)
        finally:
            self.leave(was_pushed)

    def outwait_capture(self, seconds: float) -> None:
        """Block until the legacy stream may be used."""
        deadline = time.monotonic() + seconds
        with entered(self):
            while self._is_legacy_barred():
                if time.monotonic() > deadline:
                    raise RuntimeError("the default stream can't be used while a graph is captured")
                time.sleep(_CAPTURE_POLL_SECONDS)

    def enter(self) -> bool:
        """Make it this thread's context, and return what `leave` needs."""
        status, current = self.driver._get_context()
        if not status and int(current) == self._context:
            return False
        self.driver.call("cuCtxPushCurrent", self._context)
        return True

    def leave(self, was_pushed: bool) -> None:
        if was_pushed:
            self.driver.call("cuCtxPopCurrent")

    # These three need the device to have been entered.

    def _is_legacy_barred(self) -> bool:
        """While a blocking stream is captured, any other call on it fails and spoils the graph."""
        return bool(self.driver.module.cuStreamIsCapturing(LEGACY_STREAM)[0] == _WOULD_JOIN_CAPTURE)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        status = self.driver._copy(destination, source, nbytes, stream)[0]
        if status:
            raise _failure("cuMemcpyAsync", status)

    def record(self, stream: int) -> Event:
        try:
            handle = self._spare_events.pop()
        except IndexError:
            handle = self.call("cuEventCreate", _SLEEPING_AND_UNTIMED)
        event = Event.__new__(Event)  # Compiled, this is much quicker than a call.
        event._device, event._handle = self, handle
        status = self.driver._record(handle, stream)[0]
        if status:
            raise _failure("cuEventRecord", status)
        return event


class _EventAfterCapture(Event):
    """Marks the legacy stream once that is allowed again, which is later than it need be."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._event: Event | None = None

    def is_done(self) -> bool:
        return (event := self._recorded()) is not None and event.is_done()

    def wait(self) -> None:
        while (event := self._recorded()) is None:
            time.sleep(_CAPTURE_POLL_SECONDS)
        event.wait()

    def _recorded(self) -> Event | None:
        if self._event is None:
            with entered(self._gpu):
                if not self._gpu._is_legacy_barred():
                    self._event = self._gpu.record(LEGACY_STREAM)
        return self._event

    def __del__(self) -> None:
        """It has no handle of its own to give back."""


@contextlib.contextmanager
def entered(gpu: Device) -> Iterator[None]:
    """Have the device current and the capture mode relaxed, for any library's calls."""
    was_pushed = gpu.enter()
    try:
        mode = gpu.driver.relax()
        try:
            yield
        finally:
            gpu.driver.restore(mode)
    finally:
        gpu.leave(was_pushed)


_driver: Driver | None = None
_is_forked = False


def started() -> Driver:
    """Start the driver if need be. That makes no context."""
    global _driver
    if _is_forked:
        raise RuntimeError(_FORKED)
    if _driver is None:
        _driver = Driver()
    return _driver


def device(index: int) -> Device:
    """The first call makes a context on it."""
    driver = started()
    return driver.devices.get(index) or driver.devices.setdefault(index, Device(driver, index))


def forget() -> None:
    """For tests, which change drivers."""
    global _driver
    _driver = None


def _check_version() -> None:
    """Older ones hold the GIL while they wait for the GPU, which stops the event loop."""
    version = getattr(importlib.import_module("cuda.bindings"), "__version__", "unknown")
    if [int(number) for number in re.findall(r"\d+", version)[:3]] < [12, 9, 1]:
        raise RuntimeError(f"cuda-bindings 12.9.1 or later is needed, and this one is {version}")


def _failure(name: str, status: Any) -> RuntimeError:
    return RuntimeError(f"{name} gave {status.name}")


def _note_fork() -> None:
    global _is_forked
    _is_forked = _driver is not None


os.register_at_fork(after_in_child=_note_fork)
