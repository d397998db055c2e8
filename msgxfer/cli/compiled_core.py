"""Whether msgxfer was installed with its compiled core, and what it costs if not."""

import inspect

import msgxfer
from msgxfer import sync

_FIX = (
    "To fix it, install a C compiler and Python's headers (on Debian or Ubuntu, gcc, libc6-dev and "
    "python3-dev). Then repeat your `pip install` of msgxfer with `--force-reinstall --no-deps "
    "--no-cache-dir`. With MSGXFER_REQUIRE_COMPILE=1 it fails, and shows why, if it can't compile."
)


def explain_if_missing(*, has_shared_memory: bool) -> list[str]:
    """Paragraphs for a person, or none if the core is there."""
    if not inspect.isfunction(msgxfer.serialize):  # Compiled, it is of another type.
        return []
    # A developer's build may have the shared memory alone, so each cost is tried.
    costs = ["Messages are encoded and decoded in plain Python, so small ones are slower."]
    if not has_shared_memory:
        costs.append(
            "There is no shared memory. Processes on one host talk over TCP, or over a Unix socket "
            "with unix://. shm:// fails, and move=True copies."
        )
    try:
        for end in sync.Pipe():
            end.close()
    except msgxfer.Error:
        costs.append("sync.Pipe() can't be used, nor can msgxfer.multiprocessing's queues.")
    missing = "msgxfer's compiled core is missing, as after an install without a C compiler."
    return [missing, *costs, _FIX]
