"""From a connected socket to an endpoint: TLS, the handshake, and the move to the best path."""

import asyncio
import logging
import socket
import ssl
from typing import TypeVar

from msgxfer.connection import ucx_upgrade
from msgxfer.connection.address import Address
from msgxfer.connection.handshake import TLS_FIRST_BYTE, Conversation, greet_client, greet_listener
from msgxfer.connection.shm_upgrade import Declined, upgrade_client, upgrade_listener
from msgxfer.errors import AuthenticationError, ConnectError, ProtocolError, unavailable
from msgxfer.options import Options, Peer
from msgxfer.protocol.wire import StreamEnded
from msgxfer.runtime.face import Face
from msgxfer.transports import tcp
from msgxfer.transports.shm import stream as shm
from msgxfer.transports.sockets import SocketStream
from msgxfer.transports.stream import Stream
from msgxfer.transports.tls import TlsFailed, TlsStream
from msgxfer.transports.ucx import library as ucx_library

logger = logging.getLogger("msgxfer")

# The transport that stays on the first socket, whatever its kind.
_SOCKET = "socket"

AnyFace = TypeVar("AnyFace", bound=Face)


class NothingSaid(ConnectError):
    """The peer hung up without a byte, as port scans and health checks do."""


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
    stream: SocketStream | None = None
    best: Stream | None = None
    try:
        local = Address.of_socket(address.scheme, sock.getsockname())
        remote = Address.of_socket(address.scheme, sock.getpeername())
        stream = await _open_stream(sock, address, options, is_listener)
        talk = Conversation(stream, face.stays_on_loop)
        best, peer = await _negotiate(talk, address, remote, options, is_listener)
        if address.scheme == "unix":
            # A client's socket has no name, so both ends go by the listener's.
            local = remote = address
        return face(best, options, peer, str(local), str(remote))
    except BaseException:
        if best is not None:
            best.close()
        best = None
        raise
    finally:
        if best is None or best.name == "shm":
            (stream or sock).close()


async def wait_for_socket(sock: socket.socket, *, writing: bool) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    descriptor = sock.fileno()
    (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


async def _open_stream(
    sock: socket.socket, address: Address, options: Options, is_listener: bool
) -> SocketStream:
    if options.ssl is None:
        return SocketStream(sock, options.peer_timeout)
    if not is_listener:
        host = "localhost" if address.scheme == "unix" else address.host
        return TlsStream(sock, options.peer_timeout, options.ssl, options.server_hostname or host)
    await wait_for_socket(sock, writing=False)
    if sock.recv(1, socket.MSG_PEEK) == TLS_FIRST_BYTE:
        return TlsStream(sock, options.peer_timeout, options.ssl, None)
    # It is refused in plain text, so that it can tell its user why.
    return SocketStream(sock, options.peer_timeout)


async def _negotiate(
    talk: Conversation, address: Address, remote: Address, options: Options, is_listener: bool
) -> tuple[Stream, Peer]:
    try:
        ours = transports_for(address, options)
        await _secure(talk, options)
        peer = await (greet_client if is_listener else greet_listener)(talk, options, ours)
        best, why = await _choose(talk, ours, peer, remote, is_listener)
        why = why or _why_only(address, options)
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
        if "ucx" in (*client, *listener):
            install = ucx_library.how_to_install()
            advice = f"use ucx:// on both sides or on neither; it needs ucxx ({install})"
        raise unavailable(
            f"the client needs {_spell(client)}, but the listener has only {_spell(listener)}: "
            + advice
        )
    if "ucx" in shared:
        return await ucx_upgrade.upgrade(talk, tcp.is_loopback(remote.host)), ""
    if "shm" not in shared:
        return talk.stream, "the peer doesn't offer shared memory" if "shm" in ours else ""
    try:
        rings = await (upgrade_listener if is_listener else upgrade_client)(talk)
    except Declined as why:
        if _SOCKET not in shared:
            raise unavailable(f"shared memory can't be had: {why}") from None
        return talk.stream, f"shared memory can't be had: {why}"
    return rings, "both sides are on one host"


def _why_only(address: Address, options: Options) -> str:
    if address.scheme:
        return f"the address says {address.scheme}://"
    return "shared memory isn't encrypted" if options.ssl else str(shm.UNAVAILABLE)


def _spell(transports: list[str] | tuple[str, ...]) -> str:
    words = {"shm": "shared memory (shm://)", _SOCKET: "TCP (tcp://)", "ucx": "UCX (ucx://)"}
    return " or ".join(words[name] for name in words if name in transports) or "another transport"
