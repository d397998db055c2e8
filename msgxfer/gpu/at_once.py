"""A short message's copy, seen through by polling, so that it needs no thread and no waiting call.

Where the GPU isn't done in time, the attempt is dropped and the message goes chunk by chunk. That
is harmless, since the copy writes only to a buffer or to new arrays that nobody will look at. One
that reads a caller's arrays stays with their gate, so that the send doesn't end before it.
"""

from msgxfer.gpu import copies, pinned
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, Run, runs_of
from msgxfer.gpu.workers import Outcome
from msgxfer.system.intrinsics import monotonic

MOST_AT_ONCE = 64 * 2**10
"""Of a whole payload. A send that is only queued then holds no more than a host message may."""
LONGEST_POLL = 250e-6


def download(arrays: list[DeviceArray], gate: Gate, seconds: float) -> bytes | None:
    """The arrays' bytes, if the gate and the copy take no more than `seconds` each."""
    run = _ready_run(arrays, gate, seconds)
    if run is None:
        return None
    buffer = _buffer_for(run)
    return buffer.tobytes() if _copy(run, gate, buffer, True, seconds) else None


def upload(arrays: list[DeviceArray], data: bytes, gate: Gate, seconds: float) -> bool:
    """Like `download`, into new arrays. They must be thrown away if it returns False."""
    run = _ready_run(arrays, gate, seconds)
    if run is None:
        return False
    buffer = _buffer_for(run)
    buffer[:] = data
    return _copy(run, gate, buffer, False, seconds)


def _ready_run(arrays: list[DeviceArray], gate: Gate, seconds: float) -> Run | None:
    runs = runs_of(arrays)
    if len(runs) != 1:
        return None
    run = runs[0]
    is_short = run.nbytes <= pinned.CHUNK_BYTES and copies.is_short(run)
    return run if is_short and _succeeds(gate, seconds) else None


def _buffer_for(run: Run) -> memoryview:
    pool = pinned.pool
    return pool.take(run.nbytes, run.device)


def _copy(run: Run, gate: Gate, buffer: memoryview, outward: bool, seconds: float) -> bool:
    if not pinned.is_pinned(buffer):
        return False
    try:
        copier = copies.copier(run.device, outward)
    except (RuntimeError, MemoryError):
        return False  # The other way reports it.
    copy = copies.start_copy(copier, gate, run, 0, buffer)
    try:
        if _succeeds(copy, seconds):
            return True
    except BaseException:
        copy.stop()
        raise
    if outward:
        gate.given_up = copy
    else:
        copy.leave_to_worker()
    return False


def _succeeds(outcome: Outcome, seconds: float) -> bool:
    if not outcome.poll():
        end = monotonic() + min(seconds, LONGEST_POLL)
        while not outcome.poll():
            if monotonic() > end:
                return False
    return outcome.error is None
