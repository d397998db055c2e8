"""`token=`: each side proves that it has the secret, which never crosses the wire."""

import base64
import hashlib

import msgpack
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.support.tasks import assert_waiting, start, until

TOKEN = b"correct horse battery staple"
HELLO = {"challenge": bytes(32)}


async def relay_handshake(stage, listener):
    """Pass notes between a real client and a real listener. Return the hellos and proofs."""
    connecting, to_client = await stage.answer(token=TOKEN)
    to_listener = await stage.dial_securely(listener)
    turns = [(to_client, to_listener), (to_listener, to_client)] * 5
    notes = []
    for source, sink in turns[: {"shm": 7, "ucx": 10}.get(stage.wire_name, 4)]:
        notes.append(await source.read_note())
        await sink.write(wire.framed(notes[-1]))
    await connecting
    await stage.link.accept(listener)
    return notes[:4]


async def assert_refused(raw, listener):
    accepting = await start(listener.accept())
    said = await raw.until_dropped()
    assert b"refused" in said and b"\xa5proof" not in said
    await assert_waiting(accepting, seconds=0.01)
    accepting.cancel()


@pytest.mark.parametrize("tokens", [(TOKEN, TOKEN), ("é", "é".encode()), (b"\0" * 999,) * 2])
async def test_equal_tokens_connect(link, tokens):
    client, server = await link.pair(client={"token": tokens[0]}, server={"token": tokens[1]})
    await client.send("hello")
    assert await server.recv() == "hello"


@pytest.mark.parametrize("wrong", [TOKEN[:-1], TOKEN + b" ", TOKEN + b"\0", TOKEN.upper(), None])
async def test_a_near_miss_never_reaches_the_handler_and_no_text_has_the_token(link, caplog, wrong):
    handled = []
    listener = await link.listen(handled.append, token=TOKEN)
    with pytest.raises(msgxfer.AuthenticationError, match="same token=") as caught:
        await link.connect(listener.address, token=wrong)
    await until(lambda: caplog.records)
    assert "token" in caplog.text and not handled
    assert "horse" not in (caplog.text + str(caught.value) + repr(listener)).lower()


async def test_the_wire_shows_neither_the_secret_nor_anything_twice(stage, link):
    listener = await link.listen(token=TOKEN)
    notes = [*await relay_handshake(stage, listener), *await relay_handshake(stage, listener)]
    for form in (
        TOKEN,
        TOKEN.hex().encode(),
        base64.b64encode(TOKEN),
        hashlib.sha256(TOKEN).digest(),
    ):
        assert form[:12] not in b"".join(notes)
    assert len(set(notes)) == 8


async def test_a_recorded_client_cant_be_replayed(stage, link):
    listener = await link.listen(token=TOKEN)
    client_hello, _, client_proof, _ = await relay_handshake(stage, listener)
    raw = await stage.dial_securely(listener)
    await raw.write(wire.framed(client_hello) + wire.framed(client_proof))
    await assert_refused(raw, listener)


async def test_a_recorded_listener_cant_be_replayed(stage, link):
    _, listener_hello, _, listener_proof = await relay_handshake(
        stage, await link.listen(token=TOKEN)
    )
    connecting, raw = await stage.answer(token=TOKEN)
    await raw.write(wire.framed(listener_hello) + wire.framed(listener_proof))
    with pytest.raises(msgxfer.AuthenticationError):
        await connecting


async def test_an_impostor_cant_reflect_the_clients_own_proof(stage):
    connecting, raw = await stage.answer(token=TOKEN)
    for _ in range(2):
        await raw.write(wire.framed(await raw.read_note()))
    with pytest.raises(msgxfer.AuthenticationError):
        await connecting


async def test_an_impostor_cant_talk_the_client_out_of_its_token(stage):
    connecting, raw = await stage.answer(token=TOKEN)
    await stage.greet(raw, challenge=None)
    with pytest.raises(msgxfer.AuthenticationError):
        await connecting
    assert await raw.until_dropped() == b""


@pytest.mark.parametrize(
    "answer",
    [wire.note(proof=b""), wire.note(proof=None), wire.note(proof=bytes(32)), wire.message(b"x")],
    ids=["empty", "none", "zeros", "a message"],
)
async def test_a_stranger_gets_no_further_and_nothing_to_guess_against(stage, link, answer):
    listener = await link.listen(token=TOKEN)
    raw = await stage.dial_securely(listener)
    await stage.greet(raw, **HELLO)
    await raw.write(answer)
    await assert_refused(raw, listener)


async def test_the_proofs_cover_the_hellos(stage, link):
    listener = await link.listen(token=TOKEN)
    raw = await stage.dial_securely(listener)
    meant = wire.hello(stage.wire_name, **HELLO)
    await raw.say(**meant | {"allow_pickle": True})
    await raw.say(proof=wire.proof(TOKEN, b"client", msgpack.packb(meant), await raw.read_note()))
    await assert_refused(raw, listener)


@pytest.mark.parametrize("challenge", [b"", b"short", "x" * 32, 0])
async def test_a_weak_challenge_is_refused(stage, link, challenge):
    listener = await link.listen(token=TOKEN)
    raw = await stage.dial_securely(listener)
    await raw.say(**wire.hello(stage.wire_name, challenge=challenge))
    await assert_refused(raw, listener)
