"""A short send's copy from the GPU, seen through by polling, so that it needs no thread.

Where the GPU isn't done in time, the attempt is dropped and the message goes chunk by chunk. The
copy stays with the arrays' gate, so that the send doesn't end before it.
"""

from msgxfer.gpu import copies, pinned
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray, runs_of
from msgxfer.gpu.workers import Outcome

MOST_AT_ONCE = 64 * 2**10
"""Of a whole payload. A send that is only queued then holds no more than a host message may."""


def download(arrays: list[DeviceArray], gate: Gate, seconds: float) -> bytes | None:
    """The arrays' bytes, if the gate and the copy take no more than `seconds` each."""
    runs = runs_of(arrays)
    if len(runs) != 1:
        return None
    run, pool = runs[0], pinned.pool
    is_short = run.nbytes <= pinned.CHUNK_BYTES and copies.is_short(run)
    if not (is_short and _succeeds(gate, seconds)):
        return None
    buffer = pool.take(run.nbytes, run.device)
    if not pinned.is_pinned(buffer):
        return None
    try:
        copier = copies.copier(run.device, True)
    except (RuntimeError, MemoryError):
        return None  # The other way reports it.
    copy = copies.start_copy(copier, gate, run, 0, buffer)
    try:
        if _succeeds(copy, seconds):
            return buffer.tobytes()
    except BaseException:
        copy.stop()
        raise
    gate.given_up = copy
    return None


def _succeeds(outcome: Outcome, seconds: float) -> bool:
    return outcome.poll_for(seconds) and outcome.error is None
