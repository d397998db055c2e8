"""Parsing and printing addresses."""

import encodings.idna  # noqa: F401  Its lazy import would fail when descriptors have run out.
import ipaddress
import os
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgxfer.errors import AddressError

AddressLike: TypeAlias = str | tuple[str, int]
EVERY_HOST = "*"

_NETWORK_SCHEMES = ("tcp", "shm", "ucx")
_FORMS = (
    "use host:port, tcp://host:port, shm://host:port, ucx://host:port, shm:///path or unix:///path"
)
_HOST_NAME = re.compile(r"[^\s/\\\[\]@:?#%\x00]+")
_LIKE_A_PATH = re.compile(r"[^:]*/")
_MAX_UNIX_PATH_BYTES = 107


@dataclass(frozen=True)
class Address:
    """`scheme` is empty for a bare `host:port`. For a Unix socket, `host` is the path."""

    scheme: str
    host: str
    port: int = 0

    @property
    def is_path(self) -> bool:
        """Whether the two sides meet at a Unix socket."""
        return self.host.startswith("/")

    def __str__(self) -> str:
        if self.is_path:
            return f"{self.scheme}://{self.host}"
        prefix = f"{self.scheme}://" if self.scheme else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{prefix}{host}:{self.port}"

    def of_end(self, name: Any) -> "Address":
        """One end of a connection to this address, from `getsockname` or `getpeername`."""
        # A Unix client's socket has no name, so both ends go by the listener's.
        return self if self.is_path else Address(self.scheme, name[0], name[1])


def parse_address(given: object) -> Address:
    text = given
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str):
        text = str(Address("", given[0].strip("[]"), given[1]))
    if not isinstance(text, str):
        kind = type(given).__name__
        raise AddressError(f"an address is a str or (host, port), not this {kind}: {_FORMS}")
    try:
        scheme, separator, rest = text.lstrip().partition("://")
        if not separator:
            return Address("", *_host_and_port(text.strip()))
        scheme = scheme.lower()
        if scheme == "unix" or (scheme == "shm" and _LIKE_A_PATH.match(rest)):
            return Address(scheme, _path(scheme, rest.rstrip("\r\n")))
        if scheme in _NETWORK_SCHEMES:
            return Address(scheme, *_host_and_port(rest.rstrip()))
        if scheme in ("tls", "ssl"):
            raise ValueError("TLS has no scheme of its own: use host:port, with the ssl= option")
        raise ValueError(f"the scheme {scheme!r} is unknown: {_FORMS}")
    except ValueError as error:
        raise AddressError(f"bad address {given!r}: {error}") from None


def _path(scheme: str, path: str) -> str:
    if not path.startswith("/") or path.endswith("/") or "\0" in path:
        raise ValueError(f"it needs the absolute path of a file, as in {scheme}:///run/app.sock")
    if len(os.fsencode(path)) > _MAX_UNIX_PATH_BYTES:
        raise ValueError(f"the path is too long: a socket's takes {_MAX_UNIX_PATH_BYTES} bytes")
    return path


def _host_and_port(text: str) -> tuple[str, int]:
    text = text.removesuffix("/")  # As a URL is often written.
    host, separator, port = text.rpartition(":")
    if not separator or not port or text.endswith("]"):
        raise ValueError(f"the port is missing: {_FORMS}")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError(f"the port must be a number from 0 to 65535, not {port!r}")
    return _host(host), int(port)


def _host(host: str) -> str:
    if host.startswith("[") and host.endswith("]"):
        try:
            ipaddress.IPv6Address(host[1:-1])
        except ValueError:
            raise ValueError(f"the host {host} is not an IPv6 address") from None
        return host[1:-1]
    if not host:
        raise ValueError("the host is missing: 127.0.0.1 is this machine, * all interfaces")
    if ":" in host:
        raise ValueError("an IPv6 host goes in brackets, as in [::1]:5000")
    try:
        is_valid = _HOST_NAME.fullmatch(host) and host.encode("idna")
    except UnicodeError:
        is_valid = None
    if not is_valid:
        raise ValueError(f"{host!r} is not a valid host name")
    return host
