"""The point in a caller's streams that msgxfer's copies must come after."""

import threading
from typing import Any

from msgxfer.errors import DeviceError
from msgxfer.gpu import dlpack, driver, workers
from msgxfer.gpu.layout import DeviceArray
from msgxfer.gpu.workers import Outcome

_PER_THREAD_STREAM = 2

_gates_made = _latest_handed_over = 0


class Gate(Outcome):
    """Is done once the work that is queued now on the arrays' streams has run."""

    def __init__(self, arrays: list[DeviceArray]) -> None:
        """Raises DeviceError."""
        self._follow(arrays)

    def _follow(self, arrays: list[DeviceArray]) -> None:
        global _gates_made
        self._reset()
        dlpack.end_message()
        _gates_made += 1
        self._number = _gates_made
        # A copy out of the arrays that is no longer wanted, and may be running.
        self.given_up: Any = None
        self._events: dict[tuple[int, int], Any] = {}
        # Each thread has its own per-thread stream, and another may hand the gate over.
        self._thread: int | None = None
        last: DeviceArray | None = None
        try:
            for array in arrays:
                device, stream = array.device, array.stream
                if stream is None or not array.nbytes:
                    continue
                if last is not None and stream == last.stream and device == last.device:
                    continue
                last = array
                if not (self._events and (device, stream) in self._events):
                    event = driver.device(device).mark(stream)
                    if event is not None:
                        self._events[device, stream] = event
                        if stream == _PER_THREAD_STREAM:
                            self._thread = threading.get_ident()
        except Exception as error:
            raise DeviceError(f"can't follow the array's CUDA stream: {error}") from error
        self.done = not self._events

    def _advance(self) -> None:
        try:
            for event in self._events.values():
                if not event.is_done():
                    return
        except RuntimeError as error:
            self.finish(error)
        self.finish()

    def _hand_over(self) -> None:
        """Events on the same streams come in order, so one thread can wait for gates in order."""
        global _latest_handed_over
        is_in_order = self._number > _latest_handed_over
        _latest_handed_over = max(self._number, _latest_handed_over)
        key = frozenset(self._events), self._thread
        self._advance()
        try:
            if not self.done:
                workers.submit(key if is_in_order else self._number, self._await)
        except RuntimeError as error:  # No thread could be started.
            self.finish(error)

    def _await(self) -> None:
        try:
            for event in self._events.values():
                event.wait()
        except Exception as error:
            self.finish(error)
        self.finish()
