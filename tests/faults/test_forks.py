"""A forked child can't use, hold or harm its parent's endpoints and listeners."""

import asyncio
import gc
import os
import traceback
import warnings

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.faults.traces import held
from tests.support.data import CLOG, assert_same, pattern
from tests.support.tasks import start


def in_a_fork(function):
    """Run `function` in a forked child, and fail if it does."""
    if (pid := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


async def with_a_busy_pair(parent, transport, misuse):
    """Fork with a message half sent, a receive waiting and a handshake under way."""
    before = held()
    options = transport.connect_options
    async with msgxfer.listen(transport.new_address(), **transport.listen_options) as listener:
        client, server = await asyncio.gather(
            msgxfer.connect(listener.address, **options), listener.accept()
        )
        sending, waiting = await start(client.send(pattern(CLOG))), await start(client.recv())
        connecting = await start(msgxfer.connect(listener.address, **options))

        def child():
            # UCX's own sockets stay open, but no connection's life depends on them.
            assert held() == before or transport.name == "ucx"
            misuse(transport, listener, client, server)

        in_a_fork(child)
        assert_same(await server.recv(), pattern(CLOG))
        await server.send("still here")
        assert await asyncio.gather(sending, waiting) == [None, "still here"]
        late = [await connecting, await msgxfer.connect(listener.address, **options)]
        await asyncio.gather(*[ep.close() for ep in (client, server, *late)])
    return "unharmed"


def use_everything(transport, listener, client, server):
    async def use():
        calls = [client.send(1), server.recv(), server.recv_any(), server.probe()]
        for call in [*calls, server.recv_into(np.empty(1)), listener.accept()]:
            with pytest.raises(RuntimeError, match="parent process"):
                await call
        assert client.closed

    asyncio.run(use())


def end_everything(transport, listener, client, server):
    async def end():
        await client.close()
        server.abort()
        await server.wait_closed()
        listener.stop()
        await listener.close()

    asyncio.run(end())


def collect_everything(transport, *inherited):
    """As when the child's interpreter shuts down."""
    warnings.simplefilter("error")
    for thing in inherited:
        thing.__del__()
    gc.collect()


def start_afresh(transport, *inherited):
    async def talk():
        async with (
            msgxfer.listen(transport.new_address(), echo, **transport.listen_options) as listener,
            msgxfer.connect(listener.address, **transport.connect_options) as ep,
        ):
            await ep.send(pattern(10**6))
            assert_same(await ep.recv(), pattern(10**6))

    if transport.name != "ucx":
        asyncio.run(talk())
        return
    with pytest.raises(msgxfer.ListenError, match="spawn or forkserver"):
        asyncio.run(talk())


@pytest.mark.parametrize(
    "misuse", [use_everything, end_everything, collect_everything, start_afresh]
)
async def test_whatever_the_child_does_the_parent_is_unharmed(link, transport, misuse):
    assert await link.child(with_a_busy_pair, transport, misuse).hear() == "unharmed"
