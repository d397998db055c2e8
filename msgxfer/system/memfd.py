"""Anonymous shared memory whose size is sealed, so that no user of it can make another fault."""

import contextlib
import fcntl
import mmap
import os

from msgxfer.errors import ProtocolError

# Without the compiled core there is no shared memory, so nothing calls `create`.
with contextlib.suppress(ImportError):
    from msgxfer.system import _syscalls

# From <linux/fcntl.h>. Whether `fcntl` names them depends on how Python was built.
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4


def create(name: str, size: int) -> int:
    descriptor = _syscalls.memfd_create(name.encode())
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def check_safe_to_map(descriptor: int) -> None:
    """For a descriptor that came from a peer."""
    try:
        is_sealed = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
    except OSError:
        is_sealed = False
    if not is_sealed:
        raise ProtocolError("the shared memory isn't sealed against shrinking")
    # Touching a huge page faults when the system has none left.
    if os.fstatvfs(descriptor).f_bsize != mmap.PAGESIZE:
        raise ProtocolError("the shared memory is made of huge pages")
