"""The error table: each error's bases, its cause, and what becomes of the connection."""

import asyncio
import os
import resource
import socket
import ssl

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_all_raise, start

BASES = {
    "AddressError": ValueError,
    "ListenError": OSError,
    "ConnectError": ConnectionError,
    "AuthenticationError": msgxfer.ConnectError,
    "EndpointClosed": ConnectionError,
    "ConnectionLost": ConnectionError,
    "CloseTimeout": TimeoutError,
    "BufferTorn": Exception,
    "ProtocolError": Exception,
    "SerializationError": TypeError,
    "MessageTooLarge": ValueError,
    "BufferMismatch": ValueError,
    "DeviceError": RuntimeError,
    "RemoteError": Exception,
}


@pytest.mark.parametrize("name", BASES)
def test_each_error_is_public_and_has_its_bases(name):
    assert name in msgxfer.__all__
    error = getattr(msgxfer, name)
    assert issubclass(error, msgxfer.Error) and issubclass(error, BASES[name])


def test_a_loss_is_never_a_clean_end():
    assert not issubclass(msgxfer.ConnectionLost, msgxfer.EndpointClosed)
    assert not issubclass(msgxfer.EndpointClosed, msgxfer.ConnectionLost)


@pytest.mark.parametrize("clean", [True, False])
async def test_the_end_of_a_connection_names_the_peer(pair, clean):
    client, server = pair
    await server.close() if clean else server.abort()
    with pytest.raises(msgxfer.EndpointClosed if clean else msgxfer.ConnectionLost) as caught:
        await client.recv()
    assert client.peer_address in str(caught.value)


async def test_an_object_that_cant_be_sent_is_located_and_costs_nothing(pair):
    sender, receiver = pair
    await sender.send("before")
    with pytest.raises(msgxfer.SerializationError, match=r"(?s)(?=.*function).*callback"):
        await sender.send({"image": pattern(MiB), "callback": lambda: 0})
    endless = []
    endless.append(endless)
    await assert_all_raise(msgxfer.SerializationError, sender.send(endless))
    await sender.send("after")
    assert [await receiver.recv(), await receiver.recv()] == ["before", "after"]


@pytest.mark.parametrize("limited", ["client", "server"])
async def test_a_message_over_the_receivers_limit_is_refused_at_the_sender(link, limited):
    ends = await link.pair(**{limited: {"max_message_size": 100 * KiB}})
    sender, receiver = ends if limited == "server" else ends[::-1]
    # The header counts, so a payload of exactly the limit is too large.
    for message in [
        pattern(100 * KiB),
        "x" * MiB,
        list(range(100_000)),
        [pattern(60 * KiB), pattern(60 * KiB)],
    ]:
        with pytest.raises(msgxfer.MessageTooLarge, match="max_message_size"):
            await sender.send(message)
    assert sender.stats.messages_sent == 0
    await sender.send(pattern(99 * KiB))
    assert_same(await receiver.recv(), pattern(99 * KiB))
    await receiver.send(pattern(MiB))
    assert_same(await sender.recv(), pattern(MiB))


async def test_the_default_limit_is_16_gib(pair):
    with pytest.raises(msgxfer.MessageTooLarge):
        await pair[0].send(np.broadcast_to(np.uint8(0), 2**34))


@pytest.mark.parametrize("receive_first", [True, False])
async def test_a_missing_device_leaves_the_message_queued(pair, receive_first):
    sender, receiver = pair
    for receive in [receiver.recv, receiver.recv_any]:
        receiving = receive(device="cuda:999")
        if receive_first:
            receiving = await start(receiving)
        await sender.send(pattern(100))
        with pytest.raises(msgxfer.DeviceError, match=r"(?i)cuda"):
            await receiving
        assert_same(await receiver.recv(device="cpu"), pattern(100))


def test_deserialize_refuses_input_that_breaks_the_format():
    header, frames = msgxfer.serialize(np.arange(1000))
    for broken in [(b"\xc1", []), (header[:-1], frames), (header, []), (header, [b"short"])]:
        with pytest.raises(msgxfer.ProtocolError):
            msgxfer.deserialize(*broken)


async def test_a_server_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(msgxfer.ConnectError, match="connect_timeout") as caught:
            async with asyncio.timeout(5):
                await msgxfer.connect(address, connect_timeout=0.05)
    assert address in str(caught.value)


async def test_a_server_of_another_protocol_is_named_at_once():
    async def greet(reader, writer):
        writer.write(b"220 mail.example ESMTP ready\r\n" * 10)
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises((msgxfer.ConnectError, msgxfer.ProtocolError), match="msgxfer"):
            await msgxfer.connect(address, connect_timeout=1000)


async def test_a_wrong_token_or_one_on_one_side_only(link):
    guarded, unguarded = await link.listen(echo, token="right"), await link.listen(echo)
    for listener, token in [(guarded, "wrong"), (guarded, None), (unguarded, "right")]:
        with pytest.raises(msgxfer.AuthenticationError, match="token"):
            await link.connect(listener.address, token=token)
    assert not (await link.connect(guarded.address, token="right")).closed


@only("tls")
async def test_a_certificate_that_isnt_trusted(link):
    listener = await link.listen(echo)
    with pytest.raises(msgxfer.AuthenticationError, match="certificate"):
        await link.connect(listener.address, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


async def connect_with_no_free_descriptor(parent, transport, address):
    options = transport.connect_options
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    hoard = []
    with pytest.raises(OSError, match="open files"):
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    while True:  # the handshake runs short at a later step each time
        try:
            async with msgxfer.connect(address, **options) as ep:
                await ep.send("recovered")
                return await ep.recv()
        except msgxfer.ConnectError as error:
            assert "ulimit" in str(error) or "RLIMIT_NOFILE" in str(error), error
        os.close(hoard.pop())


async def test_running_out_of_descriptors_names_the_limit(link, transport):
    listener = await link.listen(echo)
    child = link.child(connect_with_no_free_descriptor, transport, listener.address)
    assert await child.hear() == "recovered"
