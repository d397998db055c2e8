"""Adding UCX to a connection whose peer has passed the handshake.

The two sides swap worker addresses and random tags, so UCX needs no listener. Each then sends a
greeting by UCX, so that a path that doesn't work fails here and not in the first large send.
"""

import contextlib
import traceback
from collections.abc import Callable

from msgxfer.connection.handshake import Conversation, field
from msgxfer.errors import ConnectError, ProtocolError, unavailable
from msgxfer.protocol.wire import READ_LIMIT, StreamEnded
from msgxfer.transports.ucx import library as ucx_library
from msgxfer.transports.ucx.stream import UcxStream
from msgxfer.transports.ucx.worker import Worker

# Large enough to go the way that chunks do.
GREETING_BYTES = 16384

_ADVICE = "check UCX_TLS and UCX_NET_DEVICES on both sides"
# UCX aborts the process on an address of any other version, and reads a short one past its end.
_ADDRESS_VERSIONS = (0, 1)
_ADDRESS_PADDING = bytes(4096)


async def upgrade(talk: Conversation, is_loopback: bool) -> UcxStream:
    api = ucx_library.load()
    ucx_library.check_descriptors()
    with contextlib.ExitStack() as undo:
        try:
            worker = Worker(_context_for(talk, is_loopback), talk.reactor)
            undo.callback(worker.close)
            await _connect(talk, worker)
        except api.UCXError as error:
            # Its frames would keep the context, and so a thread and descriptors, alive.
            traceback.clear_frames(error.__traceback__)
            reason = f"UCX can't be had ({error}): {_ADVICE}"
            # Other errors can pass: a peer that has just gone causes some.
            is_lasting = isinstance(error, (api.UCXUnreachableError, api.UCXNoDeviceError))
            raise unavailable(reason) if is_lasting else ConnectError(reason) from None
        await _exchange_greetings(talk, worker)
        undo.pop_all()
    return UcxStream(talk.stream, worker)


def _context_for(talk: Conversation, is_loopback: bool) -> ucx_library.Context:
    # ucxx makes no context that the workers of several threads can share.
    if talk.stays_on_loop:
        return ucx_library.shared_context(talk.reactor, is_loopback)
    return ucx_library.Context(is_loopback)


async def _connect(talk: Conversation, worker: Worker) -> None:
    await talk.say({"worker": worker.address, "tag": worker.tag})
    note = await talk.hear()
    address, tag = field(note, "worker", bytes), field(note, "tag", int)
    if not address or address[0] & 0xF not in _ADDRESS_VERSIONS or tag < 0:
        raise ProtocolError("its UCX address is malformed")
    worker.connect(address + _ADDRESS_PADDING, tag)
    # Nothing is sent to a worker before it has its own endpoint to answer with.
    await _agree(talk)


async def _agree(talk: Conversation) -> None:
    await talk.say({"ok": True})
    field(await talk.hear(), "ok", bool)


async def _exchange_greetings(talk: Conversation, worker: Worker) -> None:
    sent = worker.send(bytes(GREETING_BYTES))
    await _until(talk, worker, lambda: worker.next_size() is not None)
    if worker.next_size() != GREETING_BYTES:
        raise ProtocolError("its greeting by UCX has the wrong size")
    received = worker.receive(bytearray(GREETING_BYTES))
    await _until(talk, worker, lambda: worker.has_ended(received) and worker.has_ended(sent))
    await _agree(talk)


async def _until(talk: Conversation, worker: Worker, condition: Callable[[], bool]) -> None:
    worker.on_progress = talk.wake
    while True:
        worker.rest()
        if condition():
            return
        try:
            # This only fills the read-ahead, to notice a hang-up: the peer's next note is short.
            if talk.stream.read(READ_LIMIT) is not None:
                raise ProtocolError("it went on before the handshake was over")
        except StreamEnded:
            await talk.hear()  # Raises its refusal, if it left one.
            raise
        if worker.failure is not None:
            raise ConnectError(f"{worker.failure}: {_ADVICE}")
        await talk.wait(True, False)
