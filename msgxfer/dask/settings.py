"""msgxfer's addresses and options, from Dask's addresses, configuration and `Security`."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm.addressing import unparse_host_port
from distributed.utils import ensure_ip, get_ip

_SECTION = "distributed.comm.msgxfer"
_TOKEN_VARIABLE = "DASK_DISTRIBUTED__COMM__MSGXFER__TOKEN"
_TRANSPORTS = ("auto", "shm", "tcp")


def _token(value: object) -> object:
    # Dask reads the digits of an environment variable as a number.
    if type(value) is not int:
        return value
    typed = os.environ.get(_TOKEN_VARIABLE, "").strip()
    is_respelled = typed != str(value) and dask.config.interpret_value(typed) == value  # 0x1f2e
    return value if is_respelled else str(value)


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("it must be true or false")
    return bool(value)


def _transport(value: object) -> object:
    if value not in _TRANSPORTS:
        raise ValueError(f"it must be one of {', '.join(_TRANSPORTS)}")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "transport": _transport,
    "token": _token,
    "allow-anyone": _flag,
    "max-message-size": parse_bytes,
    "max-buffered": parse_bytes,
    "connect-timeout": parse_timedelta,
    "close-timeout": parse_timedelta,
    "peer-timeout": parse_timedelta,
    "spin": parse_timedelta,
}


@dataclass(frozen=True)
class Scheme:
    """One of Dask's schemes, and the transport that it insists on, if any."""

    prefix: str
    transport: str | None

    def dask_address(self, address: str) -> str:
        return self.prefix + address.rpartition("://")[2]


class Settings:
    """How to listen or connect, given the keyword arguments that Dask passes for that."""

    def __init__(self, scheme: Scheme, loc: str, arguments: Mapping[str, Any]) -> None:
        if loc.startswith("/"):
            raise ValueError(
                f"{scheme.prefix + loc!r} is a path, but Dask needs a host and a port: "
                "containers get shared memory by sharing a network namespace"
            )
        context = arguments.get("ssl_context")
        if context is None and arguments.get("require_encryption"):
            raise RuntimeError(
                f"encryption required by Dask configuration, but {scheme.prefix + loc!r} has no "
                "certificate: give Security a CA file, and a certificate and key for this role"
            )
        configured = _read_configuration()
        transport = configured.pop("transport", "auto")
        self.allow_anyone: bool = configured.pop("allow_anyone", False)
        self._transport = scheme.transport or transport
        self.options: dict[str, Any] = {
            # Dask limits neither the size of a message nor the time that a handshake takes.
            "max_message_size": sys.maxsize,
            "connect_timeout": math.inf,
            "peer_timeout": parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")),
            "ssl": context,
            **configured,
        }

    def address(self, host: str, port: int) -> str:
        location = unparse_host_port(host, port)
        return location if self._transport == "auto" else f"{self._transport}://{location}"


def host_facing(peer_host: str) -> str:
    """This machine's address on the route to a host."""
    return str(get_ip(ensure_ip(peer_host)))  # type: ignore[no-untyped-call]


def _read_configuration() -> dict[str, Any]:
    options = {}
    for key, value in (dask.config.get(_SECTION, None) or {}).items():
        parse = _PARSERS.get(key.replace("_", "-"))
        if parse is None:
            raise ValueError(f"{_SECTION}.{key} is unknown: the keys are {', '.join(_PARSERS)}")
        if key == "token" and value is None and _TOKEN_VARIABLE in os.environ:
            # A script that formats a missing secret must not get a cluster without one.
            raise ValueError(
                f"{_TOKEN_VARIABLE} is {os.environ[_TOKEN_VARIABLE]!r}, which Dask reads as no "
                "value: give a secret, or unset the variable"
            )
        if key == "token" and value is not None and not isinstance(_token(value), str | bytes):
            # Unlike the other values, this one stays out of the logs.
            raise ValueError(
                f"{_SECTION}.token was read as {type(value).__name__}, not text: put it in quotes, "
                "which in an environment variable must be part of the value"
            )
        if value is not None:
            try:
                options[key.replace("-", "_")] = parse(value)
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise ValueError(f"{_SECTION}.{key} can't be {value!r}: {error}") from None
    return options
