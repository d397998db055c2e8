"""This process's memory, as the kernel counts it and as Python frees it."""

import contextlib
import ctypes
import gc
import mmap
import re
from pathlib import Path


@contextlib.contextmanager
def without_collector():
    """Whatever a cycle holds then stays, for the test to find."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def ring_bytes():
    """What the system holds of the rings that this process maps, whoever has touched it."""
    pattern = r"(?m)^(\w+)-(\w+) .* (\d+) +/memfd:msgxfer \(deleted\)"
    rings = {}
    for start, end, inode in re.findall(pattern, Path("/proc/self/maps").read_text()):
        size = int(end, 16) - int(start, 16)
        pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        address = ctypes.c_void_p(int(start, 16))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(size), pages) == 0
        held = sum(page & 1 for page in pages.raw) * mmap.PAGESIZE
        rings[inode] = max(held, rings.get(inode, 0))
    return sum(rings.values())


class PeakMemory:
    """Measures from its creation. Use it in a new process, whose peak is still its present size."""

    def __init__(self):
        self._start = _status("VmRSS")

    @property
    def growth(self):
        return _status("VmHWM") - self._start
