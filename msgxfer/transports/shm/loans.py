"""Loans between two processes of one host, by `vmsplice`.

A pipe that is fed this way holds references to the sender's pages, so reading it is the only copy.
With several pipes, several cores share that copy and the clearing of the receiver's fresh pages.
Unlike `process_vm_readv` it needs no right to trace the peer, and the sender can take its pages
back by emptying the pipes itself.
"""

import contextlib
import fcntl
import os
import stat
import weakref
from collections.abc import Callable

from msgxfer.errors import ProtocolError
from msgxfer.system import forks
from msgxfer.system.forks import Descriptors
from msgxfer.system.reactor import Reactor

try:
    from msgxfer.system import _syscalls
    from msgxfer.transports.shm import _pump
except ImportError:
    IS_AVAILABLE = False
else:
    IS_AVAILABLE = True

_F_SETPIPE_SZ = 1031
# The most that Linux gives an unprivileged process by default.
_PIPE_BYTES = 2**20
# All of a user's pipes share 64 MiB, and those of its other programs shrink once that is used up.
_LOANS_PER_PROCESS = 2

_lent: weakref.WeakSet["Lent"] = weakref.WeakSet()


class _Pumping:
    """One side of a loan. In a forked child it has no descriptors, and so does nothing."""

    def __init__(self, pieces: list[memoryview], reactor: Reactor) -> None:
        self.lengths = [len(piece) for piece in pieces]
        self.size = sum(self.lengths)
        self._pieces = pieces
        self.is_over = False
        self._reactor = reactor
        self._pump: _pump.Pump | None = None
        self._over = Descriptors()
        self._read_ends = Descriptors()

    @property
    def moved(self) -> int:
        return 0 if self._pump is None else self._pump.moved

    @property
    def is_whole(self) -> bool:
        return self.moved == self.size

    def close(self) -> None:
        """Once this returns, nothing touches this side's memory. Can be repeated."""
        self.is_over = True
        self._stop()
        self._pump, self._pieces = None, []
        self._read_ends.close()

    def __del__(self) -> None:
        self.close()

    def _start(self, ends: Descriptors, is_feeding: bool) -> None:
        self._over.numbers.append(over := _syscalls.eventfd())
        self._pump = _pump.Pump(self._pieces, ends.numbers, over, is_feeding)
        self._reactor.watch_reads(over, self._on_over)

    def _on_over(self) -> None:
        self.is_over = True
        self._stop()

    def _stop(self) -> None:
        if self._pump is not None:
            self._pump.stop()
        if self._over.numbers:
            self._reactor.watch_reads(self._over.numbers[0], None)
        self._over.close()


class Lent(_Pumping):
    def __init__(self, pieces: list[memoryview], reactor: Reactor) -> None:
        super().__init__(pieces, reactor)
        self._write_ends = Descriptors()

    def start(self, count: int) -> list[int]:
        """Return the ends for the peer. This side keeps them open too, to empty the pipes."""
        for _ in range(count):
            read_end, write_end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            self._read_ends.numbers.append(read_end)
            self._write_ends.numbers.append(write_end)
            fcntl.fcntl(write_end, _F_SETPIPE_SZ, _PIPE_BYTES)
        self._start(self._write_ends, is_feeding=True)
        _lent.add(self)
        forks.in_child(self, _lent.discard)
        return self._read_ends.numbers

    def close(self) -> None:
        self._stop()
        for read_end in self._read_ends.numbers:
            # The pipe's lock makes this wait for a read that the peer has begun.
            with contextlib.suppress(BlockingIOError):
                while os.read(read_end, _PIPE_BYTES):
                    pass
        super().close()
        _lent.discard(self)

    def _stop(self) -> None:
        super()._stop()
        # If feeding failed, the early end of the pipes is what makes the peer decline.
        self._write_ends.close()


class Borrowed(_Pumping):
    def __init__(
        self, pieces: list[memoryview], reactor: Reactor, on_over: Callable[[], None]
    ) -> None:
        super().__init__(pieces, reactor)
        self._notify = on_over

    def start(self, read_ends: Descriptors) -> None:
        self._read_ends = read_ends
        self._start(read_ends, is_feeding=False)

    def close(self) -> None:
        if not self.is_over and self._over.numbers:
            self._notify()
        super().close()

    def _on_over(self) -> None:
        super()._on_over()
        self._notify()


def can_lend() -> bool:
    return len(_lent) < _LOANS_PER_PROCESS


def check_pipes(descriptors: list[int]) -> None:
    if not 0 < len(descriptors) <= _pump.MOST_PIPES:
        raise ProtocolError(f"a loan has {len(descriptors)} pipes")
    for descriptor in descriptors:
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode) or os.get_blocking(descriptor):
            raise ProtocolError("a loan came through something other than a non-blocking pipe")
