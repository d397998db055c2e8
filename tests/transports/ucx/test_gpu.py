"""GPU frames go to UCX as device buffers, or through the host where UCX has no CUDA support.

The real UCX can't reach the stand-in GPU's memory, so `device_calls` shows it the bytes behind
each device pointer. That checks what msgxfer hands to UCX and when, and not UCX's CUDA lanes.
"""

import numpy as np
import pytest

import msgxfer
from msgxfer.transports.ucx import library as ucx_library
from msgxfer.transports.ucx.worker import Worker
from tests.gpu.conftest import gpu, is_real, simulated
from tests.gpu.test_round_trips import exchange
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start, until

__all__ = ["gpu", "is_real", "simulated"]

pytestmark = [only("ucx"), pytest.mark.asyncio(loop_factories=["asyncio"])]


@pytest.fixture
def device_calls(simulated, monkeypatch):
    """The direction and address of each device buffer that UCX is given."""
    api, calls = ucx_library.load(), []
    real_array = api.Array

    def array(memory):
        if not real_array(memory).cuda:
            return real_array(memory)
        block = simulated.machine.find(memory.address)
        return real_array(block.truth[memory.address - block.address :][: memory.nbytes])

    def record(name):
        method = getattr(Worker, name)

        def recorded(worker, memory):
            if hasattr(memory, "__cuda_array_interface__"):
                calls.append((name, memory.address))
            return method(worker, memory)

        monkeypatch.setattr(Worker, name, recorded)

    monkeypatch.setattr(api, "Array", array)
    monkeypatch.setattr(ucx_library, "has_cuda", lambda context: True)
    record("send")
    record("receive")
    return calls


async def test_with_whatever_this_ucx_supports(gpu, pair):
    host = pattern(11 * MiB + 5)
    assert_same(gpu.peek(await exchange(pair, gpu.upload(host), pair[1].recv())), host)
    assert pair[0].stats.bytes_by_channel["ucx"] == host.nbytes


@pytest.mark.parametrize(("step", "out_step"), [(1, 1), (2, 3)])
async def test_no_host_staging_and_each_end_follows_its_stream(
    simulated, device_calls, link, step, out_step
):
    gpu, (sender, receiver) = simulated, await link.pair()
    host, stale = pattern(9 * MiB * step), pattern(9 * MiB * out_step, 1)
    whole, destination = gpu.upload(0 * host), gpu.upload(0 * stale)
    streams = gpu.stream(), gpu.stream()
    kernels = list(map(gpu.fill_later, streams, (whole, destination), (host, stale)))
    with streams[0]:
        sending = await start(sender.send(whole[::step]))
    with streams[1]:
        receiving = await start(receiver.recv_into(destination[::out_step]))
    for kernel in kernels:
        await assert_waiting(sending, receiving)
        kernel.release()
    await sending
    await receiving
    assert not gpu.machine.host_copies
    assert [name for name, _ in sorted(device_calls)] == ["receive"] * 3 + ["send"] * 3
    callers = [gpu.machine.find(array.data.ptr) for array in (whole, destination)]
    assert not any(gpu.machine.find(address) in callers for _, address in device_calls)
    stale[::out_step] = host[::step]
    assert_same(gpu.peek(destination), stale)


async def test_host_and_gpu_frames_in_one_message_and_across_devices(simulated, device_calls, link):
    gpu, pair = simulated, await link.pair()
    host = [pattern(size, size) for size in (100, 5 * MiB, 2 * MiB, 300, 7)]
    sent = [gpu.upload(array) if index % 2 else array for index, array in enumerate(host)]
    got = await exchange(pair, sent, pair[1].recv())
    assert_same([gpu.peek(array) if index % 2 else array for index, array in enumerate(got)], host)
    assert_same(await exchange(pair, sent, pair[1].recv(device="cpu")), host)
    assert_same(gpu.peek(await exchange(pair, host[1], pair[1].recv(device="cuda"))), host[1])
    assert {name for name, _ in device_calls} == {"send", "receive"}


async def test_a_chunk_on_its_way_to_a_cancelled_out_is_saved(
    simulated, device_calls, link, monkeypatch
):
    monkeypatch.setenv("UCX_TLS", "tcp")  # Here a fetch needs the sender's loop, so it takes turns.
    gpu, (sender, receiver) = simulated, await link.pair()
    host, out = pattern(9 * MiB), gpu.upload(np.zeros(9 * MiB, np.uint8))
    receiving = await start(receiver.recv_into(out))
    real_receive = Worker.receive

    def receive_and_cancel(worker, memory):
        receiving.cancel()
        return real_receive(worker, memory)

    monkeypatch.setattr(Worker, "receive", receive_and_cancel)
    sending = await start(sender.send(gpu.upload(host)))
    await until(receiving.cancelled)
    assert_same(await receiver.recv(device="cpu"), host)
    await sending
    assert [name for name, _ in device_calls].count("receive") == 1
    assert not gpu.peek(out).any()


async def test_a_full_device_costs_the_sender_one_message_and_the_receiver_none(
    simulated, device_calls, link
):
    gpu, pair = simulated, await link.pair()
    host = pattern(5 * MiB)
    array, out = gpu.upload(host), gpu.upload(0 * host)
    with gpu.memory_limit(1000):
        with pytest.raises(msgxfer.DeviceError):
            await pair[0].send(array)
        await exchange(pair, host, pair[1].recv_into(out))
    assert_same(gpu.peek(out), host)
