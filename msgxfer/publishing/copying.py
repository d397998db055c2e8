"""A value's two copies: from the program into a slot, and from there to where it is wanted."""

from time import monotonic
from typing import Any

from msgxfer.arrays.ownership import holds_of
from msgxfer.codec.regions import STAGED, empty_region
from msgxfer.errors import DeviceError, SerializationError, torn_by
from msgxfer.payload import Part
from msgxfer.publishing.waits import Waits, run_blocking
from msgxfer.sink import Copy, Plan, Sink, Target, new_sink

_RUN_SECONDS = 1e-3


async def copy_in(parts: list[Part], place: Any, waits: Waits) -> None:
    """Raises SerializationError or DeviceError."""
    holds = holds_of(parts)
    sink = new_sink(None, None, [empty_region(place, STAGED)])  # type: ignore[arg-type]
    await _fill(parts, sink, waits)
    if any(hold.has_moved() for hold in holds):
        raise SerializationError("a tensor was resized or moved while it was being published")


async def copy_out(plan: Plan, payload: memoryview, target: Target, waits: Waits) -> Sink:
    """Return a settled sink. However this ends, `out` is whole, unless it raises BufferTorn."""
    parts: list[Part] = [payload] if payload else []
    sink = plan.new_sink(target)
    try:
        await _fill(parts, sink, waits)
    except BaseException as error:
        # A signal handler may have raised anywhere, so the copy starts over.
        if target.is_torn and not isinstance(error, (DeviceError, GeneratorExit)):
            try:
                run_blocking(_fill(parts, plan.new_sink(target), Waits()))
            except BaseException as later:
                raise torn_by(later) from later
        elif target.is_torn and isinstance(error, DeviceError):
            raise torn_by(error) from error
        raise
    target.check_unmoved()
    return sink


async def _fill(parts: list[Part], sink: Sink, waits: Waits) -> None:
    """A cancellation takes effect only while that leaves no `out` torn."""
    copy, cancelled = Copy(parts, sink), None
    run_ends = monotonic() + _RUN_SECONDS
    try:
        while not (copy.is_done() and sink.settled()):
            try:
                if copy.is_done():
                    await waits.notified(lambda wake: sink.notify(wake))
                elif not copy.step():
                    await waits.notified(lambda wake: copy.notify(wake))
                elif monotonic() > run_ends and not copy.is_done():
                    await waits.turn()
                    run_ends = monotonic() + _RUN_SECONDS
            except waits.cancellation as error:
                cancelled = error
                if not sink.is_tearing():
                    break
        if cancelled is not None:
            raise cancelled
    finally:
        cancelled = None  # Its traceback leads back to this frame.
        copy.close()
        sink.close()
