"""However the coroutine of a waiting receive is ended, the message goes to the next one."""

import asyncio
import warnings
import weakref

import numpy as np
import pytest

from tests.support.memory import without_collector
from tests.support.tasks import start, turns


def throw_a_class(call):
    with pytest.raises(KeyError):
        call.throw(KeyError)


def throw_an_instance(call):
    with pytest.raises(KeyError, match="why"):
        call.throw(KeyError("why"))


def throw_a_class_and_its_argument(call):
    with warnings.catch_warnings(action="ignore"), pytest.raises(KeyError, match="why"):
        call.throw(KeyError, "why")


def send_a_value_and_close(call):
    call.send("ignored")
    call.close()


def close(call):
    call.close()


ENDINGS = [
    throw_a_class,
    throw_an_instance,
    throw_a_class_and_its_argument,
    send_a_value_and_close,
    close,
]


@pytest.mark.parametrize("end", ENDINGS)
@pytest.mark.parametrize("is_posted", [False, True])
@pytest.mark.parametrize("has_out", [False, True])
async def test_an_ended_receive_takes_nothing_and_keeps_no_array(pair, end, is_posted, has_out):
    client, server = pair
    out = np.zeros(3)
    call, kept = server.recv_into(out) if has_out else server.recv(), weakref.ref(out)
    call.send(None)
    if is_posted:
        await server.send("any other call posts it")
    assert server.stats.receives_waiting == 1
    with without_collector():
        end(call)
        assert server.stats.receives_waiting == 0
        await client.send(np.ones(3))
        assert (await server.recv()).tolist() == [1, 1, 1]
        assert not out.any()
        del out, call
        assert kept() is None


async def test_a_dropped_receive_takes_nothing(pair):
    client, server = pair
    call = server.recv()
    call.send(None)
    del call
    assert server.stats.receives_waiting == 0
    await client.send("kept")
    assert await server.recv() == "kept"


async def test_a_receive_that_another_tag_wakes_goes_on_waiting(pair):
    client, server = pair
    waiting = await start(server.recv("wanted"))
    for number in range(3):
        await client.send(number, "other")
        await turns(20)
    assert not waiting.done()
    await client.send("at last", "wanted")
    assert await asyncio.wait_for(waiting, 20) == "at last"
    assert [await server.recv("other") for _ in range(3)] == [0, 1, 2]
