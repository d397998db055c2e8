"""The point in a caller's streams that msgxfer's copies must come after."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from msgxfer.errors import DeviceError
from msgxfer.gpu import cuda, dlpack, workers
from msgxfer.gpu.layout import DeviceArray

_PER_THREAD_STREAM = 2


class Gate(workers.Outcome):
    """Is done once the work that is queued now on the arrays' streams has run."""

    def __init__(self, arrays: Iterable[DeviceArray], is_whole_message: bool = True) -> None:
        """Raises DeviceError."""
        super().__init__()
        if is_whole_message:
            dlpack.end_message()
        streams = {(a.device, a.stream) for a in arrays if a.stream is not None and a.nbytes}
        try:
            events = {(device, stream): _mark(device, stream) for device, stream in streams}
            awaited = {place: event for place, event in events.items() if not event.done}
            if not awaited:
                self.finish()
                return
            # Events on the same streams come in order, so one thread can wait for them all.
            is_per_thread = any(stream == _PER_THREAD_STREAM for _, stream in awaited)
            key = frozenset(awaited), threading.get_ident() if is_per_thread else None
            workers.submit(key, partial(self._await, awaited))
        except Exception as error:
            raise DeviceError(f"can't follow the array's CUDA stream: {error}") from error

    def _await(self, events: dict[tuple[int, int], Any]) -> None:
        try:
            for (device, _), event in events.items():
                # A thread's first CUDA call would otherwise make a context on device 0.
                cuda.cupy().cuda.Device(device).use()
                event.synchronize()
        except Exception as error:
            self.finish(error)
        self.finish()


def _mark(device: int, stream: int) -> Any:
    api = cuda.cupy().cuda
    with api.Device(device):
        # Waiting on a blocking event uses no CPU.
        event = api.Event(block=True, disable_timing=True)
        api.runtime.eventRecord(event.ptr, stream)
    return event
