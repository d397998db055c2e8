"""Making the two sides of a queue, and passing them to other processes."""

import errno
import os
import resource
import socket
from multiprocessing import reduction
from typing import Any

from msgxfer.errors import describe_os_error, unavailable
from msgxfer.options import MAX_SIZE
from msgxfer.system import memfd

try:
    from msgxfer.queues import _ports, trimming
except ImportError:
    IS_COMPILED = False
else:
    IS_COMPILED = True


def port_pair(
    spin: float, most_items: int = MAX_SIZE, most_bytes: int = MAX_SIZE, least_items: int = 1
) -> "tuple[_ports.Port, _ports.Port]":
    """Each direction is full at `most_items`, and at `most_bytes` once it has `least_items`."""
    if not IS_COMPILED:
        raise unavailable(
            "queues and pipes need shared memory, which can't be had: msgxfer's compiled core is "
            "missing. `msgxfer info` says how to get it"
        )
    size = _file_size()
    try:
        memory = _ports.Memory(memfd.create("msgxfer-queue", size), trimming.watch, size)
        first, second = socket.socketpair()
    except OSError as error:
        raise OSError(error.errno, f"can't make a queue: {describe_os_error(error)}") from None
    for side in (0, 1):
        memory.limit(side, min(most_items, MAX_SIZE), most_bytes, least_items)
    return (
        _ports.Port(memory, 0, first.detach(), spin),
        _ports.Port(memory, 1, second.detach(), spin),
    )


def _file_size() -> int:
    """The file is sparse, so it costs only what it holds."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit == resource.RLIM_INFINITY or limit >= _ports.LARGEST_FILE:
        return _ports.LARGEST_FILE
    if limit < _ports.SMALLEST_FILE:
        raise OSError(
            errno.EFBIG,
            f"a queue needs {_ports.SMALLEST_FILE} bytes, but the file size limit (ulimit -f) is "
            f"{limit}",
        )
    return limit


def _detach(copy: Any) -> int:
    descriptor: int = copy.detach()
    os.set_inheritable(descriptor, False)
    return descriptor


def _reduce_memory(memory: "_ports.Memory") -> tuple[Any, ...]:
    return _rebuild_memory, (reduction.DupFd(memory.descriptor),)


def _rebuild_memory(copy: Any) -> "_ports.Memory":
    return _ports.Memory(_detach(copy), trimming.watch)


def _reduce_port(port: "_ports.Port") -> tuple[Any, ...]:
    return _rebuild_port, (port.memory, port.side, reduction.DupFd(port.socket), port.spin)


def _rebuild_port(memory: "_ports.Memory", side: int, copy: Any, spin: float) -> "_ports.Port":
    return _ports.Port(memory, side, _detach(copy), spin)


if IS_COMPILED:
    reduction.register(_ports.Memory, _reduce_memory)
    reduction.register(_ports.Port, _reduce_port)
