"""From a connected socket to an endpoint: TLS, the handshake, and the move to the best path."""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgxfer.connection import missing_core, shm_upgrade, ucx_upgrade
from msgxfer.connection.address import Address
from msgxfer.connection.handshake import (
    TLS_FIRST_BYTE,
    Conversation,
    greet_client,
    greet_listener,
    wait_for_socket,
)
from msgxfer.errors import AuthenticationError, ConnectError, ProtocolError, unavailable
from msgxfer.options import Options, Peer
from msgxfer.protocol.wire import StreamEnded
from msgxfer.runtime.face import Face
from msgxfer.system.reactor import Reactor
from msgxfer.transports import tcp
from msgxfer.transports.shm import stream as shm
from msgxfer.transports.sockets import SocketStream
from msgxfer.transports.stream import Stream
from msgxfer.transports.tls import TlsFailed, TlsStream
from msgxfer.transports.ucx import library as ucx_library

logger = logging.getLogger("msgxfer")

# The transport that stays on the first socket, whatever its kind.
_SOCKET = "socket"
_SHORTAGE_PAUSE_SECONDS = 0.05

AnyFace = TypeVar("AnyFace", bound=Face)


class NothingSaid(ConnectError):
    """The peer hung up without a byte, as port scans and health checks do."""


class NotOnThisHost(AuthenticationError):
    """A listener that authenticates nobody has turned away a peer from the network."""


def transports_for(address: Address, options: Options) -> list[str]:
    """What this side can use, best first. Raises ConnectError if that is nothing."""
    if address.scheme == "ucx":
        if options.ssl is not None:
            raise unavailable(
                "ucx:// can't be used with ssl=, since UCX doesn't encrypt: use tcp://"
            )
        ucx_library.require()
        return ["ucx"]
    if address.scheme in ("tcp", "unix"):
        return [_SOCKET]
    obstacle = shm.UNAVAILABLE
    if options.ssl is not None:
        obstacle = "it can't be used with ssl=, since it isn't encrypted"
    if address.scheme == "":
        return [_SOCKET] if obstacle else ["shm", _SOCKET]
    if obstacle:
        raise unavailable(f"shared memory can't be had: {obstacle}")
    return ["shm"]


async def establish(
    sock: socket.socket,
    address: Address,
    options: Options,
    face: type[AnyFace],
    *,
    is_listener: bool,
) -> AnyFace:
    """Takes over `sock`. Raises ConnectError or OSError, without naming the peer."""
    reactors: list[Reactor] = []
    undo = contextlib.ExitStack()

    def keep(reactor: Reactor) -> None:
        reactors.append(reactor)
        undo.callback(reactor.release_descriptors)

    async def admit() -> None:
        _check_origin(sock, address, options)
        # Once it is answered, the client takes the connection for made.
        keep(await _wait_for_reactor(face))

    with undo:
        undo.callback(sock.close)
        local, remote = address.of_end(sock.getsockname()), address.of_end(sock.getpeername())
        if not is_listener:
            keep(face._new_reactor())
        stream = await _open_stream(sock, address, options, is_listener)
        undo.callback(stream.close)
        talk = Conversation(sock, stream, face.stays_on_loop)
        best, peer = await _negotiate(talk, local, remote, options, admit if is_listener else None)
        undo.callback(best.close)
        endpoint = face(reactors[0], best, options, peer, str(local), str(remote))
        undo.pop_all()
    if best.name == "shm":
        stream.close()
    return endpoint


def _check_origin(sock: socket.socket, address: Address, options: Options) -> None:
    is_open_to_all = options.authenticates or options.allow_anyone
    if not (is_open_to_all or address.is_path or tcp.is_peer_on_this_host(sock)):
        raise NotOnThisHost(
            "the listener authenticates nobody, so it serves only its own host: give both sides "
            "a token (MSGXFER_TOKEN for ucp and bench), or on a network that you trust, give the "
            "listener allow_anyone=True (MSGXFER_ALLOW_ANYONE=1; for Dask, allow-anyone)"
        )


async def _wait_for_reactor(face: type[Face]) -> Reactor:
    while True:
        try:
            return face._new_reactor()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        await asyncio.sleep(_SHORTAGE_PAUSE_SECONDS)


async def _open_stream(
    sock: socket.socket, address: Address, options: Options, is_listener: bool
) -> SocketStream:
    if options.ssl is None:
        return SocketStream(sock, options.peer_timeout)
    if not is_listener:
        host = "localhost" if address.is_path else address.host
        return TlsStream(sock, options.peer_timeout, options.ssl, options.server_hostname or host)
    await wait_for_socket(sock, writing=False)
    if sock.recv(1, socket.MSG_PEEK) == TLS_FIRST_BYTE:
        return TlsStream(sock, options.peer_timeout, options.ssl, None)
    # It is refused in plain text, so that it can tell its user why.
    return SocketStream(sock, options.peer_timeout)


async def _negotiate(
    talk: Conversation,
    local: Address,
    remote: Address,
    options: Options,
    admit: Callable[[], Awaitable[None]] | None,
) -> tuple[Stream, Peer]:
    """Only a listener has `admit`."""
    is_listener = admit is not None
    try:
        ours = transports_for(local, options)
        await _secure(talk, options)
        features = missing_core.features(local, options)
        if admit is None:
            peer = await greet_listener(talk, options, ours, features)
        else:
            peer = await greet_client(talk, options, ours, features, admit)
        best, why = await _choose(talk, ours, peer, remote, is_listener)
        missing_core.warn_if_it_costs(local, remote, options, peer)
        why = why or _why_only(local, options)
        way = "accepted" if is_listener else "connected to"
        logger.debug("%s %s, over %s: %s", way, remote, best.name, why)
        return best, peer
    except TlsFailed as error:
        raise _explain_tls(error) from error
    except StreamEnded as error:
        kind = ConnectError if talk.has_heard else NothingSaid
        raise kind(f"it hung up during the handshake ({error})") from None
    except (ConnectError, ProtocolError) as error:
        if is_listener:
            await talk.refuse(error)
        if isinstance(error, ProtocolError):
            raise unavailable(str(error)) from None
        raise


async def _secure(talk: Conversation, options: Options) -> None:
    stream = talk.stream
    if isinstance(stream, TlsStream):
        while not stream.shake_hands():
            await talk.wait(True, stream.is_clogged)
    elif options.ssl is not None:
        await talk.hear()
        raise AuthenticationError("the listener requires TLS: give ssl= to both sides")


def _explain_tls(error: TlsFailed) -> ConnectError:
    cause = error.__cause__
    if isinstance(cause, ssl.SSLError) and cause.reason in (
        "WRONG_VERSION_NUMBER",
        "RECORD_LAYER_FAILURE",
    ):
        return AuthenticationError(f"it doesn't speak TLS: give ssl= to both sides ({error})")
    return AuthenticationError(f"{error}: check the certificates in both sides' ssl=")


async def _choose(
    talk: Conversation, ours: list[str], peer: Peer, remote: Address, is_listener: bool
) -> tuple[Stream, str]:
    """Also returns why, unless this side left no choice."""
    shared = [name for name in ours if name in peer.transports]
    if not shared:
        client, listener = (peer.transports, ours) if is_listener else (ours, peer.transports)
        advice = "use the same scheme on both sides, or a bare host:port"
        if remote.is_path:
            advice = "use shm:// on both sides, or unix:// on both"
        elif "ucx" in (*client, *listener):
            install = ucx_library.how_to_install()
            advice = f"use ucx:// on both sides or on neither; it needs ucxx ({install})"
        raise unavailable(
            f"the client needs {_spell(client, remote)}, "
            f"but the listener has only {_spell(listener, remote)}: {advice}"
        )
    if "ucx" in shared:
        return await ucx_upgrade.upgrade(talk, tcp.is_loopback(remote.host)), ""
    if "shm" not in shared:
        return talk.stream, "the peer doesn't offer shared memory" if "shm" in ours else ""
    try:
        rings = await shm_upgrade.upgrade(talk, remote, is_listener)
    except shm_upgrade.Declined as why:
        if _SOCKET not in shared:
            raise unavailable(f"shared memory can't be had: {why}") from None
        return talk.stream, f"shared memory can't be had: {why}"
    return rings, "both sides are on one host"


def _why_only(address: Address, options: Options) -> str:
    if address.scheme:
        return f"the address says {address.scheme}://"
    return "shared memory isn't encrypted" if options.ssl else str(shm.UNAVAILABLE)


def _spell(transports: list[str] | tuple[str, ...], address: Address) -> str:
    plain = "a Unix socket (unix://)" if address.is_path else "TCP (tcp://)"
    words = {"shm": "shared memory (shm://)", _SOCKET: plain, "ucx": "UCX (ucx://)"}
    return " or ".join(words[name] for name in words if name in transports) or "another transport"
