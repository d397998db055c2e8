"""A receiver that does something else between receives keeps the GPU channel."""

import asyncio

import numpy as np
import pytest

from msgxfer.transports.shm.gpu import receiving
from tests.gpu.harness import carried, exchange
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start, until

pytestmark = [only("shm"), pytest.mark.usefixtures("small_slots")]
SIZE = 9 * MiB + 3


async def test_a_receive_is_waited_for(gpu, pair, monkeypatch):
    monkeypatch.setattr(receiving, "PATIENCE_SECONDS", 600)
    out = gpu.upload(np.zeros(SIZE, np.uint8))
    sending = await start(pair[0].send(gpu.upload(pattern(SIZE))))
    await pair[1].probe()
    await assert_waiting(sending)
    await asyncio.wait_for(asyncio.gather(pair[1].recv_into(out), sending), 20)
    assert_same(gpu.peek(out), pattern(SIZE))
    assert carried(*pair) == SIZE


async def test_a_receive_that_comes_after_the_start_was_declined_gets_the_rest(simulated, pair):
    gpu, pause = simulated, simulated.machine.pause_copies()
    sending = await start(pair[0].send(gpu.upload(pattern(SIZE))))
    await until(lambda: pause.reached)
    late = await start(pair[1].recv())
    pause.release()
    assert_same(gpu.peek(await late), pattern(SIZE))
    await sending
    assert carried(*pair) == SIZE - 2 * MiB


@pytest.mark.parametrize("then", ["recv", "cpu", "recv_into"])
async def test_after_a_recv_on_a_gpu_the_next_message_lands_there(simulated, pair, then):
    gpu, receiver, out = simulated, pair[1], simulated.upload(np.zeros(SIZE, np.uint8))
    await exchange(pair, out, receiver.recv())
    array = gpu.upload(pattern(SIZE))
    before = len(gpu.machine.host_copies)
    late = (
        receiver.recv_into(out)
        if then == "recv_into"
        else receiver.recv(device="cpu" if then == "cpu" else None)
    )
    got = await exchange(pair, array, late, receive_first=False)
    assert (len(gpu.machine.host_copies) == before) == (then == "recv")
    assert_same(got if then == "cpu" else gpu.peek(got), pattern(SIZE))
    assert carried(*pair) == 2 * SIZE


@pytest.mark.parametrize("doubt", ["full", "busy", "other stream", "cpu", "recv_into"])
async def test_in_any_doubt_it_lands_on_the_host(simulated, pair, doubt):
    gpu, (sender, receiver) = simulated, pair
    with (stream := gpu.stream()):
        array, out = gpu.upload(pattern(SIZE)), gpu.upload(pattern(SIZE, 1))
    kept = [await exchange(pair, array, receiver.recv())]
    if doubt in ("cpu", "recv_into"):
        last = receiver.recv(device="cpu") if doubt == "cpu" else receiver.recv_into(out)
        kept.append(await exchange(pair, array, last))
    elif doubt == "other stream":
        with stream:
            kept.append(await exchange(pair, array, receiver.recv()))
    elif doubt == "busy":
        gpu.hold(gpu.cupy.cuda.Stream.null)
    before = carried(*pair)
    with gpu.memory_limit(MiB if doubt == "full" else 0):
        with stream:
            sending = await start(sender.send(array))
        await asyncio.wait_for(sending, 20)
        await sender.send(None, "behind it")
        await receiver.recv("behind it")
    assert_same(await receiver.recv(device="cpu"), pattern(SIZE))
    assert carried(*pair) == before
