"""The pinned pool, the overlap of copies with the transfer, and pieces that skip the host."""

import asyncio
import math
import threading

import numpy as np
import pytest

from msgxfer.gpu import pinned
from msgxfer.transports.shm.gpu import channel
from tests.gpu.harness import exchange
from tests.support import frames
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import start, until, until_steady

on_tcp = only("tcp")


@on_tcp
async def test_chunks_pass_through_a_few_pinned_buffers_on_other_streams(simulated, pair):
    gpu, machine = simulated, simulated.machine
    array = gpu.upload(pattern(30 * MiB))
    for _ in range(3):
        await exchange(pair, array, pair[1].recv())
    assert len(machine.host_copies) == 3 * 2 * 15
    assert all(copy.is_pinned and not copy.queue.is_blocking for copy in machine.host_copies)
    assert len(machine.pinned) <= 2 * (pinned.CHUNKS_IN_FLIGHT + 1)
    directions = [copy.direction for copy in machine.host_copies[:30]]
    assert "to host" in directions[directions.index("to device") :], "the two ends should overlap"


@on_tcp
async def test_small_arrays_share_a_buffer(simulated, pair):
    arrays = [simulated.upload(pattern(100, seed)) for seed in range(200)]
    await exchange(pair, arrays, pair[1].recv())
    assert len(simulated.machine.pinned) <= 2


async def test_the_next_chunks_are_copied_while_one_is_being_sent(simulated):
    (source,) = frames.encode(simulated.upload(pattern(20 * MiB)), False)[1]
    piece = when_ready(source.read, source)
    copied = await until_steady(lambda: len(simulated.machine.host_copies))
    assert 1 < copied <= pinned.CHUNKS_IN_FLIGHT
    assert_same(np.asarray(piece), pattern(20 * MiB)[: len(piece)])
    source.close()


@only("tcp", "shm")
@pytest.mark.parametrize("buffers", [0, 1, 3])
async def test_a_small_pool_cannot_deadlock(gpu, link, monkeypatch, buffers):
    monkeypatch.setattr(pinned, "POOL_CHUNKS", buffers)
    monkeypatch.setattr(channel, "FROM_BYTES", math.inf)
    host = pattern(9 * MiB)
    array = gpu.upload(host)
    ends = [ep for _ in range(3) for ep in await link.pair()]
    receives = [await start(ep.recv(tag)) for ep in ends for tag in range(2)]
    await asyncio.gather(*(ep.send(array, tag) for ep in ends for tag in range(2)))
    for got in await asyncio.gather(*receives):
        assert_same(gpu.peek(got), host)
    assert gpu.machine is None or len(gpu.machine.pinned) == buffers


async def never_read(ep, parent):
    parent.block()


@on_tcp
async def test_a_stuck_peer_that_holds_the_whole_pool_stops_nobody_else(
    simulated, link, monkeypatch
):
    gpu = simulated
    monkeypatch.setattr(pinned, "POOL_CHUNKS", 2)
    stuck, _ = await link.peer(never_read)
    sending = await start(stuck.send(gpu.upload(pattern(CLOG))))
    await until(lambda: len(gpu.machine.pinned) == 2)
    pair = await link.pair()
    got = await exchange(pair, gpu.upload(pattern(9 * MiB)), pair[1].recv())
    assert_same(gpu.peek(got), pattern(9 * MiB))
    stuck.abort()
    await asyncio.gather(sending, return_exceptions=True)


@on_tcp
async def test_sends_that_wait_for_credit_hold_no_buffer(simulated, link):
    sender, receiver = await link.pair(max_buffered=MiB)
    for _ in range(2):
        await sender.send(pattern(MiB * 3 // 4), "unread")
    array = simulated.upload(pattern(MiB))
    sends = [await start(sender.send(array, tag)) for tag in range(50)]
    await asyncio.sleep(0.1)
    assert not simulated.machine.pinned
    for tag in range(50):
        await receiver.recv(tag, device="cpu")
    await asyncio.gather(*sends)


def as_cupy(gpu, piece):
    return gpu.view(piece.address, piece.nbytes, piece)


def when_ready(attempt, holdup):
    while (result := attempt()) is None or result is False:
        possible = threading.Event()
        holdup.notify(possible.set)
        assert possible.wait(10)
    return result


@pytest.mark.parametrize("out_step", [1, 2])
@pytest.mark.parametrize("step", [1, 2])
def test_device_pieces_are_ordered_and_skip_the_host(gpu, step, out_step):
    host, stream, lane = pattern(4000 * step).view(np.int32), gpu.stream(), gpu.stream()
    whole, before = gpu.upload(0 * host), pattern(4000 * out_step, 1).view(np.int32)
    destination = gpu.upload(0 * before)
    array, out = whole[::step], destination[::out_step]
    kernels = [gpu.fill_later(stream, whole, host)]
    with stream:
        header, (source,), nbytes = frames.encode(array, False)
        kernels.append(gpu.fill_later(stream, destination, before))
        sink = frames.read_plan(header).new_sink(frames.make_target(out, None))
    assert source.read_device(1001) is None
    assert sink.next_region().get_device_buffer(1001) is None
    for kernel in kernels:
        kernel.release()

    for offset in range(0, nbytes, 1001):
        size = min(1001, nbytes - offset)
        piece = when_ready(lambda n=size: source.read_device(n), source)
        window = when_ready(lambda n=size: sink.next_region().get_device_buffer(n), sink)
        assert piece.shape == window.shape == (size,)
        piece, window = as_cupy(gpu, piece), as_cupy(gpu, window)
        assert piece.data.ptr != array.data.ptr + offset
        assert window.data.ptr != out.data.ptr + offset
        gpu.copy_later(lane, window, piece).release()
        lane.synchronize()
        sink.advance(window.nbytes)
    when_ready(sink.settled, sink)
    assert frames.build(sink, False) is out
    before[::out_step] = host[::step]
    assert_same(gpu.peek(destination), before)
    assert gpu.machine is None or not gpu.machine.host_copies


def test_a_piece_is_given_only_once_its_copy_has_finished(simulated):
    gpu, host = simulated, pattern(300)
    array = gpu.upload(host)
    pause = gpu.machine.pause_copies()
    _, (source,), _ = frames.encode(array, False)
    when_ready(source.ready, source)
    assert source.read() is None
    pause.release()
    assert bytes(when_ready(source.read, source)) == host.tobytes()


def test_a_piece_takes_no_device_memory_while_its_kernel_runs(simulated, monkeypatch):
    gpu, host, stream = simulated, pattern(300), simulated.stream()
    array, taken, allocate = gpu.upload(0 * host), [], gpu.machine.allocate
    kernel = gpu.fill_later(stream, array, host)
    monkeypatch.setattr(gpu.machine, "allocate", lambda *a: taken.append(a[0]) or allocate(*a))
    with stream:
        _, (source,), _ = frames.encode(array, False)
    assert source.read_device(300) is None and not taken
    kernel.release()
    piece = when_ready(lambda: source.read_device(300), source)
    assert taken == [300]
    assert_same(gpu.peek(as_cupy(gpu, piece)), host)


def test_device_windows_mix_with_host_windows(simulated):
    gpu, host = simulated, pattern(300)
    sink = frames.read_plan(frames.encode(host, False)[0]).new_sink(
        frames.make_target(None, "cuda")
    )
    sink.get_buffer()[:100] = host[:100].data
    sink.advance(100)
    for start_at in (100, 200):
        window = when_ready(lambda: sink.next_region().get_device_buffer(100), sink)
        stream = gpu.stream()
        gpu.fill_later(stream, as_cupy(gpu, window), host[start_at : start_at + 100]).release()
        stream.synchronize()
        sink.advance(window.nbytes)
    pieces = [
        bytes(part if isinstance(part, memoryview) else when_ready(part.read, part))
        for part in sink.contents()
    ]
    assert b"".join(pieces) == host.tobytes()
    when_ready(sink.settled, sink)
    assert_same(gpu.peek(frames.build(sink, False)), host)


@on_tcp
async def test_a_receive_that_waits_for_a_kernel_holds_few_buffers(simulated, pair):
    gpu, (sender, receiver) = simulated, pair
    kernel = gpu.hold(gpu.cupy.cuda.Stream.null)
    receiving = await start(receiver.recv(device="cuda"))
    sending = await start(sender.send(pattern(20 * MiB)))
    await until(lambda: len(gpu.machine.pinned) >= pinned.CHUNKS_IN_FLIGHT)
    assert await until_steady(lambda: len(gpu.machine.pinned)) == pinned.CHUNKS_IN_FLIGHT
    kernel.release()
    assert_same(gpu.peek(await receiving), pattern(20 * MiB))
    await sending
