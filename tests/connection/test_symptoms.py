"""What the log says of a handler's end, of a handshake that is given up, and of the transport."""

import asyncio
import logging

import pytest

import msgxfer
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, turns, until

pytestmark = only("shm")


async def two_loops(ep):
    async with asyncio.TaskGroup() as group:
        group.create_task(ep.recv("a"))
        group.create_task(ep.recv("b"))


async def test_a_handler_with_a_task_group_ends_cleanly(link, caplog):
    listener = await link.listen(two_loops)
    for ending in ("close", "abort"):
        ep = await link.connect(listener.address)
        await turns(10)
        await ep.close() if ending == "close" else ep.abort()
        await asyncio.sleep(0.05)
        assert bool(caplog.records) == (ending == "abort")
    [record] = caplog.records
    assert "lost the connection" in record.getMessage() and not record.exc_info


async def test_a_local_client_that_gives_up_isnt_said_to_be_on_another_host(link, caplog):
    caplog.set_level(logging.DEBUG, "msgxfer")
    listener = await link.listen(lambda ep: ep.wait_closed())
    for count in range(25):
        connecting = await start(link.connect(listener.address))
        await turns(count)
        await cancel(connecting)
        await turns(20)
    await until(lambda: "hung up during the handshake" in caplog.text)
    assert "different hosts" not in caplog.text


@pytest.mark.parametrize(
    ("scheme", "said"),
    [
        ("", "over shm: both sides are on one host"),
        ("tcp://", "over tcp: the peer doesn't offer shared memory"),
        ("tcp://", "over tcp: the address says tcp://"),
    ],
)
async def test_the_choice_of_transport_is_explained(transport, caplog, scheme, said):
    caplog.set_level(logging.DEBUG, "msgxfer")
    async with (
        msgxfer.listen("127.0.0.1:0") as listener,
        msgxfer.connect(scheme + listener.address),
    ):
        (await listener.accept()).abort()
    assert said in caplog.text
