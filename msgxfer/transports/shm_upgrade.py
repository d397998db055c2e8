"""Moving a connection from its first socket to shared memory.

The client listens on a random abstract Unix address, which only a process on the same host and in
the same network namespace can reach. The listener connects to it and passes the memory, with a
secret that it learnt in the handshake. Whoever else connects there gets nothing.
"""

import contextlib
import hmac
import os
import secrets
import socket

from msgxfer import forks
from msgxfer.errors import ProtocolError, describe_os_error, quote_peer
from msgxfer.handshake import Conversation, field
from msgxfer.transports.shm import RingStream, create_memory

_NAME_BYTES = 16
_SECRET_BYTES = 32
_BACKLOG = 64
_ELSEWHERE = "the peer is on another host, or in another network namespace"


async def upgrade_client(talk: Conversation) -> RingStream | str:
    """Return the new stream, or why there is none."""
    name, secret = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_SECRET_BYTES)
    with contextlib.ExitStack() as undo:
        with _unix_socket() as door:
            door.bind(_abstract_address(name))
            door.listen(_BACKLOG)
            await talk.say({"name": name, "secret": secret})
            answer = await talk.hear()
            if not field(answer, "ok", bool):
                return quote_peer(field(answer, "why", str)).strip("'")
            stream = _collect(door, secret)
        if stream is not None:
            undo.callback(stream.close)
        await talk.say({"ok": stream is not None})
        undo.pop_all()
    return stream or "the listener's memory didn't arrive"


async def upgrade_listener(talk: Conversation) -> RingStream | str:
    request = await talk.hear()
    name, secret = field(request, "name", bytes), field(request, "secret", bytes)
    if (len(name), len(secret)) != (_NAME_BYTES, _SECRET_BYTES):
        raise ProtocolError("its request for shared memory is malformed")
    try:
        stream = _deliver(name, secret)
    except OSError as error:
        why = _ELSEWHERE if isinstance(error, ConnectionRefusedError) else describe_os_error(error)
        await talk.say({"ok": False, "why": why})
        return why
    with contextlib.ExitStack() as undo:
        undo.callback(stream.close)
        await talk.say({"ok": True})
        if not field(await talk.hear(), "ok", bool):
            return "the client couldn't take the memory"
        undo.pop_all()
    return stream


def _unix_socket() -> socket.socket:
    return forks.private(socket.socket(socket.AF_UNIX))


def _abstract_address(name: bytes) -> str:
    return f"\0msgxfer-{name.hex()}"


def _deliver(name: bytes, secret: bytes) -> RingStream:
    with contextlib.ExitStack() as undo:
        doorbell = undo.enter_context(_unix_socket())
        doorbell.connect(_abstract_address(name))
        memory = create_memory()
        try:
            socket.send_fds(doorbell, [secret], [memory], socket.MSG_NOSIGNAL)
            stream = RingStream(doorbell, memory, is_listener=True)
        finally:
            os.close(memory)
        undo.pop_all()
    return stream


def _collect(door: socket.socket, secret: bytes) -> RingStream | None:
    """Find the listener among those that have connected. It has already sent the memory."""
    for _ in range(_BACKLOG + 1):
        try:
            caller = forks.private(door.accept()[0])
        except BlockingIOError:
            break
        with contextlib.ExitStack() as undo:
            undo.enter_context(caller)
            stream = _take_memory(caller, secret)
            if stream is not None:
                undo.pop_all()
                return stream
    return None


def _take_memory(caller: socket.socket, secret: bytes) -> RingStream | None:
    try:
        claimed, descriptors, _, _ = socket.recv_fds(caller, _SECRET_BYTES, 1)
    except (BlockingIOError, ConnectionError):
        return None
    try:
        if len(descriptors) == 1 and hmac.compare_digest(claimed, secret):
            return RingStream(caller, descriptors[0], is_listener=False)
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
