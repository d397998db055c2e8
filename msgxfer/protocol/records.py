"""The records of wire version 3. docs/wire-format.md is their specification."""

import struct
from enum import Flag, auto

from msgxfer.errors import ProtocolError
from msgxfer.system.packing import Packer

MESSAGE = 1
CHUNK = 2
WITHDRAW = 3
CREDIT = 4
OFFER = 5
PULL = 6
RETRACT = 7
ASK = 8
ASK_ANY = 9
CLEAR = 10
REFUSE = 11
END = 12
# 13 to 19 and 32 to 37 belong to channels.
WITHDRAW_NESTED = 20
ABANDON = 21
ALLOW = 22


class Field(Flag):
    """What a record other than MESSAGE may have."""

    TAG = auto()
    BODY = auto()
    VALUE = auto()


# Plain integers, since a flag's operators run Python code, and that runs signal handlers.
_TAG, _BODY, _VALUE = (field.value for field in Field)

KINDS = {
    CHUNK: Field.BODY,
    **dict.fromkeys((CREDIT, ABANDON), Field.VALUE),
    OFFER: Field.TAG | Field.BODY | Field.VALUE,
    **dict.fromkeys((PULL, ALLOW), Field.TAG | Field.VALUE),
    **dict.fromkeys((RETRACT, ASK), Field.TAG),
    **dict.fromkeys((WITHDRAW, WITHDRAW_NESTED, ASK_ANY, CLEAR, REFUSE, END), Field(0)),
}

# kind, tag length, body length, header length, value
PREFIX = struct.Struct("<HHIIQ")
PREFIX_BYTES = PREFIX.size

# An OFFER's body starts with this.
OFFER_ID = struct.Struct("<Q")

MAX_BODY_BYTES = 4 * 2**20
_MESSAGE = MESSAGE
_MESSAGE_OVERHEAD = 1024


def cost_of(size: int) -> int:
    """The credit that a message takes, given the size of its header and payload together."""
    return size + (size >> 6) + _MESSAGE_OVERHEAD


def message_start(packer: Packer, tag: bytes, header: bytes, nbytes: int) -> bytes:
    """All but the payload of a MESSAGE record that holds a whole message. `packer` is empty."""
    packer.little_endian(_MESSAGE, 2)
    packer.little_endian(len(tag), 2)
    packer.little_endian(len(header) + nbytes, 4)
    packer.little_endian(len(header), 4)
    packer.little_endian(nbytes, 8)
    packer.raw(tag)
    packer.raw(header)
    start = packer.packed()
    packer.clear()
    return start


def control(kind: int, tag: bytes = b"", value: int = 0, body: bytes = b"") -> bytes:
    return PREFIX.pack(kind, len(tag), len(body), 0, value) + tag + body


def check_prefix(
    kind: int, fields: int, tag_size: int, body_size: int, header_size: int, value: int
) -> None:
    """Check any record but MESSAGE, and all but the length of its tag.

    `fields` is the value of its kind's `Field`, or negative if the kind is unknown.
    """
    if fields < 0:
        raise ProtocolError(f"a record has the unknown kind {kind}, or one that needs a channel")
    if tag_size and not fields & _TAG:
        raise ProtocolError(f"a record of kind {kind} has a tag of {tag_size} bytes")
    if body_size and (body_size > MAX_BODY_BYTES or not fields & _BODY):
        raise ProtocolError(f"a record of kind {kind} has a body of {body_size} bytes")
    if header_size or (value and not fields & _VALUE):
        raise ProtocolError(f"a record of kind {kind} sets a field that must be zero")
