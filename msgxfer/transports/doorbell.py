"""The Unix socket beside a pair of rings.

A zero byte wakes the other side, and the end of the stream tells of its death. Any other byte
carries the descriptors of the segments that one message moves.
"""

import array
import errno
import os
import select
import socket

from msgxfer.channels import segments
from msgxfer.channels.segments import Segment
from msgxfer.errors import ProtocolError
from msgxfer.protocol.moves import MAX_SEGMENTS

_READS = 4
# Plain integers, since arithmetic on flags costs as much as the system call.
_PEEK = int(socket.MSG_PEEK | getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)
_RIGHTS_SPACE = socket.CMSG_SPACE(MAX_SEGMENTS * array.array("i").itemsize)


class Doorbell:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._has_segments_next = False
        # Taken off the socket early, so that it doesn't stay readable while its record is late.
        self._early: list[Segment] | Exception | None = None

    def has_hung_up(self) -> bool:
        """Read the wake-ups, and return whether the other side has gone."""
        try:
            # More than one read, because uvloop reports a reset only once.
            for _ in range(_READS):
                if not self._skip_wakeups():
                    return True
                if self._has_segments_next:
                    if self._early is not None:
                        break
                    self._early = self._receive_or_explain()
        except BlockingIOError:
            return False
        except OSError:
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

    def give(self, moved: list[Segment]) -> bool:
        """Pass segments to the peer, and return whether the kernel took them."""
        descriptors = array.array("i", [segment.descriptor for segment in moved])
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
        try:
            self._socket.sendmsg([b"\1"], [rights], socket.MSG_NOSIGNAL)
        except OSError:
            return False
        segments.keep_mapped(moved, self)
        return True

    def take(self) -> list[Segment]:
        """Return the segments that were passed before the record that has just been read.

        Raises OSError if this process can't take them.
        """
        taken, self._early = self._early, None
        if taken is None:
            self._find_segments()
            taken = self._receive_or_explain()
        if isinstance(taken, Exception):
            raise taken
        segments.keep_mapped(taken, self)
        return taken

    def close(self) -> None:
        self._early = None
        self._socket.close()
        segments.forget_recent(self)

    def _skip_wakeups(self) -> bool:
        """Returns False at the end of the stream."""
        data = self._socket.recv(4096, socket.MSG_PEEK)
        rest = data.lstrip(b"\0")
        if len(rest) < len(data):
            self._socket.recv(len(data) - len(rest))
        self._has_segments_next = bool(rest)
        return bool(data)

    def _find_segments(self) -> None:
        for _ in range(_READS):
            try:
                if not self._skip_wakeups():
                    break
            except ConnectionResetError:
                continue  # Reported once, and what was sent before it can still be read.
            except BlockingIOError:
                break
            if self._has_segments_next:
                return
        raise ProtocolError("a message refers to segments that weren't passed")

    def _receive_or_explain(self) -> list[Segment] | Exception:
        descriptors = self._peek_descriptors()
        if descriptors is None:
            segments.forget_recent()
            descriptors = self._peek_descriptors()
        self._socket.recv(1)
        if descriptors is None:
            return OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        taken: list[Segment] = []
        try:
            while descriptors:
                taken.append(segments.open_segment(descriptors.pop(0)))
        except (OSError, ProtocolError) as error:
            return error
        finally:
            _close_all(descriptors)
        return taken

    def _peek_descriptors(self) -> list[int] | None:
        """Peeking leaves them in the socket, should this process have no room for them."""
        _, controls, returned, _ = self._socket.recvmsg(1, _RIGHTS_SPACE, _PEEK)
        descriptors: list[int] = []
        for _, kind, data in controls:
            if kind == socket.SCM_RIGHTS:
                descriptors += array.array("i", data)
        if returned & _TRUNCATED:
            _close_all(descriptors)
            return None
        return descriptors


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
