"""Leaving this process short of descriptors or memory for a while."""

import contextlib
import os
import resource
import sys
from pathlib import Path

LIMIT = 100


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def descriptors_left(count):
    with limited(resource.RLIMIT_NOFILE, LIMIT), contextlib.ExitStack() as cleanup:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in taken[:count]:
            os.close(descriptor)
        for descriptor in taken[count:]:
            cleanup.callback(os.close, descriptor)
        yield


def memory_left(nbytes):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + nbytes)


@contextlib.contextmanager
def allocator_reserve_used_up():
    """A free-threaded Python reserves a GiB of address space ahead, which no limit takes back."""
    taken = []
    if "t" in sys.abiflags:
        with memory_left(0), contextlib.suppress(MemoryError):
            while True:
                taken.append(bytes(32 << 20))
    yield
