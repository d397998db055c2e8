"""What a connection holds in this process."""

from pathlib import Path

from tests.support.leaks import open_descriptors


def held():
    """Return how many sockets and how many mappings of shared memory this process has."""
    sockets = sum(target.startswith("socket:") for _, target in open_descriptors())
    return sockets, Path("/proc/self/maps").read_text().count("/memfd:msgxfer")
