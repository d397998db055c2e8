"""Moving a connection from its first socket to shared memory.

A Unix socket carries the memory itself, and then stays as the doorbell.

TCP can't, so the client listens at a door: a random abstract Unix address, which only a process on
the same host and in the same network namespace can reach. The listener connects to it and passes
the memory, with a secret that it learnt in the handshake. Whoever else connects there gets nothing.
"""

import contextlib
import errno
import hmac
import os
import secrets
import socket
from typing import Any

from msgxfer.connection.address import Address
from msgxfer.connection.handshake import Conversation, field, wait_for_socket
from msgxfer.errors import ProtocolError, describe_os_error, quote_peer
from msgxfer.system import forks
from msgxfer.transports.shm.doorbell import peek_descriptors
from msgxfer.transports.shm.stream import RingStream, create_memory

_NAME_BYTES = 16
_SECRET_BYTES = 32
_BACKLOG = 64
_ELSEWHERE = "the two sides are on different hosts, or in different network namespaces"
_NOT_PASSED = (
    "the listener's memory didn't arrive: a proxy or a tunnel can't pass it, so use unix://"
)


class Declined(Exception):
    """Why one side can't move. Both then stay on the first socket, if their addresses allow."""


async def upgrade(talk: Conversation, address: Address, is_listener: bool) -> RingStream:
    if not address.is_path:
        return await (_give_at_door if is_listener else _take_at_door)(talk)
    talk.reads_ahead = False
    return await (_give_on_socket if is_listener else _take_on_socket)(talk)


async def _take_on_socket(talk: Conversation) -> RingStream:
    # Only now may the memory come, since reading ahead would have dropped its descriptor.
    await talk.say({"ok": True})
    await wait_for_socket(talk.socket, writing=False)
    with contextlib.ExitStack() as undo:
        passed = peek_descriptors(talk.socket)
        if passed is not None:
            undo.callback(passed.close)
        _check_agreed(await talk.hear())
        if passed is not None and not passed.numbers:
            raise await _decline(talk, _NOT_PASSED)
        try:
            if passed is None:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            stream = _rings_beside(talk.socket, passed.numbers[0], is_listener=False)
        except OSError as error:
            raise await _decline(talk, describe_os_error(error)) from None
    return await _confirm(talk, stream)


async def _give_on_socket(talk: Conversation) -> RingStream:
    _check_agreed(await talk.hear())
    with contextlib.ExitStack() as undo:
        try:
            with contextlib.closing(forks.Descriptors([create_memory()])) as memory:
                stream = _rings_beside(talk.socket, memory.numbers[0], is_listener=True)
                undo.callback(stream.close)
                await talk.say({"ok": True}, memory.numbers[0])
        except OSError as error:
            raise await _decline(talk, describe_os_error(error)) from None
        _check_agreed(await talk.hear())
        undo.pop_all()
    return stream


def _rings_beside(sock: socket.socket, memory: int, is_listener: bool) -> RingStream:
    with contextlib.ExitStack() as undo:
        doorbell = undo.enter_context(forks.private(sock.dup()))
        stream = RingStream(doorbell, memory, is_listener)
        undo.pop_all()
    return stream


async def _take_at_door(talk: Conversation) -> RingStream:
    name, secret = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_SECRET_BYTES)
    try:
        door = _open_door(name)
    except OSError as error:
        raise await _decline(talk, describe_os_error(error)) from None
    with door:
        try:
            await talk.say({"name": name, "secret": secret})
            note = await talk.hear()
        except BaseException:
            # Before the door closes, which the listener would take for another host.
            talk.stream.break_off("the handshake was given up")
            raise
        _check_agreed(note)
        try:
            stream = _collect(door, secret)
        except OSError as error:
            raise await _decline(talk, describe_os_error(error)) from None
    if stream is None:
        raise await _decline(talk, "the listener's memory didn't arrive")
    return await _confirm(talk, stream)


async def _confirm(talk: Conversation, stream: RingStream) -> RingStream:
    with contextlib.ExitStack() as undo:
        undo.callback(stream.close)
        await talk.say({"ok": True})
        undo.pop_all()
    return stream


async def _give_at_door(talk: Conversation) -> RingStream:
    request = await talk.hear()
    if "ok" in request:
        _check_agreed(request)
    name, secret = field(request, "name", bytes), field(request, "secret", bytes)
    if (len(name), len(secret)) != (_NAME_BYTES, _SECRET_BYTES):
        raise ProtocolError("its request for shared memory is malformed")
    try:
        stream = _deliver(name, secret)
    except ConnectionRefusedError:
        # The door is also gone if the client is, and then this raises.
        if talk.stream.read(1) is not None:
            raise ProtocolError("it went on before the handshake was over") from None
        raise await _decline(talk, _ELSEWHERE) from None
    except OSError as error:
        raise await _decline(talk, describe_os_error(error)) from None
    with contextlib.ExitStack() as undo:
        undo.callback(stream.close)
        await talk.say({"ok": True})
        _check_agreed(await talk.hear())
        undo.pop_all()
    return stream


async def _decline(talk: Conversation, why: str) -> Declined:
    await talk.say({"ok": False, "why": why})
    return Declined(why)


def _check_agreed(note: dict[str, Any]) -> None:
    if not field(note, "ok", bool):
        raise Declined(f"the peer says {quote_peer(field(note, 'why', str))}")


def _open_door(name: bytes) -> socket.socket:
    with contextlib.ExitStack() as undo:
        door = undo.enter_context(_unix_socket())
        door.bind(_abstract_address(name))
        door.listen(_BACKLOG)
        undo.pop_all()
    return door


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
        claimed, descriptors, flags, _ = socket.recv_fds(caller, _SECRET_BYTES, 1)
    except (BlockingIOError, ConnectionError):
        return None
    try:
        if not hmac.compare_digest(claimed, secret):
            return None
        if descriptors:
            return RingStream(caller, descriptors[0], is_listener=False)
        if flags & socket.MSG_CTRUNC:  # The kernel had no free number to give it.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
