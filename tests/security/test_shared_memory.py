"""Another local process can't join or read a shared-memory connection.

Any process can see the door's name in /proc/net/unix, so these intruders know it.
"""

import contextlib
import os
import re
import socket
from pathlib import Path

import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.support.fixtures import only
from tests.support.leaks import open_descriptors

pytestmark = only("shm")


async def door_of_a_client(stage, address=None):
    connecting, raw = await stage.answer(address)
    await stage.greet(raw, transports=["shm", "socket"])
    return connecting, raw, await raw.hear()


@pytest.fixture
def planted():
    """Memory of an intruder's, with a message in it."""
    memory = wire.make_memory()
    forged = wire.message(b"forged")
    os.pwrite(memory, len(forged).to_bytes(8, "little"), 512)
    os.pwrite(memory, forged, wire.RING_START + 2**18)
    yield memory
    os.close(memory)


def assert_got_nothing(intruder):
    with contextlib.suppress(ConnectionResetError):
        assert socket.recv_fds(intruder, 100, 10)[:2] == (b"", [])


async def test_intruders_who_come_first_get_nothing_and_plant_nothing(stage, planted):
    connecting, raw, request = await door_of_a_client(stage)
    guesses = [b"", bytes(32), request["secret"][:31], request["name"] * 2]
    intruders = [raw.knock(request["name"], guess, planted, planted) for guess in guesses]
    memory = wire.make_memory()
    doorbell = await raw.give_rings(request, memory)
    ep = await connecting
    raw.use_rings(memory, 1, doorbell)
    await raw.write(wire.message(b"real"))
    assert bytes(await ep.recv()) == b"real"
    for intruder in intruders:
        assert_got_nothing(intruder)


async def test_an_intruder_alone_is_not_taken_for_the_listener(stage, planted):
    connecting, raw, request = await door_of_a_client(stage)
    intruder = raw.knock(request["name"], bytes(32), planted)
    await raw.say(ok=True)
    with pytest.raises(msgxfer.ConnectError, match="didn't arrive"):
        await connecting
    assert_got_nothing(intruder)


async def test_the_door_is_gone_once_the_connection_is_made(stage):
    connecting, raw, request = await door_of_a_client(stage)
    await raw.give_rings(request, wire.make_memory())
    await connecting
    with pytest.raises(ConnectionRefusedError):
        raw.knock(request["name"], request["secret"])


async def test_each_connection_has_a_new_name_and_secret(stage):
    values = []
    for _ in range(2):
        connecting, _, request = await door_of_a_client(stage)
        values += [request["name"], request["secret"][:16], request["secret"][16:]]
        connecting.cancel()
    assert len(set(values)) == 6


async def test_no_memory_is_given_before_the_token_is_proved(stage, link):
    raw = stage.dial(await link.listen(token="secret"))
    door = raw.unix_socket()
    door.bind(wire.door_address(name := os.urandom(16)))
    door.listen()
    await stage.greet(raw, challenge=bytes(32))
    await raw.say(name=name, secret=bytes(32))
    await raw.until_dropped()
    with pytest.raises(BlockingIOError):
        door.accept()


async def test_the_memory_has_no_name_and_no_descriptor_to_open(link):
    before = open_descriptors()
    await link.pair()
    mappings = re.findall(r"rw-s .* (/\S*msgxfer.*)", Path("/proc/self/maps").read_text())
    assert set(mappings) == {"/memfd:msgxfer (deleted)"}
    assert all(target.startswith("socket:") for _, target in open_descriptors() - before)
