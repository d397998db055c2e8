"""The options of `listen` and `connect`."""

import math
import numbers
import os
import ssl as tls
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

# Beyond any real limit, and leaves room for sums in 64 bits.
MAX_SIZE = 2**60
# Event loops can't take an infinite delay.
_LONGEST_SECONDS = 1e8
_LONGEST_SPIN = 1.0
_LONGEST_HOST_NAME = 255
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class OptionArguments(TypedDict, total=False):
    token: str | bytes | None
    ssl: tls.SSLContext | None
    allow_pickle: bool
    max_message_size: int
    max_buffered: int
    connect_timeout: float
    close_timeout: float
    peer_timeout: float
    spin: float


class ListenArguments(OptionArguments, total=False):
    allow_anyone: bool


class ConnectArguments(OptionArguments, total=False):
    server_hostname: str | None
    retry_for: float


@dataclass(frozen=True)
class Options:
    token: bytes | None = field(default=None, repr=False)
    ssl: tls.SSLContext | None = None
    server_hostname: str | None = None
    allow_anyone: bool = False
    allow_pickle: bool = False
    max_message_size: int = 16 * 2**30
    max_buffered: int = 64 * 2**20
    connect_timeout: float = 10.0
    close_timeout: float = 30.0
    peer_timeout: float = 30.0
    spin: float = 50e-6
    retry_for: float = 0.0

    @property
    def authenticates(self) -> bool:
        """For a listener: whether a client has to prove who it is."""
        asks_for_certificate = self.ssl is not None and self.ssl.verify_mode == tls.CERT_REQUIRED
        return self.token is not None or asks_for_certificate


@dataclass(frozen=True)
class Peer:
    """What the other side said of itself."""

    max_message_size: int
    max_buffered: int
    allow_pickle: bool
    # What it can use, best first.
    transports: tuple[str, ...]
    # Those that both sides list.
    features: frozenset[str]


def parse_options(arguments: OptionArguments, *, is_listener: bool) -> Options:
    known = [option.name for option in fields(Options)]
    if is_listener:
        if "server_hostname" in arguments:
            raise TypeError("server_hostname is for connect: a listener's certificate names it")
        known.remove("server_hostname")
        known.remove("retry_for")
    elif "allow_anyone" in arguments:
        raise TypeError("allow_anyone is for listen: it says whom a listener serves")
    else:
        known.remove("allow_anyone")
    checked: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in known:
            raise TypeError(f"unknown option {name!r}: the options are {', '.join(known)}")
        if name == "token":
            checked[name] = _token(value)
        elif name == "ssl":
            checked[name] = _context(value, is_listener)
        elif name == "server_hostname":
            checked[name] = _server_hostname(value, arguments.get("ssl") is not None)
        elif name.startswith("allow_"):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            checked[name] = value
        elif name.startswith("max_"):
            checked[name] = _size(name, value)
        else:
            checked[name] = _seconds(name, value)
    return Options(**checked)


def allows_anyone_by_environment() -> bool:
    """For the programs that take no options in code. Raises ValueError."""
    typed = os.environ.get("MSGXFER_ALLOW_ANYONE", "")
    word = typed.strip().lower()
    if word not in (*_YES, *_NO):
        raise ValueError(f"MSGXFER_ALLOW_ANYONE must be 1 or 0, not {typed!r}")
    return word in _YES


def _token(value: object) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, (str, bytes)):
        raise TypeError(f"token must be str or bytes, not {type(value).__name__}")
    if not value.strip():
        raise ValueError("token is empty or blank: give a secret, or None for no authentication")
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _context(value: object, is_listener: bool) -> tls.SSLContext | None:
    if value is None:
        return None
    if not isinstance(value, tls.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext, not {type(value).__name__}")
    if is_listener and value.protocol == tls.PROTOCOL_TLS_CLIENT:
        raise ValueError("ssl is a client's context: make a listener's with Purpose.CLIENT_AUTH")
    if not is_listener and value.protocol == tls.PROTOCOL_TLS_SERVER:
        raise ValueError("ssl is a server's context: make a client's with Purpose.SERVER_AUTH")
    return value


def _server_hostname(value: object, has_context: bool) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"server_hostname must be a str, not {type(value).__name__}")
    if not has_context:
        raise ValueError("server_hostname is only meaningful with TLS: give ssl= too")
    if not value:
        # asyncio skips the check for this, so an unset variable would let in any certificate.
        raise ValueError(
            "server_hostname is empty: give a name, or None for the address's host; "
            "to check no name, set the context's check_hostname to False"
        )
    try:
        is_name = len(value.encode("idna")) <= _LONGEST_HOST_NAME and "\0" not in value
    except UnicodeError:
        is_name = False
    if not is_name:
        raise ValueError(f"server_hostname must be a host name or an IP address, not {value!r}")
    return value


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}")
    least = 0 if name == "max_buffered" else 1
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return min(int(value), MAX_SIZE)


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    seconds = float(value)
    if name == "spin":
        if not 0 <= seconds <= _LONGEST_SPIN:
            raise ValueError(f"spin must be from 0 to 1 second, such as 50e-6, not {value}")
    elif name == "retry_for":
        if not seconds >= 0:
            raise ValueError(f"retry_for must be 0 seconds or more, not {value}")
    elif math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value}")
    return min(seconds, _LONGEST_SECONDS)
