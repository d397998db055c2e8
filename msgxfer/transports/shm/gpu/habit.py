"""Where a connection's receives have been wanting their arrays, for a message that has none yet."""

from typing import Any

from msgxfer.codec import targets
from msgxfer.payload import GPU
from msgxfer.protocol.incoming import Incoming

# `max_buffered` doesn't bound a message whose receive was cancelled after asking for it.
_MOST_BYTES = 64 * 2**20


class Habit:
    """Only a `recv` on the default stream is anticipated: no other is sure to be there still."""

    def __init__(self) -> None:
        # That receive's `device`, and the index of the GPU that it led to.
        self._last: tuple[str | None, int] | None = None

    def note(self, message: Incoming) -> None:
        """Learn from a message that has its receive."""
        target: Any = None if message.sink is None else message.sink.target
        regions, self._last = _gpu_regions(message), None
        if regions and target.out is None and not regions[0].run.arrays[0].stream:
            self._last = target.device, regions[0].run.device

    def land(self, message: Incoming) -> None:
        """Give GPU memory to a message that has no memory yet, unless anything is in doubt."""
        if self._last is None or message.payload_size > _MOST_BYTES:
            return
        device, index = self._last
        target: Any = targets.with_current_gpu(targets.target_on(device))
        if all(_is_default(place, index) for place in (target.current.cupy, target.current.torch)):
            message.direct_to(target)  # This does nothing if the GPU is full.
            # A busy stream would hold up the connection, with no receive to cancel.
            if not all(region.gate.poll() for region in _gpu_regions(message)):
                message.discard()


def _gpu_regions(message: Incoming) -> list[Any]:
    return [] if message.sink is None else [r for r in message.sink.regions if r.kind == GPU]


def _is_default(place: Any, index: int) -> bool:
    handle = getattr(place.stream, "ptr", 0) or getattr(place.stream, "cuda_stream", 0)
    return place.device == index and not handle
