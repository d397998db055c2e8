"""One look at a descriptor. Compiled, it runs no signal handler, which `select.poll` may."""

import os
import select


def is_ready(descriptor: int, events: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, events)
    return bool(poller.poll(0))


def read_some(descriptor: int, limit: int) -> bytes | None:
    """From a non-blocking socket. None means that nothing is there, and b"" that it has ended."""
    try:
        return os.read(descriptor, limit)
    except BlockingIOError:
        return None
