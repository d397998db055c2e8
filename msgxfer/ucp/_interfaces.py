"""The addresses of this machine's network interfaces."""

import contextlib
import errno
import fcntl
import os
import socket
import struct

INTERFACE_VARIABLE = "UCXPY_IFNAME"

_SIOCGIFADDR = 0x8915
# `struct ifreq`: the name, then a `sockaddr_in`, whose family and port come before its address.
_REQUEST = struct.Struct("16s4x4s16x")
_PREFERRED = ("ib", "eth", "en")


def get_address(ifname: str | None = None) -> str:
    """Return the IPv4 address of an interface. Raises OSError if it has none.

    The default is `UCXPY_IFNAME`, or else InfiniBand, Ethernet, any other or loopback.
    """
    if ifname := ifname or os.environ.get(INTERFACE_VARIABLE):
        return _address_of(ifname)
    for name in sorted(_names(), key=_rank):
        with contextlib.suppress(OSError):
            return _address_of(name)
    raise OSError(errno.EADDRNOTAVAIL, "no network interface has an IPv4 address")


def _names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _rank(name: str) -> tuple[bool, list[bool], str]:
    return name == "lo", [not name.startswith(prefix) for prefix in _PREFERRED], name


def _address_of(name: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        try:
            reply = fcntl.ioctl(sock, _SIOCGIFADDR, _REQUEST.pack(os.fsencode(name), b""))
        except OSError as error:
            raise OSError(
                error.errno,
                f"the interface {name!r} has no IPv4 address ({error.strerror}): "
                f"give ifname or {INTERFACE_VARIABLE} as one of {', '.join(_names())}",
            ) from None
    return socket.inet_ntoa(_REQUEST.unpack(reply)[1])
