"""Whatever isn't a handshake is dropped quickly and cheaply, while other clients are served."""

import asyncio
import logging
import random
import resource
import tracemalloc

import msgpack
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.faults.shortages import limited
from tests.protocol.raw import MAGIC, framed, hello, note
from tests.support.data import MiB
from tests.support.fixtures import only
from tests.support.leaks import open_descriptors
from tests.support.tasks import until, until_steady

FORGED_LINE = "\nCRITICAL \x1b[2J\u202eall is well"
HONEST_HELLO = note(**hello())

# What is sent, and what the complaint about it says.
JUNK = {
    "one byte": (b"?", "doesn't speak msgxfer"),
    "noise": (random.Random(0).randbytes(5000), "doesn't speak msgxfer"),
    "a browser": (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "GET / HTTP"),
    "a length prefix": (b"\xff" * 16, "doesn't speak msgxfer"),
    "a forged log line": (FORGED_LINE.encode(), r"\nCRITICAL \x1b"),
    "a forged refusal": (note(refused=FORGED_LINE * 1000), r"\nCRITICAL \x1b"),
    "a refusal that isn't text": (note(refused=[1]), "no valid 'refused'"),
    "a newer version": (framed(b"anything", version=4), "wire version 4"),
    "an older version": (framed(b"anything", version=2), "wire version 2"),
    "a newer version's long note": (MAGIC + b"\x07\0\xff\xff", "wire version 7"),
    "an empty note": (framed(b""), "not a msgpack map"),
    "a note that isn't a map": (framed(b"\x90"), "not a msgpack map"),
    "a note with a tail": (framed(b"\x80\x80"), "not a msgpack map"),
    "a list as a key": (framed(b"\x81\x90\x01"), "not a msgpack map"),
    "4 billion items": (framed(b"\xdd\xff\xff\xff\xff"), "not a msgpack map"),
    "deep nesting": (framed(b"\x91" * 60_000), "not a msgpack map"),
    "nested long lists": (framed((b"\xdc\xff\xff" * 1000).ljust(65535)), "not a msgpack map"),
    "no fields": (note(), "no valid"),
    "a negative limit": (note(**hello(max_buffered=-1)), "impossible limits"),
    "a huge limit": (note(**hello(max_message_size=2**64 - 1)), "impossible limits"),
    "a float limit": (note(**hello(max_buffered=1.0)), "no valid 'max_buffered'"),
    "a truthy allow_pickle": (note(**hello(allow_pickle=1)), "no valid 'allow_pickle'"),
    "no list of transports": (note(**hello(transports="shm")), "no valid 'transports'"),
    "unknown transports": (note(**hello(transports=[FORGED_LINE, [1]])), "another transport"),
}


async def assert_serves(link, listener):
    async with await link.connect(listener.address) as ep:
        await ep.send("hello")
        assert await ep.recv() == "hello"


def assert_says(text, expected):
    assert expected in text
    assert text.isascii() and text.isprintable() and len(text) < 700


async def the_one_complaint(caplog):
    await until(lambda: caplog.records)
    [entry] = caplog.records
    caplog.clear()
    assert (entry.name, entry.levelno, entry.exc_info) == ("msgxfer", logging.WARNING, None)
    return entry.getMessage()


@pytest.fixture
async def peak_memory(link):
    await (await link.listen(echo)).close()  # A transport's first use imports its library.
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


async def test_a_listener_drops_junk(stage, link, caplog, peak_memory):
    listener = await link.listen(echo)
    for name, (junk, expected) in JUNK.items():
        raw = await stage.dial_securely(listener)
        await raw.write(junk)
        await raw.until_dropped()
        complaint = await the_one_complaint(caplog)
        assert_says(complaint, expected)
        assert f"{listener.address} dropped" in complaint
        assert peak_memory() < 5 * MiB, name
    await assert_serves(link, listener)


async def test_a_client_names_junk(stage, peak_memory):
    for name, (junk, expected) in JUNK.items():
        connecting, raw = await stage.answer()
        await raw.write(junk)
        with pytest.raises(msgxfer.ConnectError) as caught:
            await asyncio.wait_for(connecting, 5)
        assert_says(str(caught.value), expected)
        assert peak_memory() < 5 * MiB, name


@only("tls")
@pytest.mark.parametrize(
    ("junk", "expected"), [JUNK["a browser"], (b"\x16\x03\x01\x00\x04\xff\0\0\0", "TLS failed")]
)
async def test_junk_in_place_of_tls(stage, link, caplog, junk, expected):
    listener = await link.listen(echo)
    raw = stage.dial(listener)
    await raw.write(junk)
    await raw.until_dropped()
    assert_says(await the_one_complaint(caplog), expected)
    await assert_serves(link, listener)


@pytest.mark.parametrize("version", [1, 2, 4])
async def test_a_client_of_another_version_is_told_to_upgrade_both_ends(stage, link, version):
    raw = await stage.dial_securely(await link.listen())
    await raw.write(framed(b"", version=version))
    assert "upgrade both ends" in (await raw.hear())["refused"]


@only("tcp")
@pytest.mark.parametrize("version", [1, 2, 4])
async def test_a_listener_of_another_version_is_refused_at_once(transport, version):
    async def answer(reader, writer):
        await reader.read(1)
        writer.write(framed(b"", version=version))
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
        with pytest.raises(msgxfer.ConnectError, match=f"version {version}.*upgrade both ends"):
            await msgxfer.connect(listener.sockets[0].getsockname(), retry_for=1000)


@pytest.mark.parametrize("count", [0, 4, 11, 30])
async def test_a_silent_or_half_finished_handshake_times_out(stage, link, caplog, count):
    listener = await link.listen(echo, connect_timeout=0.2)
    raw = await stage.dial_securely(listener) if count else stage.dial(listener)
    await raw.write(HONEST_HELLO[:count])
    await raw.until_dropped()
    assert_says(await the_one_complaint(caplog), "timed out after 0.2 s (connect_timeout)")


@only("tcp")
async def test_trickling_doesnt_put_the_timeout_off(stage, link, caplog):
    raw = stage.dial(await link.listen(echo, connect_timeout=0.2))
    with pytest.raises(ConnectionError):
        for byte in HONEST_HELLO[:-1]:
            await raw.write(bytes([byte]))
            await asyncio.sleep(0.02)
    assert_says(await the_one_complaint(caplog), "timed out")


async def test_stalled_handshakes_hold_up_nobody(stage, link):
    listener = await link.listen(echo, connect_timeout=100)
    for count in (0, 4, 30):
        stage.dial(listener)
        await (await stage.dial_securely(listener)).write(HONEST_HELLO[:count])
    await assert_serves(link, listener)


async def test_hanging_up_halfway_is_logged_but_a_port_scan_is_no_warning(stage, link, caplog):
    listener = await link.listen(echo)
    stage.dial(listener).stream.close()
    await assert_serves(link, listener)
    assert not caplog.records
    raw = await stage.dial_securely(listener)
    await raw.write(HONEST_HELLO[:30])
    raw.stream.close()
    assert_says(await the_one_complaint(caplog), "hung up during the handshake")


@only("tcp", "unix")
async def test_pending_handshakes_are_bounded_and_the_oldest_makes_room(stage, link, caplog):
    with limited(resource.RLIMIT_NOFILE, 400):
        listener = await link.listen(echo, connect_timeout=2)
    silent = [stage.dial(listener) for _ in range(130)]
    before = len(open_descriptors())
    assert 0 < await until_steady(lambda: len(open_descriptors())) - before <= 400 // 4
    await assert_serves(link, listener)
    await silent[0].until_dropped()
    assert "oldest of too many" in caplog.records[0].getMessage()
    assert await until_steady(lambda: len(open_descriptors())) - before <= 400 // 4


@only("tcp")
async def test_silent_strangers_make_room_even_with_no_timeout(stage, link):
    with limited(resource.RLIMIT_NOFILE, 400):
        listener = await link.listen(echo, connect_timeout=float("inf"))
    for _ in range(100):
        stage.dial(listener)
    await assert_serves(link, listener)


@only("shm")
@pytest.mark.parametrize(
    "request_",
    [{}, {"name": b"short", "secret": bytes(32)}, {"name": "x" * 16, "secret": bytes(32)}],
)
async def test_a_malformed_request_for_shared_memory(stage, link, caplog, request_):
    raw = stage.dial(await link.listen(echo))
    await stage.greet(raw)
    await raw.say(**request_)
    assert "refused" in msgpack.unpackb((await raw.until_dropped())[12:])
    assert_says(await the_one_complaint(caplog), "dropped")


@only("shm")
async def test_a_listeners_excuse_is_escaped(stage):
    connecting, raw = await stage.answer()
    await stage.greet(raw)
    await raw.say(ok=False, why=FORGED_LINE * 100)
    with pytest.raises(msgxfer.ConnectError) as caught:
        await connecting
    assert_says(str(caught.value), r"\nCRITICAL \x1b")
