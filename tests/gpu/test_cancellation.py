"""A cancelled call loses nothing, waits for no kernel, and touches its array no more."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import msgxfer
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, turns, until

on_tcp = only("tcp")
SIZE = 15 * MiB
LONG = 60 * MiB


def overwrite(gpu, array, host):
    stream = gpu.stream()
    gpu.fill_later(stream, array, host).release()
    stream.synchronize()


@only("tcp", "shm")
@pytest.mark.parametrize("first", ["recv", "recv_into", "strided"])
async def test_a_receive_cancelled_at_any_stage_passes_its_message_on(
    tiny_chunks, gpu, pair, first
):
    sender, receiver = pair
    host, wiped = pattern(20_000), np.zeros(40_000, np.uint8)
    array, whole = gpu.upload(host), gpu.upload(wiped)
    out = whole[::2] if first == "strided" else whole[:20_000]
    seconds = itertools.cycle(
        [
            lambda: receiver.recv(),
            lambda: receiver.recv(device="cuda:0"),
            lambda: receiver.recv_into(gpu.upload(0 * host)),
        ]
    )
    cancelled = 0
    for stage in range(0, 60, 2):
        receiving = await start(receiver.recv() if first == "recv" else receiver.recv_into(out))
        sending = await start(sender.send(array))
        for _ in range(stage):
            await asyncio.sleep(0 if stage < 20 else 1e-4)
            if receiving.done():
                break
        if await cancel(receiving):
            cancelled += 1
            overwrite(gpu, whole, wiped)
            assert_same(gpu.peek(await next(seconds)()), host)
            assert_same(gpu.peek(whole), wiped)
        else:
            assert_same(gpu.peek(receiving.result()), host)
        await sending
    assert cancelled


@on_tcp
@pytest.mark.parametrize("size", [100, SIZE])
async def test_cancelling_recv_into_does_not_wait_for_the_kernel(gpu, pair, size):
    sender, receiver = pair
    out, stream = gpu.upload(pattern(size, 1)), gpu.stream()
    kernel = gpu.hold(stream)
    with stream:
        receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(pattern(size)))
    await assert_waiting(receiving)
    assert await cancel(receiving)
    assert_same(await receiver.recv(), pattern(size))
    await sending
    kernel.release()
    stream.synchronize()
    await asyncio.sleep(0.05)
    assert_same(gpu.peek(out), pattern(size, 1))


@on_tcp
async def test_what_had_reached_out_is_saved(gpu, pair):
    sender, receiver = pair
    host = pattern(LONG)
    out = gpu.upload(np.zeros_like(host))
    receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(host))
    while not gpu.peek(out[3 * MiB : 3 * MiB + 8]).any():
        await turns(1)
    assert await cancel(receiving)
    overwrite(gpu, out, np.zeros_like(host))
    assert_same(await receiver.recv(), host)
    await sending
    assert not gpu.peek(out).any()


@on_tcp
async def test_cancelling_a_send_does_not_wait_for_the_kernel(gpu, pair):
    sender, receiver = pair
    array = gpu.upload(pattern(100))
    gpu.hold(gpu.cupy.cuda.Stream.null)
    assert await cancel(await start(sender.send(array)))
    await sender.send("next")
    assert await receiver.recv() == "next"


@on_tcp
async def test_a_withdrawn_send_leaves_its_receive_waiting(gpu, pair):
    sender, receiver = pair
    array, out = gpu.upload(pattern(LONG)), gpu.upload(np.zeros(LONG, np.uint8))
    receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(array))
    while not gpu.peek(out[:8]).any():
        await turns(1)
    assert await cancel(sending)
    await sender.send(pattern(LONG, 1))
    assert_same(gpu.peek(await receiving), pattern(LONG, 1))


@on_tcp
@pytest.mark.parametrize("ending", ["cancel", "abort"])
@pytest.mark.parametrize("call", ["send", "recv_into"])
async def test_a_copy_that_is_running_ends_before_the_call_does(simulated, pair, call, ending):
    gpu, (sender, receiver) = simulated, pair
    array = gpu.upload(pattern(LONG))
    pause = gpu.machine.pause_copies()
    ep = sender if call == "send" else receiver
    calling = await start(getattr(ep, call)(array))
    other = await start(asyncio.sleep(0) if call == "send" else sender.send(pattern(LONG)))
    await until(lambda: pause.reached)
    timer = threading.Timer(0.2, pause.release)
    timer.start()
    calling.cancel() if ending == "cancel" else ep.abort()
    await asyncio.gather(calling, return_exceptions=True)
    streams = {copy.queue for copy in gpu.machine.host_copies}
    assert not any(stream.steps for stream in streams)
    count = len(gpu.machine.host_copies)
    await asyncio.sleep(0.05)
    assert len(gpu.machine.host_copies) == count
    timer.join()
    other.cancel()
    await asyncio.gather(other, return_exceptions=True)


@on_tcp
@pytest.mark.parametrize("call", ["recv", "recv_into"])
async def test_failing_copies_to_the_gpu_lose_nothing(simulated, pair, call):
    gpu, (sender, receiver) = simulated, pair
    out = gpu.upload(np.zeros(SIZE, np.uint8))
    gpu.machine.copies_until_failure["to device"] = 2
    receiving = receiver.recv(device="cuda") if call == "recv" else receiver.recv_into(out)
    receiving = await start(receiving)
    await sender.send(pattern(SIZE))
    with pytest.raises(msgxfer.DeviceError, match="CUDA_ERROR_UNKNOWN"):
        await receiving
    assert_same(await receiver.recv(), pattern(SIZE))


@on_tcp
async def test_a_failed_copy_from_the_gpu_withdraws_the_message(simulated, pair):
    gpu, (sender, receiver) = simulated, pair
    gpu.machine.copies_until_failure["to host"] = 5
    receiving = await start(receiver.recv(device="cpu"))
    with pytest.raises(msgxfer.DeviceError, match="CUDA_ERROR_UNKNOWN"):
        await sender.send(gpu.upload(pattern(SIZE)))
    await sender.send("next")
    assert await receiving == "next"
