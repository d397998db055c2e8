"""Binding a listener's sockets."""

import contextlib
import errno
import os
import socket
import stat
from dataclasses import replace
from typing import Any

from msgxfer.connection.address import EVERY_HOST, Address
from msgxfer.errors import ListenError, describe_os_error
from msgxfer.system import forks
from msgxfer.transports import tcp

_BACKLOG = 4096
_PORTS_TO_TRY = 20


class Binding:
    """The listening sockets of one address: one for each address that its host name has."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.sockets: list[socket.socket] = []
        self._file: os.stat_result | None = None
        try:
            if address.is_path:
                self._bind_path(address.host)
            else:
                self._bind_host(address.host)
        except OSError as error:
            self.close()
            raise listen_error(address, error.errno, _explain(error, address)) from error

    def is_loopback(self) -> bool:
        if self.address.is_path:
            return True
        return all(tcp.is_loopback(sock.getsockname()[0]) for sock in self.sockets)

    def close(self) -> None:
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            # Another listener may have taken the path since.
            if file is not None and os.path.samestat(file, os.stat(self.address.host)):
                os.unlink(self.address.host)
        while self.sockets:
            self.sockets.pop().close()

    def _bind_path(self, path: str) -> None:
        if _is_abandoned(path):
            os.unlink(path)
        self._bind(socket.AF_UNIX, path)
        self._file = os.stat(path)

    def _bind_host(self, host: str) -> None:
        name = None if host == EVERY_HOST else host
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        wanted = self.address
        for tries_left in reversed(range(1 if wanted.port else _PORTS_TO_TRY)):
            try:
                port = self._bind_all(found, wanted.port)
            except OSError as error:
                # The port that was free at the first address may be taken at another.
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise
                self.close()
            else:
                self.address = replace(wanted, host=name or "0.0.0.0", port=port)
                return

    def _bind_all(self, found: list[Any], port: int) -> int:
        missing: OSError | None = None
        for family, _, _, _, name in dict.fromkeys(found):
            try:
                sock = self._bind(family, (name[0], port, *name[2:]))
            except OSError as error:
                # As when "localhost" has an IPv6 address, and the machine has no IPv6.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                missing = error
            else:
                port = sock.getsockname()[1]
        if missing is not None and not self.sockets:
            raise missing
        return port

    def _bind(self, family: int, name: Any) -> socket.socket:
        sock = forks.private(socket.socket(family))
        try:
            if family != socket.AF_UNIX:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                tcp.avoid_pacing(sock, name[0])
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            sock.bind(name)
            sock.listen(_BACKLOG)
        except BaseException:
            sock.close()
            raise
        self.sockets.append(sock)
        return sock


def listen_error(address: Address, code: int | None, cause: str) -> ListenError:
    return ListenError(code, f"can't listen on {address}: {cause}")


def _is_abandoned(path: str) -> bool:
    """Whether the path is the socket file of a listener that was killed."""
    try:
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            return False
    except OSError:
        return False
    with forks.private(socket.socket(socket.AF_UNIX)) as probe:
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _explain(error: OSError, address: Address) -> str:
    text = describe_os_error(error)
    if isinstance(error, socket.gaierror):
        return f"the host name can't be resolved ({text})"
    if error.errno == errno.EADDRINUSE:
        other = "path" if address.is_path else "port, or port 0 for a free one"
        return f"{text}; choose another {other}"
    if error.errno == errno.EADDRNOTAVAIL:
        return f"{text}; it isn't an address of this machine"
    return text
