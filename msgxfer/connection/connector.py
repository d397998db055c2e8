"""Connecting to a listener."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Coroutine, Generator
from time import monotonic
from typing import Any, Unpack

from msgxfer.connection.address import EVERY_HOST, Address, AddressLike, parse_address
from msgxfer.connection.establish import AnyFace, NothingSaid, establish, transports_for
from msgxfer.connection.handshake import wait_for_socket
from msgxfer.endpoint import Endpoint
from msgxfer.errors import AddressError, ConnectError, describe_os_error
from msgxfer.options import ConnectArguments, Options, parse_options
from msgxfer.system import forks
from msgxfer.transports import tcp

logger = logging.getLogger("msgxfer")

_FULL_BACKLOG_RETRY_SECONDS = 0.01
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
_NOBODY_THERE = (
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.ENOENT,
)


class Connecting(Coroutine[Any, Any, Endpoint]):
    """What `connect` returns: a coroutine that also works with `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Endpoint]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, Endpoint]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._coroutine.throw(*arguments)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Endpoint:
        self._endpoint = await self._coroutine
        return self._endpoint

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self._endpoint.__aexit__(kind, *details)


def connect(address: AddressLike, **options: Unpack[ConnectArguments]) -> Connecting:
    """Connect to a listener. Await the result, give it to `create_task`, or use `async with`.

    Leaving the block normally closes the endpoint, and leaving it by an exception aborts it.
    """
    return Connecting(dial(*parse_arguments(address, options), Endpoint))


def parse_arguments(address: AddressLike, options: ConnectArguments) -> tuple[Address, Options]:
    parsed = parse_address(address)
    if not parsed.is_path and parsed.port == 0:
        raise AddressError(f"bad address {address!r}: port 0 is for listen; use listener.address")
    if parsed.host == EVERY_HOST:
        raise AddressError(f"bad address {address!r}: * is for listen; name the listener's host")
    return parsed, parse_options(options, is_listener=False)


async def dial(address: Address, options: Options, face: type[AnyFace]) -> AnyFace:
    deadline, pause = monotonic() + options.retry_for, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await _dial_once(address, options, face)
        except ConnectError as error:
            if not (options.retry_for and _may_pass(error)):
                raise
            if monotonic() >= deadline:
                error.args = (f"{error}; tried for {options.retry_for:g} s (retry_for)",)
                raise
            logger.debug("%s; trying again", error)
        await asyncio.sleep(min(pause, deadline - monotonic()))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _may_pass(error: ConnectError) -> bool:
    # A proxy with nothing behind it yet accepts, and hangs up.
    causes = NothingSaid, TimeoutError, socket.gaierror
    return error.errno in _NOBODY_THERE or isinstance(error.__context__, causes)


async def _dial_once(address: Address, options: Options, face: type[AnyFace]) -> AnyFace:
    logger.debug("connecting to %s", address)
    failure = f"can't connect to {address}"
    deadline = asyncio.timeout(options.connect_timeout)
    stage = "its host didn't answer"
    try:
        transports_for(address, options)
        async with deadline:
            sock = await _open_socket(address, options)
            stage = "it didn't finish the handshake (is it msgxfer, and is its event loop running?)"
            return await establish(sock, address, options, face, is_listener=False)
    except ConnectError as error:
        kind = ConnectError if isinstance(error, NothingSaid) else type(error)
        named = kind(f"{failure}: {error}")
        named.errno = error.errno
        raise named from error.__cause__
    except OSError as error:
        if deadline.expired():
            seconds = options.connect_timeout
            raise ConnectError(
                f"{failure}: timed out after {seconds:g} s (connect_timeout): {stage}"
            ) from None
        refusal = ConnectError(f"{failure}: {_explain(error)}")
        refusal.errno = error.errno
        raise refusal from error


def _explain(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return f"the host name can't be resolved ({error.strerror})"
    if error.errno in (errno.ECONNREFUSED, errno.ENOENT):
        return f"nobody is listening there ({error.strerror}); start the listener, or use retry_for"
    return describe_os_error(error)


async def _open_socket(address: Address, options: Options) -> socket.socket:
    if address.is_path:
        return await _connect_socket(socket.AF_UNIX, address.host, options)
    try:
        found = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    errors = []
    for index, (family, _, _, _, target) in enumerate(found):
        # An address that swallows packets must leave time for the ones after it.
        is_last = index == len(found) - 1
        try:
            async with asyncio.timeout(None if is_last else options.connect_timeout / len(found)):
                return await _connect_socket(family, target, options)
        except OSError as error:
            errors.append(error)
    raise next((error for error in errors if error.errno == errno.ECONNREFUSED), errors[-1])


async def _connect_socket(family: int, target: Any, options: Options) -> socket.socket:
    sock = forks.private(socket.socket(family))
    try:
        if family != socket.AF_UNIX:
            tcp.tune(sock, target[0], options.peer_timeout)
        code = sock.connect_ex(target)
        # A Unix socket with a full backlog offers nothing to wait on.
        while code == errno.EAGAIN:
            await asyncio.sleep(_FULL_BACKLOG_RETRY_SECONDS)
            code = sock.connect_ex(target)
        if code == errno.EINPROGRESS:
            await wait_for_socket(sock, writing=True)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock
