"""The opening exchange: version, limits, token, and the choice of transport."""

import array
import asyncio
import errno
import hashlib
import hmac
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgpack

from msgxfer.errors import AuthenticationError, ConnectError, ProtocolError, quote_peer, unavailable
from msgxfer.options import MAX_SIZE, Options, Peer
from msgxfer.protocol.wire import READ_LIMIT
from msgxfer.runtime.asyncio_reactor import running_reactor
from msgxfer.transports.shm import stream as shm
from msgxfer.transports.sockets import SocketStream

MAGIC = b"MSGXFER\x00"
WIRE_VERSION = 3
TLS_FIRST_BYTE = b"\x16"

# After the magic: the wire version, and the length of the msgpack map that follows.
_NOTE = struct.Struct("<HH")
_NONCE_BYTES = 32

_T = TypeVar("_T")


class Conversation:
    """Sends and receives the handshake's notes, each a small msgpack map."""

    def __init__(self, sock: socket.socket, stream: SocketStream, stays_on_loop: bool) -> None:
        self.socket = sock
        self.stream = stream
        self.stays_on_loop = stays_on_loop
        self.has_heard = False
        # Off where what follows the last note is for another reader of the socket.
        self.reads_ahead = True
        self.transcript = hashlib.sha256()
        self._ready = asyncio.Event()
        self.reactor = running_reactor()
        stream.attach(self.reactor, self.wake)

    def wake(self) -> None:
        self._ready.set()

    async def wait(self, reading: bool, writing: bool) -> None:
        self._ready.clear()
        if self.stream.arm(reading, writing):
            await self._ready.wait()
            self.stream.arm(False, False)

    async def say(self, note: dict[str, Any], descriptor: int | None = None) -> None:
        """Raises OSError, with nothing said, if the descriptor can't go with the note."""
        body: bytes = msgpack.packb(note)
        data = MAGIC + _NOTE.pack(WIRE_VERSION, len(body)) + body
        if descriptor is not None:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])
            data = data[self.socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL) :]
        self.transcript.update(body)
        while data and not self.stream.is_broken:
            data = data[self.stream.write([data]) :]
            if data and not self.stream.is_broken:
                await self.wait(False, True)

    async def hear(self) -> dict[str, Any]:
        """Return the next note. Raises what the peer's refusal says, if that is what comes."""
        await self._read_magic()
        version, size = _NOTE.unpack(await self._read(_NOTE.size))
        if version != WIRE_VERSION:
            raise unavailable(
                f"it speaks wire version {version} and this side version {WIRE_VERSION}: "
                "upgrade both ends to the same release of msgxfer"
            )
        body = await self._read(size)
        self.transcript.update(body)
        try:
            note = msgpack.unpackb(body, max_array_len=64, max_map_len=64)
        except (ValueError, TypeError):
            note = None
        if not isinstance(note, dict):
            raise ProtocolError("its handshake is not a msgpack map")
        if "refused" in note:
            raise _refusal(note)
        return note

    async def refuse(self, error: Exception) -> None:
        note = {"refused": str(error), "authentication": isinstance(error, AuthenticationError)}
        if isinstance(error, ConnectError) and error.errno == errno.EPROTONOSUPPORT:
            note["unavailable"] = True
        await self.say(note)

    async def _read_magic(self) -> None:
        # Byte by byte, so that even the shortest junk is dropped at once.
        heard = b""
        while heard != MAGIC:
            heard += await self._read(1)
            self.has_heard = True
            if heard == TLS_FIRST_BYTE:
                raise AuthenticationError("only one side uses TLS: give ssl= to both")
            if not MAGIC.startswith(heard):
                while len(heard) < 24 and self.stream.has_read_ahead:
                    heard += await self._read(1)
                raise ProtocolError(f"it doesn't speak msgxfer: it sent {quote_peer(heard)}")

    async def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            piece = self._read_piece(min(count - len(data), READ_LIMIT))
            if piece is None:
                await self.wait(True, False)
            else:
                data += piece
        return data

    def _read_piece(self, most: int) -> bytes | None:
        if self.reads_ahead:
            return self.stream.read(most)
        place = memoryview(bytearray(most))
        return bytes(place[: self.stream.read_into(place, 0, most)]) or None


async def wait_for_socket(sock: socket.socket, *, writing: bool) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    descriptor = sock.fileno()
    (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


def field(note: dict[str, Any], name: str, kind: type[_T]) -> _T:
    value = note.get(name)
    if type(value) is not kind:
        raise ProtocolError(f"its handshake has no valid {name!r}")
    return value


def _refusal(note: dict[str, Any]) -> ConnectError:
    reason = f"it refused, saying {quote_peer(field(note, 'refused', str), 400)}"
    if note.get("authentication") is True:
        return AuthenticationError(reason)
    return unavailable(reason) if note.get("unavailable") is True else ConnectError(reason)


async def greet_listener(
    talk: Conversation, options: Options, transports: list[str], more_features: list[str]
) -> Peer:
    features = shm.features() + more_features
    await talk.say(_hello(options, transports, features))
    peer = _parse_hello(await talk.hear(), options, features)
    if options.token is not None:
        ours, theirs = _proofs(talk, options.token)
        await talk.say({"proof": ours})
        _check_proof(await talk.hear(), theirs)
    return peer


async def greet_client(
    talk: Conversation,
    options: Options,
    transports: list[str],
    more_features: list[str],
    admit: Callable[[], Awaitable[None]],
) -> Peer:
    """`admit` may keep the client waiting, or raise a refusal."""
    features = shm.features() + more_features
    peer = _parse_hello(await talk.hear(), options, features)
    await admit()
    await talk.say(_hello(options, transports, features))
    if options.token is not None:
        # The client goes first, so that a stranger gets nothing to guess the token against.
        theirs, ours = _proofs(talk, options.token)
        _check_proof(await talk.hear(), theirs)
        await talk.say({"proof": ours})
    return peer


def _hello(options: Options, transports: list[str], features: list[str]) -> dict[str, Any]:
    return {
        "max_message_size": options.max_message_size,
        "max_buffered": options.max_buffered,
        "allow_pickle": options.allow_pickle,
        "transports": transports,
        "features": features,
        "challenge": None if options.token is None else secrets.token_bytes(_NONCE_BYTES),
    }


def _parse_hello(note: dict[str, Any], options: Options, features: list[str]) -> Peer:
    has_token = note.get("challenge") is not None
    if has_token != (options.token is not None):
        raise AuthenticationError("only one side has a token: give the same token= to both")
    if has_token and len(field(note, "challenge", bytes)) != _NONCE_BYTES:
        raise ProtocolError("its handshake has a challenge of the wrong length")
    limits = field(note, "max_message_size", int), field(note, "max_buffered", int)
    if not all(0 <= limit <= MAX_SIZE for limit in limits):
        raise ProtocolError("its handshake has impossible limits")
    transports = tuple(name for name in field(note, "transports", list) if isinstance(name, str))
    listed = note.get("features")
    common = frozenset(name for name in features if type(listed) is list and name in listed)
    return Peer(*limits, field(note, "allow_pickle", bool), transports, common)


def _proofs(talk: Conversation, token: bytes) -> tuple[bytes, bytes]:
    """The client's proof and the listener's. Both cover both challenges."""
    hellos = talk.transcript.digest()
    # HMAC pads a short key with zeros, which would make some different tokens equal.
    key = hashlib.sha256(token).digest()
    return (
        hmac.digest(key, b"client" + hellos, "sha256"),
        hmac.digest(key, b"listener" + hellos, "sha256"),
    )


def _check_proof(note: dict[str, Any], expected: bytes) -> None:
    if not hmac.compare_digest(field(note, "proof", bytes), expected):
        raise AuthenticationError("the tokens differ: give the same token= to both sides")
