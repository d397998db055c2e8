"""Anonymous shared memory whose size is sealed, so that no user of it can make another fault."""

import fcntl
import mmap
import os

from msgxfer.errors import ProtocolError


def create(name: str, size: int) -> int:
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def check_safe_to_map(descriptor: int) -> None:
    """For a descriptor that came from a peer."""
    try:
        is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    except OSError:
        is_sealed = False
    if not is_sealed:
        raise ProtocolError("the shared memory isn't sealed against shrinking")
    # Touching a huge page faults when the system has none left.
    if os.fstatvfs(descriptor).f_bsize != mmap.PAGESIZE:
        raise ProtocolError("the shared memory is made of huge pages")
