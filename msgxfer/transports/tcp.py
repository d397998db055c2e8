"""TCP settings, and telling a host that has vanished from one that is only busy.

Keepalives cover an idle connection, but the kernel sends none while data is outstanding.
TCP_USER_TIMEOUT would cover that case, but it also drops a live peer whose window stays full.
So the watchdog asks the kernel whether the peer's kernel still answers at all.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
import termios
from collections.abc import Callable
from functools import partial

from msgxfer.system.reactor import Reactor, Timer

SILENT_HOST = "its host did not answer within peer_timeout"

IS_LINUX = sys.platform == "linux"
# From <linux/tcp.h>. Whether `socket` names them depends on how Python was built.
TCP_QUICKACK, _TCP_CONGESTION, _TCP_USER_TIMEOUT = 12, 13, 18
_TCP_RTO_MAX_MS = 44  # Linux 6.15 and later
_LONGEST_RTO_SECONDS = 120
_LONGEST_KEEPALIVE = 32767
_FIN_WAIT2, _TIME_WAIT, _CLOSE = 5, 6, 7
# From struct tcp_info: state, retransmits, probes, last_data_recv, last_ack_recv, min_rtt.
_TCP_INFO = struct.Struct("=BxBB48xII88xI")


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_peer_on_this_host(sock: socket.socket) -> bool:
    peer = sock.getpeername()
    if is_loopback(peer[0]) or peer[0] == sock.getsockname()[0]:
        return True
    # The route to one of the host's own addresses starts at that address. No packet is sent.
    with contextlib.suppress(OSError), socket.socket(sock.family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return bool(probe.getsockname()[0] == peer[0])
    return False


def tune(sock: socket.socket, host: str, peer_timeout: float) -> None:
    """Set up a socket that is or will be connected to the numeric address `host`."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if not IS_LINUX:
        return
    # The kernel's timers can run an eighth late.
    seconds = int(min(peer_timeout * 0.875, _LONGEST_KEEPALIVE))
    idle, interval = max(1, seconds // 3), max(1, seconds // 6)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, max(1, (seconds - idle) // interval))
    with contextlib.suppress(OSError):
        # Otherwise the probes of a full window back off to two minutes apart.
        longest = min(interval, _LONGEST_RTO_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, longest * 1000)
    avoid_pacing(sock, host)


def restore_patience(sock: socket.socket) -> None:
    """For a socket that is being left to deliver by itself.

    The kernel drops a closed one once its probes reach the longest interval, answered or not.
    """
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_USER_TIMEOUT, 0)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _LONGEST_RTO_SECONDS * 1000)


def avoid_pacing(sock: socket.socket, host: str) -> None:
    """Loopback has no congestion to control, and BBR would pace it."""
    if IS_LINUX and is_loopback(host):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_CONGESTION, b"reno")


def unacknowledged(sock: socket.socket) -> int:
    if not IS_LINUX:
        return 0
    count: int = struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0]
    return count


def counts_unacknowledged(sock: socket.socket) -> bool:
    try:
        unacknowledged(sock)
    except OSError:
        return False
    return True


def is_silent(sock: socket.socket, seconds: float) -> bool:
    """Whether the kernel has been asking the peer's in vain for that long."""
    _, retransmits, probes, since_data, since_ack, _ = _info(sock)
    return min(since_data, since_ack) / 1000 >= seconds and (retransmits >= 1 or probes >= 2)


def shortest_round_trip(sock: socket.socket) -> float:
    """In seconds, or 0 if the system doesn't tell."""
    return _info(sock)[-1] / 1e6


def _info(sock: socket.socket) -> tuple[int, ...]:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) if IS_LINUX else b""
    return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))


class FinReceipt:
    """For a kernel that doesn't count unacknowledged bytes, as gVisor doesn't.

    A FIN is acknowledged only after every byte before it, and the socket's state shows when.
    """

    def __init__(self, sock: socket.socket, peer_timeout: float) -> None:
        self.is_asked_for = False
        self._answer: bool | None = None
        self._socket = sock
        milliseconds = int(min(peer_timeout, _LONGEST_KEEPALIVE) * 875)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_USER_TIMEOUT, milliseconds)

    def ask(self) -> None:
        """Nothing can be written after this."""
        if not self.is_asked_for:
            self.is_asked_for = True
            with contextlib.suppress(OSError):  # A reset, which the next read reports.
                self._socket.shutdown(socket.SHUT_WR)

    def answer(self) -> bool | None:
        """Whether the peer's host has every byte, once that is known."""
        if self.is_asked_for and self._answer is None:
            state = _info(self._socket)[0]
            if state in (_FIN_WAIT2, _TIME_WAIT, _CLOSE):
                self._answer = not self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return self._answer

    def fail(self) -> None:
        """The connection is over, so an answer that hasn't come won't."""
        self._answer = self._answer or False


class Watchdog:
    """Runs only while data is outstanding, so an idle connection costs nothing."""

    def __init__(
        self, sock: socket.socket, peer_timeout: float, on_silence: Callable[[str], None]
    ) -> None:
        self._socket = sock
        self._timeout = min(peer_timeout, _LONGEST_KEEPALIVE)
        self._on_silence = on_silence
        self._timer: Timer | None = None

    def start(self, reactor: Reactor) -> None:
        if self._timer is None and IS_LINUX:
            self._timer = reactor.call_later(self._timeout / 10, partial(self._check, reactor))

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def _check(self, reactor: Reactor) -> None:
        self._timer = None
        if not unacknowledged(self._socket):
            return
        if is_silent(self._socket, 0.8 * self._timeout):
            self._on_silence(SILENT_HOST)
        else:
            self.start(reactor)
