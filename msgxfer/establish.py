"""From a connected socket to an endpoint: TLS, the handshake, and the move to the best path."""

import socket
import ssl

from msgxfer.address import Address
from msgxfer.endpoint import Endpoint
from msgxfer.errors import AuthenticationError, ConnectError, ProtocolError
from msgxfer.handshake import TLS_FIRST_BYTE, Conversation, Peer, greet_client, greet_listener
from msgxfer.options import Options
from msgxfer.protocol.wire import StreamEnded
from msgxfer.transports import shm
from msgxfer.transports.shm_upgrade import upgrade_client, upgrade_listener
from msgxfer.transports.sockets import SocketStream, wait_for_socket
from msgxfer.transports.stream import Stream
from msgxfer.transports.tls import TlsFailed, TlsStream

# The transport that stays on the first socket, whatever its kind.
_SOCKET = "socket"


class NothingSaid(ConnectError):
    """The peer hung up without a byte, as port scans and health checks do."""


def transports_for(address: Address, options: Options) -> list[str]:
    """What this side can use, best first. Raises ConnectError if that is nothing."""
    if address.scheme == "ucx":
        raise ConnectError("this release of msgxfer has no UCX transport")
    if address.scheme in ("tcp", "unix"):
        return [_SOCKET]
    obstacle = shm.UNAVAILABLE
    if options.ssl is not None:
        obstacle = "it can't be used with ssl=, since it isn't encrypted"
    if address.scheme == "":
        return [_SOCKET] if obstacle else ["shm", _SOCKET]
    if obstacle:
        raise ConnectError(f"shared memory can't be had: {obstacle}")
    return ["shm"]


async def establish(
    sock: socket.socket, address: Address, options: Options, *, is_listener: bool
) -> Endpoint:
    """Takes over `sock`. Raises ConnectError or OSError, without naming the peer."""
    stream: SocketStream | None = None
    best: Stream | None = None
    try:
        local = Address.of_socket(address.scheme, sock.getsockname())
        remote = Address.of_socket(address.scheme, sock.getpeername())
        stream = await _open_stream(sock, address, options, is_listener)
        best, peer = await _negotiate(Conversation(stream), address, options, is_listener)
        if address.scheme == "unix":
            # A client's socket has no name, so both ends go by the listener's.
            local = remote = address
        return Endpoint(best, options, peer, str(local), str(remote))
    except BaseException:
        if best is not None:
            best.close()
        best = None
        raise
    finally:
        if best is None or best is not stream:
            (stream or sock).close()


async def _open_stream(
    sock: socket.socket, address: Address, options: Options, is_listener: bool
) -> SocketStream:
    if options.ssl is None:
        return SocketStream(sock, options.peer_timeout)
    if not is_listener:
        host = "localhost" if address.scheme == "unix" else address.host
        return TlsStream(sock, options.peer_timeout, options.ssl, host)
    await wait_for_socket(sock, writing=False)
    if sock.recv(1, socket.MSG_PEEK) == TLS_FIRST_BYTE:
        return TlsStream(sock, options.peer_timeout, options.ssl, None)
    # It is refused in plain text, so that it can tell its user why.
    return SocketStream(sock, options.peer_timeout)


async def _negotiate(
    talk: Conversation, address: Address, options: Options, is_listener: bool
) -> tuple[Stream, Peer]:
    ours = transports_for(address, options)
    try:
        await _secure(talk, options)
        peer = await (greet_client if is_listener else greet_listener)(talk, options, ours)
        return await _choose(talk, ours, peer, is_listener), peer
    except TlsFailed as error:
        raise _explain_tls(error) from error
    except StreamEnded as error:
        kind = ConnectError if talk.has_heard or not is_listener else NothingSaid
        raise kind(f"it hung up during the handshake ({error})") from None
    except (ConnectError, ProtocolError) as error:
        if is_listener:
            await talk.refuse(error)
        if isinstance(error, ProtocolError):
            raise ConnectError(str(error)) from None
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


async def _choose(talk: Conversation, ours: list[str], peer: Peer, is_listener: bool) -> Stream:
    shared = [name for name in ours if name in peer.transports]
    if not shared:
        client, listener = (peer.transports, ours) if is_listener else (ours, peer.transports)
        raise ConnectError(
            f"the client needs {_spell(client)}, but the listener has only {_spell(listener)}: "
            "use the same scheme on both sides, or a bare host:port"
        )
    if "shm" in shared:
        stream = await (upgrade_listener if is_listener else upgrade_client)(talk)
        if not isinstance(stream, str):
            return stream
        if _SOCKET not in shared:
            raise ConnectError(f"shared memory can't be had: {stream}")
    return talk.stream


def _spell(transports: list[str] | tuple[str, ...]) -> str:
    words = {"shm": "shared memory (shm://)", _SOCKET: "TCP (tcp://)", "ucx": "UCX (ucx://)"}
    return " or ".join(words[name] for name in words if name in transports) or "another transport"
