"""`shm:///path`: shared memory for two sides that meet at a Unix socket."""

import asyncio
import os
import socket

import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.connection.test_addresses import path_taken
from tests.faults.shortages import descriptors_left
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.transports import client_context

pytestmark = only("shm-path")

both_faces = pytest.mark.parametrize(
    "blocking_sides", [(), ("client", "server")], ids=["async", "sync"]
)


@both_faces
@pytest.mark.parametrize("token", [None, "secret"])
async def test_it_is_shared_memory_and_goes_by_the_path(link, token):
    listener = await link.listen(token=token)
    client, server = await link.connect(listener.address, token=token), await link.accept(listener)
    assert listener.address.startswith("shm:///") and listener.port is None
    for ep, other in [(client, server), (server, client)]:
        assert ep.transport == "shm"
        assert ep.local_address == ep.peer_address == listener.address
        _, got = await asyncio.gather(ep.send(pattern(3 * MiB)), other.recv())
        assert_same(got, pattern(3 * MiB))
    client.abort()
    with pytest.raises(msgxfer.ConnectionLost):
        await server.recv()


@both_faces
async def test_a_wrong_token(link):
    listener = await link.listen(token="one")
    with pytest.raises(msgxfer.AuthenticationError):
        await link.connect(listener.address, token="other")


def shared(nbytes):
    array = msgxfer.shared_empty(nbytes, "u1")
    array[:] = pattern(nbytes)
    return array


async def test_an_array_that_is_moved_on_the_heels_of_the_handshake(link):
    """Its descriptor is right behind the last note, on the same socket."""
    listener = await link.listen()
    client = await link.connect(listener.address)
    await client.send(shared(MiB), move=True)
    server = await link.accept(listener)
    assert_same(await server.recv(), pattern(MiB))
    assert server.stats.bytes_by_channel["moved"] == MiB


@pytest.mark.parametrize(("listens", "dials"), [("unix", "shm"), ("shm", "unix")])
async def test_both_sides_need_the_same_scheme(transport, listens, dials):
    path = transport.new_address().removeprefix("shm://")
    async with msgxfer.listen(f"{listens}://{path}", echo) as listener:
        with pytest.raises(msgxfer.ConnectError, match="shm:// on both sides, or unix:// on both"):
            await msgxfer.connect(f"{dials}://{path}", retry_for=60)
        assert await path_taken(listener.address) == listens


async def test_only_a_stale_socket_file_is_replaced(transport):
    address = transport.new_address()
    path = address.removeprefix("shm://")
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(path)
    async with msgxfer.listen(address, echo):
        with pytest.raises(msgxfer.ListenError, match="in use; choose another path"):
            msgxfer.listen(address)
        assert await path_taken(address) == "shm"
    assert not os.path.exists(path)


async def test_it_is_refused_with_ssl(transport):
    with pytest.raises(msgxfer.ConnectError, match="isn't encrypted"):
        await msgxfer.connect(transport.new_address(), ssl=client_context(transport.directory))


async def test_a_proxy_is_named_as_the_cause(link):
    listener, front = await link.listen(), link.transport.new_address()
    finished = asyncio.Event()

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        back = await asyncio.open_unix_connection(listener.address.removeprefix("shm://"))
        await asyncio.gather(copy(reader, back[1]), copy(back[0], writer))
        finished.set()

    async with await asyncio.start_unix_server(forward, front.removeprefix("shm://")):
        with pytest.raises(msgxfer.ConnectError, match=r"proxy.*unix://"):
            await msgxfer.connect(front)
        await finished.wait()


async def serve(parent, address):
    async with msgxfer.listen(address, echo):
        parent.tell()
        await parent.hear()


async def test_a_client_short_of_descriptors_names_the_limit(link):
    address = link.transport.new_address()
    await link.child(serve, address).hear()
    for count in range(3):
        with descriptors_left(count), pytest.raises(msgxfer.ConnectError, match="open files"):
            await msgxfer.connect(address)
    assert await path_taken(address) == "shm"


@pytest.mark.parametrize("count", [1, 2])
async def test_a_listener_short_of_descriptors_says_so_and_recovers(link, count):
    listener = await link.listen(echo)
    child = link.child(connect_twice, listener.address)
    await child.hear()
    with descriptors_left(count):
        child.tell()
        assert "open files" in await child.hear()
    child.tell()
    assert await child.hear() == "shm"


async def connect_twice(parent, address):
    parent.tell()
    await parent.hear()
    with pytest.raises(msgxfer.ConnectError) as caught:
        await msgxfer.connect(address)
    parent.tell(str(caught.value))
    await parent.hear()
    return await path_taken(address)
