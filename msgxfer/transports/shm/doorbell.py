"""The Unix socket beside a pair of rings.

A zero byte wakes the other side, and the end of the stream tells of its death. Any other byte
carries descriptors for a record, and says which channel they are for.
"""

import array
import errno
import os
import select
import socket
import struct
from pathlib import Path

from msgxfer.errors import ProtocolError
from msgxfer.system.forks import Descriptors
from msgxfer.transports.shm import segments

MAX_DESCRIPTORS = 64

_CREDENTIALS = struct.Struct("iII")  # Process, user, group.
_READS = 4
# Plain integers, since arithmetic on flags costs as much as the system call.
_PEEK = int(socket.MSG_PEEK) | 0x40000000  # MSG_CMSG_CLOEXEC, which not every Python names.
_TRUNCATED = int(socket.MSG_CTRUNC)
_RIGHTS_SPACE = socket.CMSG_SPACE(MAX_DESCRIPTORS * array.array("i").itemsize)

# What every user that this process's user namespace doesn't know is shown as.
try:
    _UNMAPPED_USER = int(Path("/proc/sys/kernel/overflowuid").read_bytes())
except OSError:
    _UNMAPPED_USER = 65534


class Doorbell:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        # The byte that comes next, if it carries descriptors.
        self._next = b""
        # Taken off the socket early, so that it doesn't stay readable while its record is late.
        self._early: tuple[bytes, Descriptors | None] | None = None

    def has_hung_up(self) -> bool:
        """Read the wake-ups, and return whether the other side has gone."""
        try:
            # More than one read, because uvloop reports a reset only once.
            for _ in range(_READS):
                if not self._skip_wakeups():
                    return True
                if self._next:
                    if self._early is not None:
                        break
                    self._early = self._receive()
                elif not self._events():  # A third of the cost of a read that fails.
                    return False
        except BlockingIOError:
            return False
        except OSError:
            return True
        return bool(self._events() & ~select.POLLIN)

    def give(self, byte: bytes, descriptors: list[int]) -> bool:
        """Pass descriptors to the peer, and return whether the kernel took them."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
        try:
            self._socket.sendmsg([byte], [rights], socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def take(self, byte: bytes, what: str) -> Descriptors:
        """Return what was passed before the record that has just been read.

        Raises OSError if this process has no room for them.
        """
        early, self._early = self._early, None
        if early is None:
            self._find_descriptors(what)
        sent, descriptors = early or self._receive()
        if descriptors is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if sent != byte:
            descriptors.close()
            raise ProtocolError(f"a message refers to {what}, but something else was passed")
        return descriptors

    def is_peer_same_user(self) -> bool:
        raw = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user = int(_CREDENTIALS.unpack(raw)[1])
        return user == os.geteuid() and user != _UNMAPPED_USER

    def close(self) -> None:
        if self._early is not None and self._early[1] is not None:
            self._early[1].close()
        self._early = None
        self._socket.close()

    def _events(self) -> int:
        try:
            events = self._poller.poll(0)
        except OSError:  # The descriptor limit is zero, so only a read can tell.
            return select.POLLIN
        return events[0][1] if events else 0

    def _skip_wakeups(self) -> bool:
        """Returns False at the end of the stream."""
        data = self._socket.recv(256, _PEEK)
        rest = data.lstrip(b"\0")
        if len(rest) < len(data):
            self._socket.recv(len(data) - len(rest))
        self._next = rest[:1]
        return bool(data)

    def _find_descriptors(self, wanted: str) -> None:
        for _ in range(_READS):
            try:
                if not self._skip_wakeups():
                    break
            except ConnectionResetError:
                continue  # Reported once, and what was sent before it can still be read.
            except BlockingIOError:
                break
            if self._next:
                return
        raise ProtocolError(f"a message refers to {wanted} that weren't passed")

    def _receive(self) -> tuple[bytes, Descriptors | None]:
        descriptors = peek_descriptors(self._socket)
        if descriptors is None:
            segments.forget_recent()
            descriptors = peek_descriptors(self._socket)
        return self._socket.recv(1), descriptors


def peek_descriptors(sock: socket.socket) -> Descriptors | None:
    """Those of the next byte, or None if this process has no room. They stay in the socket too."""
    _, controls, returned, _ = sock.recvmsg(1, _RIGHTS_SPACE, _PEEK)
    descriptors = Descriptors()
    for _, kind, data in controls:
        if kind == socket.SCM_RIGHTS:
            descriptors.numbers += array.array("i", data)
    if returned & _TRUNCATED or not _has_spare_descriptor(sock):
        descriptors.close()
        return None
    return descriptors


def _has_spare_descriptor(sock: socket.socket) -> bool:
    """gVisor drops those that don't fit and doesn't say so, which leaves only this to go by."""
    try:
        os.close(os.dup(sock.fileno()))
    except OSError:
        return False
    return True
