"""This process's memory, as the kernel counts it."""

import re
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


class PeakMemory:
    """Measures from its creation. Use it in a new process, whose peak is still its present size."""

    def __init__(self):
        self._start = _status("VmRSS")

    @property
    def growth(self):
        return _status("VmHWM") - self._start
