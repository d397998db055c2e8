"""Which device a message arrives on, and what happens when that can't be."""

import asyncio
import contextlib
import os
import re
import sys
import tracemalloc

import numpy as np
import pytest

import msgxfer
from tests.gpu.harness import Interface, exchange, open_gpu
from tests.support import commands
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import start

on_tcp = only("tcp")
either_order = pytest.mark.parametrize("receive_first", [True, False])


@on_tcp
@either_order
async def test_device_overrides_where_arrays_left_from(gpu, pair, receive_first):
    host = np.asfortranarray(pattern(3 * MiB).reshape(3, -1))
    got = await exchange(pair, gpu.upload(host), pair[1].recv(device="cpu"), receive_first)
    assert_same(got, host)
    got = await exchange(pair, host, pair[1].recv(device="cuda"), receive_first)
    assert_same(gpu.peek(got), host)
    assert got.flags.f_contiguous
    got = await exchange(pair, pattern(9), pair[1].recv(device="cuda:0"), receive_first)
    assert_same(gpu.peek(got), pattern(9))


@on_tcp
async def test_what_no_gpu_library_has_stays_on_the_host(gpu, pair):
    masked = np.ma.masked_less(np.arange(5), 2)
    others = [np.ma.getmask(masked), np.float32(2), b"b" * MiB, "s" * 5000, np.array([None, 1])]
    receiving = pair[1].recv_any(device="cuda")
    _, got = await exchange(pair, [np.arange(3), others, masked], receiving)
    assert_same(gpu.peek(got[0]), np.arange(3))
    assert_same(got[1], others)
    assert got[2].tolist() == [None, None, 2, 3, 4]


@on_tcp
async def test_the_device_is_the_one_that_was_current_when_the_call_started(two_gpus, pair):
    gpu, (sender, receiver) = two_gpus, pair
    with gpu.cupy.cuda.Device(1):
        on_second = gpu.upload(pattern(200))
        receiving = await start(receiver.recv())
    await sender.send([gpu.upload(pattern(100)), on_second[::2]])
    got = await receiving
    assert [array.device.id for array in got] == [1, 1]
    assert_same([gpu.peek(array) for array in got], [pattern(100), pattern(200)[::2]])
    assert (await exchange(pair, on_second, receiver.recv())).device.id == 0
    assert (await exchange(pair, pattern(9), receiver.recv(device="cuda:1"))).device.id == 1
    await exchange(pair, pattern(200, 1), receiver.recv_into(on_second))
    assert_same(gpu.peek(on_second), pattern(200, 1))
    assert gpu.cupy.cuda.Device().id == 0


@on_tcp
async def test_no_context_is_made_on_a_device_that_is_not_used(simulated, pair):
    gpu = simulated
    gpu.cupy.cuda.Device(1).use()
    array = gpu.upload(pattern(100))
    gpu.hold(gpu.cupy.cuda.Stream.null).release()
    assert_same(gpu.peek(await exchange(pair, array, pair[1].recv())), pattern(100))
    assert gpu.machine.contexts == {1}


@on_tcp
@either_order
async def test_a_full_device_leaves_the_message_queued(gpu, pair, receive_first):
    message = {"big": gpu.upload(pattern(9 * MiB))}
    with gpu.memory_limit(4 * MiB), pytest.raises(msgxfer.DeviceError, match='device="cpu"'):
        await exchange(pair, message, pair[1].recv(), receive_first)
    assert_same(gpu.peek((await pair[1].recv())["big"]), pattern(9 * MiB))


@on_tcp
@pytest.mark.parametrize("dtype", ["U3", ">f4", "M8[s]"])
async def test_a_dtype_that_cupy_lacks_leaves_the_message_queued(gpu, pair, dtype):
    with pytest.raises(msgxfer.DeviceError, match=r'dtype.*device="cpu"'):
        await exchange(pair, np.zeros(3, dtype), pair[1].recv(device="cuda"))
    assert_same(await pair[1].recv(), np.zeros(3, dtype))


async def receive_without_a_gpu(ep, parent, lacks):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with open_gpu(False) if lacks == "cupy" else contextlib.nullcontext():
        if lacks != "gpu":
            sys.modules[lacks] = None
        return await hear_complaints(ep, parent)


async def hear_complaints(ep, parent):
    parent.tell()
    complaints = []
    for device in [None, None, "cuda"]:
        with pytest.raises(msgxfer.DeviceError) as caught:
            await ep.recv(device=device)
        complaints.append(str(caught.value))
    return complaints, await ep.recv(device="cpu"), await ep.recv()


@on_tcp
@pytest.mark.parametrize(
    ("lacks", "cause"),
    [
        ("cupy", r"CuPy .*`cuda\d*` extra"),
        ("cuda.bindings.driver", r"cuda-bindings .*`cuda\d*` extra"),
        ("gpu", "no GPU"),
    ],
)
async def test_a_receiver_without_a_gpu_is_told_the_way_out(gpu, link, lacks, cause):
    ep, child = await link.peer(receive_without_a_gpu, lacks)
    await child.hear()
    await ep.send({"a": gpu.upload(pattern(5 * MiB))})
    await ep.send(["host", pattern(10)])
    complaints, *messages = await child.hear()
    assert all(re.search(cause, text) and 'device="cpu"' in text for text in complaints)
    assert_same(messages, [{"a": pattern(5 * MiB)}, ["host", pattern(10)]])


def test_sending_without_cupy_names_the_extra(gpu, monkeypatch):
    producer = Interface(gpu.upload(np.arange(3)))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(msgxfer.SerializationError, match=r"`cuda\d*` extra"):
            msgxfer.serialize(producer)


def test_deserialize_names_a_missing_device(gpu):
    header, frames = msgxfer.serialize(gpu.upload(np.arange(3)))
    with pytest.raises(msgxfer.DeviceError, match="number of GPUs"):
        msgxfer.deserialize(header, frames, device="cuda:999")
    with pytest.raises(msgxfer.DeviceError, match="rocm:0"):
        msgxfer.deserialize(header.replace(b"cuda:0", b"rocm:0"), frames)
    with open_gpu(False, devices=0), pytest.raises(msgxfer.DeviceError, match="no GPU"):
        msgxfer.deserialize(header, frames)


@on_tcp
async def test_a_gpu_message_that_cannot_be_rebuilt_fails_only_its_receive(gpu, pair, monkeypatch):
    (sender, receiver), ml_dtypes = pair, pytest.importorskip("ml_dtypes")
    receiving = await start(receiver.recv())
    sending = await start(sender.send(gpu.upload(np.ones(3, ml_dtypes.bfloat16))))
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(msgxfer.SerializationError, match="ml_dtypes"):
        await receiving
    await sending
    assert await exchange(pair, "next", receiver.recv()) == "next"


@on_tcp
async def test_a_posted_receive_needs_no_host_array(gpu, pair):
    host = pattern(48 * MiB)
    source, out = gpu.upload(host), gpu.upload(np.zeros_like(host))
    # The stand-in's device memory is host memory, so have its pool hold a block already.
    gpu.cupy.ndarray(host.shape, host.dtype)
    tracemalloc.start()
    try:
        await exchange(pair, source, pair[1].recv_into(out))
        got = await exchange(pair, source, pair[1].recv())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * MiB
    assert_same([gpu.peek(got), gpu.peek(out)], [host, host])


async def host_traffic(sender, receiver):
    for message in [np.arange(5), {"a": pattern(MiB)[::2]}, b"bytes"]:
        got = await asyncio.gather(receiver.recv(), sender.send(message))
        assert_same(got[0], message)
        assert_same(msgxfer.deserialize(*msgxfer.serialize(message)), message)


@on_tcp
async def test_host_traffic_does_not_start_cuda(simulated, pair):
    await host_traffic(*pair)
    assert not simulated.machine.is_driver_started
    simulated.cupy.cuda.runtime.getDeviceCount()
    await host_traffic(*pair)
    assert not simulated.machine.contexts


HOST_ONLY = """
import asyncio, ctypes, cupy, msgxfer
from tests.gpu.test_devices import host_traffic

async def main():
    async with msgxfer.listen("127.0.0.1:0") as listener:
        async with msgxfer.connect(listener.address) as a, await listener.accept() as b:
            await host_traffic(a, b)

asyncio.run(main())
try:
    print(cupy.cuda.driver.ctxGetCurrent())
except RuntimeError:
    print(0)
"""


def test_host_traffic_with_the_real_cupy_imported(request):
    path = os.pathsep.join([str(request.config.rootpath), *sys.path])
    done = commands.run("-c", HOST_ONLY, PYTHONPATH=path)
    assert commands.output_of(done) == "0\n"


@only("shm")
@either_order
async def test_moved_arrays_beside_gpu_arrays(gpu, pair, receive_first):
    for device in [None, "cuda"]:
        shared = msgxfer.shared_empty(MiB, np.uint8)
        shared[:] = pattern(MiB)
        receiving = pair[1].recv(device=device)
        receiving = await start(receiving) if receive_first else receiving
        await pair[0].send([shared, gpu.upload(pattern(3 * MiB))], move=True)
        moved, on_gpu = await receiving
        assert_same(gpu.peek(moved) if device else moved, pattern(MiB))
        assert_same(gpu.peek(on_gpu), pattern(3 * MiB))
