"""`retry_for`: a client may start before its server is ready."""

import asyncio
import socket

import pytest

import msgxfer
from msgxfer import sync
from tests.conformance.programs import echo
from tests.support.commands import refusing_address
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start


@pytest.fixture(params=["tcp", "unix", "shm"])
def vacant(request, transport_directory):
    if request.param != "tcp":
        return f"{request.param}://{transport_directory}/late.sock"
    with refusing_address() as address:
        return address


async def test_a_client_that_starts_first_connects(vacant):
    connecting = await start(msgxfer.connect(vacant, retry_for=30))
    await assert_waiting(connecting)
    async with msgxfer.listen(vacant, echo), await connecting as ep:
        await ep.send("early")
        assert await ep.recv() == "early"


async def test_a_blocking_client_that_starts_first_connects(vacant):
    def ask():
        with sync.connect(vacant, retry_for=30) as ep:
            ep.send("early")
            return ep.recv()

    asking = await start(asyncio.to_thread(ask))
    await assert_waiting(asking)
    async with msgxfer.listen(vacant, echo):
        assert await asking == "early"


async def test_it_gives_up_with_the_last_cause(vacant):
    with pytest.raises(msgxfer.ConnectError, match=r"nobody is listening.*tried for 0\.1 s"):
        await msgxfer.connect(vacant, retry_for=0.1)


async def test_a_wrong_token_is_not_tried_again():
    async with msgxfer.listen("127.0.0.1:0", echo, token="one") as listener, asyncio.timeout(10):
        with pytest.raises(msgxfer.AuthenticationError):
            await msgxfer.connect(listener.address, token="other", retry_for=60)


async def listen_and_compute(parent):
    async with msgxfer.listen("127.0.0.1:0", echo) as listener:
        parent.tell(listener.address)
        parent.block()
        await parent.hear()


@only("tcp")
async def test_a_server_that_is_blocked_for_a_while(link):
    child = link.child(listen_and_compute)
    address = await child.hear()
    connecting = await start(msgxfer.connect(address, connect_timeout=0.2, retry_for=30))
    await asyncio.sleep(0.5)
    child.tell()
    async with await connecting as ep:
        await ep.send("at last")
        assert await ep.recv() == "at last"


async def test_a_proxy_that_hangs_up_is_tried_again():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        connecting = await start(msgxfer.connect(proxy.getsockname(), retry_for=30))
        async with asyncio.timeout(10):
            for _ in range(3):
                (await asyncio.get_running_loop().sock_accept(proxy))[0].close()
        assert connecting.cancel()
        await asyncio.wait([connecting])


@pytest.mark.parametrize("value", [-1, float("nan"), "5", None])
def test_a_bad_value_is_named(value):
    with pytest.raises((TypeError, ValueError), match="retry_for"):
        msgxfer.connect("127.0.0.1:1", retry_for=value)
