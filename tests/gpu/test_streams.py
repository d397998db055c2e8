"""Transfers are ordered after the caller's stream, and after nothing else."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import msgxfer
from msgxfer.ucp._buffers import flat_bytes
from tests.gpu.harness import DLPack, Interface
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start

on_tcp = only("tcp")
SIZE = 11 * MiB
PRODUCERS = ["cupy", "default stream", "interface", "old interface", "no stream", "dlpack"]


def zeros(gpu, size=SIZE):
    return gpu.upload(np.zeros(size, np.uint8))


def stream_for(gpu, producer):
    is_default = producer in ("default stream", "no stream")
    return gpu.cupy.cuda.Stream.null if is_default else gpu.stream()


async def start_on(stream, producer, call, array):
    """Start `call(array)` so that only this kind of producer's own rules lead to the stream."""
    if producer == "interface":
        return await start(call(Interface(array, stream=stream.ptr)))
    if producer == "no stream":  # As Numba's arrays have.
        return await start(call(Interface(array, stream=None)))
    if producer == "dlpack":
        return await start(call(DLPack(array, stream)))
    if producer == "old interface":
        array = Interface(array, version=2)
        del array.__cuda_array_interface__["stream"]
    with stream:
        return await start(call(array))


@on_tcp
@pytest.mark.parametrize("producer", PRODUCERS)
async def test_send_comes_after_the_kernel_that_fills_the_array(gpu, pair, producer):
    sender, receiver = pair
    array, stream = zeros(gpu), stream_for(gpu, producer)
    kernel = gpu.fill_later(stream, array, pattern(SIZE))
    sending = await start_on(stream, producer, sender.send, array)
    await assert_waiting(sending)
    kernel.release()
    assert_same(await receiver.recv(device="cpu"), pattern(SIZE))
    await sending


@on_tcp
@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("receive_first", [True, False])
async def test_recv_into_comes_after_the_kernel_that_reads_out(gpu, pair, producer, receive_first):
    sender, receiver = pair
    out, saved, stream = gpu.upload(pattern(SIZE, 1)), zeros(gpu), stream_for(gpu, producer)
    if not receive_first:
        await sender.send(pattern(SIZE))
    kernel = gpu.copy_later(stream, saved, out)
    receiving = await start_on(stream, producer, receiver.recv_into, out)
    sending = await start(sender.send(pattern(SIZE)) if receive_first else asyncio.sleep(0))
    await assert_waiting(receiving)
    kernel.release()
    await asyncio.gather(sending, receiving)
    assert_same(gpu.peek(out), pattern(SIZE))
    stream.synchronize()
    assert_same(gpu.peek(saved), pattern(SIZE, 1))


@on_tcp
async def test_recv_spares_freed_memory_that_a_queued_kernel_still_reads(gpu, pair):
    sender, receiver = pair
    saved, stream = zeros(gpu, MiB), gpu.stream()
    with stream:
        temporary = gpu.cupy.asarray(pattern(MiB, 1))
        address = temporary.data.ptr
        kernel = gpu.copy_later(stream, saved, temporary)
        del temporary
        receiving = await start(receiver.recv(device="cuda"))
    await sender.send(pattern(MiB))
    await assert_waiting(receiving)
    kernel.release()
    got = await receiving
    assert got.data.ptr == address, "it should come from the pool of the receive's stream"
    assert_same(gpu.peek(got), pattern(MiB))
    stream.synchronize()
    assert_same(gpu.peek(saved), pattern(MiB, 1))


@on_tcp
async def test_unrelated_streams_and_later_work_are_not_waited_for(gpu, pair):
    sender, receiver = pair
    array, out, stream = gpu.upload(pattern(SIZE)), zeros(gpu), gpu.stream()
    gpu.hold(gpu.cupy.cuda.Stream.null)
    gpu.hold(gpu.stream())
    with stream:
        calls = [await start(receiver.recv_into(out)), await start(sender.send(array))]
    gpu.hold(stream)
    await asyncio.wait_for(asyncio.gather(*calls), 10)
    assert_same(gpu.peek(out), pattern(SIZE))


@on_tcp
@pytest.mark.parametrize("lead", [None, pattern(MiB)[::2]], ids=["alone", "behind a host view"])
async def test_a_running_kernel_holds_up_no_other_tag(gpu, pair, lead):
    sender, receiver = pair
    # Too large to go inside a message that has begun.
    slow, quick, stream = zeros(gpu, 100), gpu.upload(pattern(2 * MiB)), gpu.stream()
    kernel = gpu.fill_later(stream, slow, pattern(100))
    with stream:
        first = await start(sender.send([lead, slow], "slow"))
    second = await start(sender.send("behind it", "slow"))
    await asyncio.wait_for(sender.send(quick, "quick"), 10)
    assert_same(await receiver.recv("quick", device="cpu"), pattern(2 * MiB))
    kernel.release()
    assert_same(await receiver.recv("slow", device="cpu"), [lead, pattern(100)])
    assert await receiver.recv("slow") == "behind it"
    await asyncio.gather(first, second)


@on_tcp
async def test_many_sends_whose_kernels_end_one_by_one(gpu, pair):
    sender, receiver = pair
    stream, arrays = gpu.stream(), [zeros(gpu, 10) for _ in range(40)]
    kernels, sends = [], []
    for tag, array in enumerate(arrays):
        kernels.append(gpu.fill_later(stream, array, pattern(10, tag)))
        with stream:
            sends.append(await start(sender.send(array, tag)))
    async with asyncio.timeout(20):
        for tag, kernel in enumerate(kernels):
            kernel.release()
            assert_same(await receiver.recv(tag, device="cpu"), pattern(10, tag))
    await asyncio.gather(*sends)


@on_tcp
@pytest.mark.parametrize("order", [1, -1])
async def test_one_message_waits_for_each_of_its_streams(gpu, pair, order):
    sender, receiver = pair
    arrays, streams = [zeros(gpu, 100), zeros(gpu, 100)], [gpu.stream(), gpu.stream()]
    kernels = [gpu.fill_later(streams[i], arrays[i], pattern(100, i)) for i in range(2)]
    message = [Interface(arrays[i], stream=streams[i].ptr) for i in range(2)]
    sending = await start(sender.send(message))
    for kernel in kernels[::order]:
        await assert_waiting(sending)
        kernel.release()
    assert_same(await receiver.recv(device="cpu"), [pattern(100, 0), pattern(100, 1)])
    await sending


@on_tcp
async def test_a_dlpack_producer_that_refuses_streams_is_followed_on_the_default_one(gpu, pair):
    class AsTensorFlow(DLPack):
        def __dlpack__(self, *, stream=None, max_version=None):
            if stream is not None:
                raise RuntimeError("no stream is supported")
            return super().__dlpack__(stream=-1)

    array, stream = zeros(gpu, 100), gpu.cupy.cuda.Stream.null
    kernel = gpu.fill_later(stream, array, pattern(100))
    sending = await start(pair[0].send(AsTensorFlow(array, stream)))
    await assert_waiting(sending)
    kernel.release()
    assert_same(await pair[1].recv(device="cpu"), pattern(100))
    await sending


@on_tcp
@pytest.mark.parametrize("library", ["cupy", "torch"])
async def test_ucp_follows_the_stream_of_the_arrays_own_gpu(two_gpus, pair, library, request):
    gpu = two_gpus
    with gpu.cupy.cuda.Device(1), contextlib.ExitStack() as current:
        array = memory = zeros(gpu, 100)
        stream = gpu.stream()
        kernel = gpu.fill_later(stream, memory, pattern(100))
        if library == "cupy":
            current.enter_context(stream)
        else:
            torch = request.getfixturevalue("torch")
            array = torch.as_tensor(Interface(memory, stream=None), device=torch.device("cuda:1"))
            current.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, 1)))
        with gpu.cupy.cuda.Device(0):
            sending = await start(pair[0].send(flat_bytes(array)))
    await assert_waiting(sending)
    kernel.release()
    assert_same(await pair[1].recv(device="cpu"), pattern(100))
    await sending


@on_tcp
async def test_many_dlpack_arrays_do_not_take_a_thread_each(simulated, pair):
    gpu, (sender, receiver) = simulated, pair
    array, stream = zeros(gpu, 100), gpu.stream()
    kernel = gpu.fill_later(stream, array, pattern(100))
    before = set(threading.enumerate())
    sending = await start(sender.send([DLPack(array, stream) for _ in range(50)]))
    assert len(set(threading.enumerate()) - before) <= 1  # An idle one may be used again.
    kernel.release()
    assert_same(await receiver.recv(device="cpu"), [pattern(100)] * 50)
    await sending


@on_tcp
async def test_the_dlpack_arrays_of_a_message_share_one_stream(gpu, pair):
    named = set()

    class Telling(DLPack):
        def __dlpack__(self, **options):
            named.add(options["stream"])
            return super().__dlpack__(**options)

    sender, receiver = pair
    stream, outs = gpu.stream(), [zeros(gpu, 100) for _ in range(50)]
    await sender.send([Telling(gpu.upload(pattern(100, n)), stream) for n in range(50)])
    assert len(named) == 1
    named.clear()
    await receiver.recv_into([Telling(out, stream) for out in outs])
    assert len(named) == 1
    assert_same([gpu.peek(out) for out in outs], [pattern(100, n) for n in range(50)])


@on_tcp
async def test_a_dlpack_array_does_not_wait_for_the_kernel_of_an_earlier_message(gpu, pair):
    sender, receiver = pair
    slow, quick, stream = zeros(gpu, 100), gpu.upload(pattern(50)), gpu.stream()
    kernel = gpu.fill_later(stream, slow, pattern(100))
    first = await start(sender.send(DLPack(slow, stream), "slow"))
    await asyncio.wait_for(sender.send(DLPack(quick, gpu.stream()), "quick"), 10)
    kernel.release()
    assert_same(await receiver.recv("slow", device="cpu"), pattern(100))
    await first


async def test_the_source_may_be_overwritten_when_send_returns(gpu, pair):
    sender, receiver = pair
    array, stream = gpu.upload(pattern(SIZE)), gpu.stream()
    await sender.send(array)
    gpu.fill_later(stream, array, pattern(SIZE, 1)).release()
    stream.synchronize()
    assert_same(await receiver.recv(device="cpu"), pattern(SIZE))


@on_tcp
async def test_the_callers_current_stream_is_left_alone(gpu, pair):
    sender, receiver = pair
    array = gpu.upload(pattern(100))
    receiving = await start(receiver.recv())
    stream = gpu.stream().use()
    try:
        await sender.send(array[::2])
        await receiving
        assert gpu.cupy.cuda.get_current_stream() is stream
    finally:
        gpu.cupy.cuda.Stream.null.use()


def test_serialize_and_deserialize_are_ordered_too(gpu):
    array, stream = zeros(gpu), gpu.stream()
    gpu.fill_later(stream, array, pattern(SIZE)).release()
    with stream:
        header, frames = msgxfer.serialize(array)
    assert_same(np.asarray(frames[0]), pattern(SIZE))
    got = msgxfer.deserialize(header, frames)
    frames[0][:] = bytes(SIZE)
    assert_same(gpu.peek(got), pattern(SIZE))


@on_tcp
async def test_a_stream_ordered_allocator_is_waited_for(simulated, pair):
    gpu, (sender, receiver) = simulated, pair
    gpu.machine.is_allocation_deferred = True
    receiving = await start(receiver.recv())
    await sender.send(gpu.upload(pattern(100))[::2])
    assert_same(gpu.peek(await receiving), pattern(100)[::2])


def test_managed_memory_that_dlpack_places_on_device_0(simulated):
    gpu = simulated
    with gpu.cupy.cuda.Device(1):
        array, stream = zeros(gpu, 100), gpu.stream()
        gpu.fill_later(stream, array, pattern(100)).release()

    class Managed(DLPack):
        def __dlpack_device__(self):
            return 13, 0

        def __dlpack__(self, **options):
            with array.device:
                return super().__dlpack__(**options)

    assert bytes(msgxfer.serialize(Managed(array, stream))[1][0]) == pattern(100).tobytes()
