"""The GPU channel's records. docs/wire-format.md is their specification."""

import re
import struct
from typing import Any

from msgxfer.errors import ProtocolError
from msgxfer.gpu.outboxes import NAME_BYTES
from msgxfer.protocol.records import Field

GPU_ASK, GPU_ANSWER, GPU_OUTBOX, GPU_CHUNK, GPU_ACK, GPU_COMMIT = range(32, 38)
KINDS = {
    **dict.fromkeys((GPU_ASK, GPU_ANSWER, GPU_OUTBOX, GPU_CHUNK), Field.VALUE | Field.BODY),
    GPU_ACK: Field.VALUE,
    GPU_COMMIT: Field.VALUE | Field.BODY,
}
DOORBELL_BYTE = b"\3"

# What an answer says.
TAKE, SHOW, DECLINE, STOP = range(4)

ASK_BODY = struct.Struct(f"{NAME_BYTES}s")  # The outbox's name.
ANSWER_BODY = struct.Struct("<QB")  # The question's number and the verdict. A reason may follow.
OUTBOX_BODY = struct.Struct(f"{NAME_BYTES}s16s")  # Its name, and its GPU's UUID.
CHUNK_BODY = struct.Struct("<Q")  # The offset in the outbox.

# A shorter stretch isn't worth a question.
LEAST_STRETCH = 256 * 1024
_LONGEST_REASON = 400


def fields_of(layout: struct.Struct, body: bytes) -> tuple[Any, ...]:
    if len(body) != layout.size:
        raise ProtocolError(f"a GPU record has a body of {len(body)} bytes")
    return layout.unpack(body)


def pack_reason(reason: str) -> bytes:
    return reason[:_LONGEST_REASON].encode("ascii", "replace")


def unpack_reason(data: bytes) -> str:
    """Safe for a log line."""
    return re.sub(rb"[^ -~]", b"?", data[:_LONGEST_REASON]).decode()
