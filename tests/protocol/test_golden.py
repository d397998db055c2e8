"""The bytes of wire version 3, as written and as read."""

import asyncio
import fcntl
import os

import msgpack
import numpy as np
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, until

HELLO = (
    b"MSGXFER\x00\x03\x00\x63\x00\x86"
    b"\xb0max_message_size\xcf\x00\x00\x00\x04\x00\x00\x00\x00"
    b"\xacmax_buffered\xce\x04\x00\x00\x00"
    b"\xacallow_pickle\xc2"
    b"\xaatransports\x91\xa6socket"
    b"\xa8features\x90"
    b"\xa9challenge\xc0"
)
REFUSAL = b"MSGXFER\x00\x03\x00\x1c\x00\x82\xa7refused\xa2no\xaeauthentication\xc3"

ARRAY = np.array([1, 2], "<u2")
HEADER = b"\x95\x01\x00\x94\xa5numpy\xa3<u2\xa1C\xa3cpu\x91\x02\x04"
PAYLOAD = b"\x01\x00\x02\x00"
TAG = b"\xa1t"


def golden(prefix, *rest):
    return bytes.fromhex(prefix) + b"".join(rest)


# The columns: kind, tag length, body length, header length, value.
MESSAGE = golden("0100 0200 1b000000 17000000 0400000000000000", TAG, HEADER, PAYLOAD)
FIRST_PART = golden("0100 0200 05000000 17000000 0400000000000000", TAG, HEADER[:5])
SECOND_PART = golden("0200 0000 13000000 00000000 0000000000000000", HEADER[5:], PAYLOAD[:1])
LAST_PART = golden("0200 0000 03000000 00000000 0000000000000000", PAYLOAD[1:])
WITHDRAW = golden("0300 0000 00000000 00000000 0000000000000000")
CREDIT = golden("0400 0000 00000000 00000000 1b04000000000000")
OFFER = golden("0500 0200 1f000000 00000000 0400000000000000", TAG, b"\2" + bytes(7), HEADER)
PULL = golden("0600 0200 00000000 00000000 0200000000000000", TAG)
RETRACT = golden("0700 0200 00000000 00000000 0000000000000000", TAG)
ASK = golden("0800 0200 00000000 00000000 0000000000000000", TAG)
ASK_ANY = golden("0900 0000 00000000 00000000 0000000000000000")
CLEAR = golden("0a00 0000 00000000 00000000 0000000000000000")
REFUSE = golden("0b00 0000 00000000 00000000 0000000000000000")
END = golden("0c00 0000 00000000 00000000 0000000000000000")

TAGS = {
    None: "",
    0: "00",
    -1: "ff",
    300: "cd012c",
    2**64: "c70900 010000000000000000",
    "é": "a2c3a9",
    ("a", 1, None, ()): "94 a161 01 c0 90",
}


@pytest.fixture(params=["listener", "client"])
def role(request):
    return request.param


async def expect(raw, *records):
    assert [await raw.read_record() for _ in records] == list(records)


async def meet(stage, role, **options):
    """Return a task for the real side's endpoint, and a raw peer that has said nothing."""
    if role == "client":
        return await stage.answer(**options)
    listener = await stage.link.listen(**options)
    return await start(stage.link.accept(listener)), await stage.dial_securely(listener)


@only("tcp", "unix", "tls")
async def test_the_hello(stage, role):
    meeting, raw = await meet(stage, role)
    await raw.write(HELLO + MESSAGE)
    # Later releases may add keys and features.
    said = await raw.hear()
    assert type(said["features"]) is list
    assert (said | {"features": []}).items() >= msgpack.unpackb(HELLO[12:]).items()
    assert_same(await (await meeting).recv("t"), ARRAY)


@only("tcp")
async def test_keys_features_and_transports_of_later_releases_are_ignored(stage, role):
    later = {"features": ["later"], "transports": ["later", "socket"], "later": {"a": [1]}}
    ep, raw = await stage.pair(role, later)
    await raw.write(MESSAGE)
    assert_same(await ep.recv("t"), ARRAY)


@only("tcp")
async def test_a_refusal(stage):
    connecting, raw = await stage.answer()
    await raw.write(REFUSAL)
    with pytest.raises(msgxfer.AuthenticationError, match="saying 'no'"):
        await connecting
    raw = stage.dial(await stage.link.listen(token="secret"))
    await raw.write(HELLO)
    said = await raw.hear()
    assert (type(said["refused"]), said["authentication"]) == (str, True)


@only("tcp")
async def test_the_token_proofs(stage, role):
    assert wire.proof(b"key", b"client", b"one", b"two").hex().startswith("0feb4bf478f1a2dd")
    meeting, raw = await meet(stage, role, token="sécret")
    ours = msgpack.packb(wire.hello(challenge=bytes(32)))
    await raw.write(wire.framed(ours))
    theirs = await raw.read_note()
    hellos = (ours, theirs) if role == "listener" else (theirs, ours)
    other_role = b"client" if role == "listener" else b"listener"
    await raw.say(proof=wire.proof(b"s\xc3\xa9cret", other_role, *hellos))
    assert await raw.hear() == {"proof": wire.proof(b"s\xc3\xa9cret", role.encode(), *hellos)}
    assert not (await meeting).closed


async def test_a_message_and_its_credit(stage, role):
    ep, raw = await stage.pair(role, max_buffered=2000)
    await ep.send(ARRAY, tag="t")
    await expect(raw, MESSAGE)
    await raw.write(MESSAGE)
    assert_same(await ep.recv("t"), ARRAY)
    await expect(raw, CREDIT)


@only("tcp")
async def test_the_cost_of_a_message(stage):
    ep, raw = await stage.pair(max_buffered=0)
    await raw.write(wire.message(bytes(6373)))  # 6,400 bytes with its header
    await ep.recv()
    await expect(raw, wire.record(wire.CREDIT, value=6400 + 100 + 1024))


@only("tcp")
async def test_tags(stage):
    ep, raw = await stage.pair()
    for tag, encoded in TAGS.items():
        record = wire.message(PAYLOAD, HEADER, bytes.fromhex(encoded))
        await ep.send(ARRAY, tag=tag)
        await expect(raw, record)
        await raw.write(record)
        assert (await ep.recv_any())[0] == tag


async def test_reading_chunks_and_a_withdrawal(stage, role):
    ep, raw = await stage.pair(role)
    await raw.write(FIRST_PART + WITHDRAW + FIRST_PART + SECOND_PART + WITHDRAW)
    await raw.write(FIRST_PART + CLEAR + SECOND_PART + LAST_PART + REFUSE + END)
    assert_same(await ep.recv("t"), ARRAY)
    with pytest.raises(msgxfer.EndpointClosed):
        await ep.recv_any()


@only("shm", "tcp", "unix", "tls")  # tests/transports/ucx has the records that take their place
async def test_writing_chunks_and_a_withdrawal(stage):
    ep, raw = await stage.pair()
    sent = pattern(CLOG)
    sending = await start(ep.send(sent))
    first, second = await raw.read_record(), await raw.read_record()
    assert await cancel(sending)
    header = wire.array_header(CLOG)
    assert first == wire.message(sent.data[: len(first) - 20 - len(header)].tobytes(), nbytes=CLOG)
    position, record = len(first) - 20 - len(header), second
    while record != WITHDRAW:
        size = len(record) - 20
        assert 0 < size <= 4 * MiB
        assert_same(record, wire.record(2, body=sent[position : position + size].tobytes()))
        position, record = position + size, await raw.read_record()
    assert second != WITHDRAW


@pytest.mark.parametrize("outcome", ["pulled", "credited", "retracted"])
async def test_a_blocked_sender(stage, role, outcome):
    ep, raw = await stage.pair(role, {"max_buffered": 0})
    await ep.send(ARRAY, tag="t")
    await expect(raw, OFFER.replace(b"\2" + bytes(7), b"\1" + bytes(7)), MESSAGE, CLEAR)
    sending = await start(ep.send(ARRAY, tag="t"))
    await expect(raw, OFFER)
    for question in (ASK, ASK_ANY):
        await raw.write(question)
        await expect(raw, OFFER)
    if outcome == "retracted":
        assert await cancel(sending)
        await expect(raw, RETRACT, CLEAR)
    else:
        await raw.write(PULL if outcome == "pulled" else CREDIT)
        await expect(raw, MESSAGE, CLEAR)
        await sending


@pytest.mark.parametrize("question", [ASK, ASK_ANY], ids=["ask", "ask_any"])
async def test_the_receiver_of_a_blocked_sender(stage, role, question):
    ep, raw = await stage.pair(role, max_buffered=0)
    probing = await start(ep.probe("t"))
    await raw.write(wire.message(b"overdrawn", tag=b"\1") + OFFER)
    assert (await probing).shape == (2,)
    holder = await start(ep.recv(1)) if question == ASK_ANY else None
    if holder is not None:
        await holder
        assert (await raw.read_record())[0] == wire.CREDIT
    receiving = await start(ep.recv("t") if question == ASK else ep.recv_any())
    await expect(raw, question)
    await raw.write(OFFER)
    await expect(raw, PULL)
    await raw.write(RETRACT + OFFER)
    await expect(raw, *[ASK_ANY, PULL] if question == ASK_ANY else [PULL])
    await raw.write(MESSAGE + CLEAR)
    got = await receiving
    assert_same(got, ARRAY if question == ASK else ("t", ARRAY))


async def test_a_close(stage, role):
    ep, raw = await stage.pair(role)
    await ep.close()
    assert await raw.until_dropped() == REFUSE + END


async def test_the_answer_to_a_close(stage, role):
    ep, raw = await stage.pair(role)
    receiving = await start(ep.recv("t"))
    await raw.write(REFUSE)
    await expect(raw, END)
    assert ep.closed
    await assert_waiting(receiving, seconds=0.01)
    await raw.write(MESSAGE + END)
    assert_same(await receiving, ARRAY)
    assert await raw.until_dropped() == b""


@only("shm")
async def test_the_memory_that_a_listener_gives(stage):
    raw = stage.dial(await stage.link.listen())
    assert (await stage.greet(raw))["transports"] == ["shm"]
    memory = await raw.take_rings()
    capacity = (os.fstat(memory).st_size - 4096) / 2
    assert capacity in [2**power for power in range(18, 31)]
    assert fcntl.fcntl(memory, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK


@only("shm")
async def test_the_rings_layout(stage, role):
    ep, raw = await stage.pair(role)
    rings, size = raw.stream, len(MESSAGE)
    # From the real side's point of view: where its words and its bytes are, out and in.
    places = [(0, 4096), (512, 4096 + rings.capacity)]
    (words_out, data_out), (words_in, data_in) = places if role == "client" else places[::-1]

    def word(offset):
        return int.from_bytes(rings.map[offset : offset + 8], "little")

    receiving = await start(ep.recv("t"))
    await until(lambda: word(words_in + 256) == 1)
    rings.map[data_in : data_in + size] = MESSAGE
    rings.map[words_in] = size
    rings.doorbell.send(b"\0")
    assert_same(await receiving, ARRAY)
    assert word(words_in + 128) == size

    rings.map[words_out + 256] = 1
    await ep.send(ARRAY, tag="t")
    assert rings.map[data_out : data_out + size] == MESSAGE
    assert (word(words_out), word(words_out + 256)) == (size, 0)
    assert rings.doorbell.recv(10) == b"\0"

    sending = asyncio.create_task(ep.send(pattern(CLOG)))
    await until(lambda: word(words_out + 384) == 1)
    assert await cancel(sending)
