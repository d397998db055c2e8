"""Large arrays go from GPU to GPU through the sender's outbox, and keep every promise."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from msgxfer.gpu import mappings, outboxes
from tests.gpu.harness import carried, exchange, open_gpu
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, turns, until

pytestmark = [only("shm"), pytest.mark.usefixtures("small_slots")]
SIZE = 5 * MiB + 3


def overwrite(gpu, array, host):
    stream = gpu.stream()
    gpu.fill_later(stream, array, host).release()
    stream.synchronize()


def zeros(gpu, size=SIZE):
    return gpu.upload(np.zeros(size, np.uint8))


async def warm_up(gpu, pair):
    await exchange(pair, zeros(gpu), pair[1].recv())
    assert carried(*pair) == SIZE


async def test_no_byte_passes_through_the_host(gpu, pair):
    array, out = gpu.upload(pattern(SIZE)), zeros(gpu)
    assert_same(gpu.peek(await exchange(pair, array, pair[1].recv())), pattern(SIZE))
    assert_same(gpu.peek(await exchange(pair, array, pair[1].recv_into(out))), pattern(SIZE))
    for ep in pair:
        assert ep.stats.bytes_by_channel == {"shm": 0, "gpu": 2 * SIZE}
        assert not ep.stats.fallbacks
    if gpu.machine is not None:
        assert [copy.nbytes for copy in gpu.machine.host_copies] == [outboxes.PATTERN_BYTES] * 2


async def test_a_message_that_fits_the_ring_needs_no_outbox_or_reader(gpu, pair):
    await pair[0].send(gpu.upload(pattern(MiB // 2)))
    assert_same(gpu.peek(await pair[1].recv()), pattern(MiB // 2))
    assert not mappings.kept and not pair[0].stats.fallbacks


@pytest.mark.parametrize(("step", "out_step"), [(2, 1), (1, -3)])
async def test_strided_views_at_either_end(gpu, pair, step, out_step):
    host, before = pattern(SIZE * step), pattern(SIZE * abs(out_step), 1)
    whole = gpu.upload(before)
    await exchange(pair, gpu.upload(host)[::step], pair[1].recv_into(whole[::out_step]))
    before[::out_step] = host[::step]
    assert_same(gpu.peek(whole), before)
    assert carried(*pair) == SIZE


async def test_a_model_shares_its_slots(simulated, pair):
    gpu, hosts = simulated, {f"layer {n}": pattern(7000 + 50 * n, n) for n in range(300)}
    model = {name: gpu.upload(host) for name, host in hosts.items()}
    out = {name: zeros(gpu, len(host)) for name, host in hosts.items()}
    got = await exchange(pair, model | {"step": 7}, pair[1].recv_into(out))
    assert got["step"] == 7
    assert_same({name: gpu.peek(array) for name, array in out.items()}, hosts)
    assert carried(*pair) == sum(map(len, hosts.values()))
    assert gpu.machine.calls["cuEventRecord"] < 40


async def test_host_and_gpu_arrays_at_both_ends(gpu, pair):
    hosts = [pattern(size, size) for size in (3 * MiB, MiB, 2 * MiB + 1, 999, MiB + 5, 3 * MiB + 1)]
    sent = [gpu.upload(host) for host in hosts]
    sent[3] = hosts[3]
    out = [zeros(gpu, len(host)) for host in hosts]
    out[1], out[5] = 0 * hosts[1], 0 * hosts[5]
    await exchange(pair, [pattern(MiB)[::2], *sent], pair[1].recv_into([pattern(MiB // 2), *out]))
    assert_same([each if type(each) is np.ndarray else gpu.peek(each) for each in out], hosts)
    assert carried(*pair) == sum(len(hosts[index]) for index in (0, 2, 4))


async def test_what_came_through_the_host_is_in_place_before_the_rest_is_taken(simulated, pair):
    gpu, hosts = simulated, [pattern(5000), pattern(SIZE)]
    await warm_up(gpu, pair)
    pause, receiving = gpu.machine.pause_copies(), await start(pair[1].recv(device="cuda"))
    sending = await start(pair[0].send([hosts[0], gpu.upload(hosts[1])]))
    await asyncio.wait([sending], timeout=0.1)
    has_waited = not sending.done() and len(mappings.kept[0]._free) == outboxes.SLOTS
    pause.release()
    assert has_waited
    assert_same([gpu.peek(array) for array in await receiving], hosts)
    await sending
    assert carried(*pair) == 2 * SIZE


async def test_requests_and_answers(gpu, pair):
    client, server = pair
    serving = await start(server.serve(lambda array: array))
    assert_same(gpu.peek(await client.request(gpu.upload(pattern(SIZE)))), pattern(SIZE))
    await cancel(serving)
    assert carried(*pair) == 2 * SIZE


def test_blocking_endpoints(gpu, transport):
    with (
        sync.listen(transport.new_address()) as listener,
        sync.connect(listener.address) as near,
        listener.accept() as far,
        ThreadPoolExecutor() as pool,
    ):
        array, out = gpu.upload(pattern(SIZE)), zeros(gpu)
        receiving = pool.submit(far.recv_into, out, timeout=20)
        while not (far.stats.receives_waiting or receiving.done()):
            pass
        near.send(array, timeout=20)
        assert_same(gpu.peek(receiving.result()), pattern(SIZE))
        assert carried(near, far) == SIZE


async def test_with_no_receive_waiting_it_lands_on_the_host_and_says_so(gpu, pair):
    got = await exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv(), receive_first=False)
    assert_same(gpu.peek(got), pattern(SIZE))
    assert carried(*pair) == 0 and not mappings.kept
    assert all("no receive was waiting" in ep.stats.fallbacks["gpu"] for ep in pair)
    await warm_up(gpu, pair)
    assert all("no receive was waiting" in ep.stats.fallbacks["gpu"] for ep in pair)


async def test_both_directions_and_several_connections_share_one_outbox(simulated, link):
    gpu, ends = simulated, [ep for _ in range(3) for ep in await link.pair()]
    receives = [await start(ep.recv()) for ep in ends]
    await asyncio.gather(*(ep.send(gpu.upload(pattern(SIZE, n))) for n, ep in enumerate(ends)))
    for n, got in enumerate(await asyncio.gather(*receives)):
        assert_same(gpu.peek(got), pattern(SIZE, n ^ 1))
    assert gpu.machine.calls["cuMemCreate"] == 1
    assert gpu.machine.calls["cuMemImportFromShareableHandle"] == 1


async def test_the_array_is_read_after_its_kernel_and_is_free_when_send_returns(gpu, pair):
    array, stream = zeros(gpu), gpu.stream()
    for seed in range(3):
        kernel = gpu.fill_later(stream, array, pattern(SIZE, seed))
        receiving = await start(pair[1].recv())
        with stream:
            sending = await start(pair[0].send(array))
        await assert_waiting(sending)
        kernel.release()
        await sending
        overwrite(gpu, array, pattern(SIZE, 9))
        assert_same(gpu.peek(await receiving), pattern(SIZE, seed))
    assert carried(*pair) == 3 * SIZE


async def test_a_busy_receiving_stream_holds_no_slot(simulated, link):
    gpu, size, (sender, receiver) = simulated, 9 * MiB, await link.pair()
    out, saved, stream = gpu.upload(pattern(size, 1)), zeros(gpu, size), gpu.stream()
    kernel = gpu.copy_later(stream, saved, out)
    with stream:
        receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(gpu.upload(pattern(size))))
    await assert_waiting(sending, receiving)
    assert not mappings.kept
    await sender.send("a small one passes", "other")
    assert await receiver.recv("other")
    kernel.release()
    await asyncio.gather(sending, receiving)
    assert_same([gpu.peek(out), gpu.peek(saved)], [pattern(size), pattern(size, 1)])
    assert carried(sender, receiver) == size


async def test_a_send_of_a_few_megabytes_does_not_wait_for_the_receivers_stream(gpu, pair):
    kernel = gpu.hold(gpu.cupy.cuda.Stream.null)
    receiving = await start(pair[1].recv())
    with gpu.stream():
        await asyncio.wait_for(pair[0].send(gpu.upload(pattern(SIZE))), 10)
    kernel.release()
    assert_same(gpu.peek(await receiving), pattern(SIZE))
    assert "stream was busy" in pair[0].stats.fallbacks["gpu"]


@pytest.mark.parametrize("first", ["recv", "recv_into"])
async def test_a_receive_cancelled_at_any_stage_passes_its_message_on(gpu, pair, first):
    (sender, receiver), array, out = pair, gpu.upload(pattern(SIZE)), zeros(gpu)
    await warm_up(gpu, pair)
    cancelled = 0
    for stage in range(12):
        receiving = await start(receiver.recv() if first == "recv" else receiver.recv_into(out))
        sending = await start(sender.send(array))
        await turns(stage * 3)
        if await cancel(receiving):
            cancelled += 1
            with gpu.stream():
                got = await receiver.recv(device="cpu" if stage % 2 else None)
            assert_same(got if stage % 2 else gpu.peek(got), pattern(SIZE))
        else:
            assert_same(gpu.peek(receiving.result()), pattern(SIZE))
        await sending
    assert cancelled and carried(*pair) >= SIZE


async def test_a_send_cancelled_at_any_stage_arrives_whole_or_not_at_all(gpu, pair):
    (sender, receiver), array = pair, zeros(gpu)
    await warm_up(gpu, pair)
    withdrawn = 0
    for stage in range(12):
        overwrite(gpu, array, pattern(SIZE, stage))
        receiving = await start(receiver.recv())
        sending = await start(sender.send(array))
        await turns(stage * 3)
        await cancel(sending)
        overwrite(gpu, array, pattern(SIZE, 99))
        await sender.send("next")
        if type(got := await receiving) is str:
            withdrawn += 1
        else:
            assert_same(gpu.peek(got), pattern(SIZE, stage))
            assert await receiver.recv() == "next"
    assert withdrawn and carried(*pair) == (13 - withdrawn) * SIZE
    await until(lambda: len(mappings.kept[0]._free) == outboxes.SLOTS)


@pytest.mark.parametrize("ending", ["cancel", "abort"])
async def test_a_copy_into_the_outbox_ends_before_its_send_does(simulated, pair, ending):
    gpu, (sender, receiver) = simulated, pair
    await warm_up(gpu, pair)
    array, pause = zeros(gpu), gpu.machine.pause_shared_copies()
    receiving, sending = await start(receiver.recv()), await start(sender.send(array))
    await until(lambda: pause.reached)
    timer = threading.Timer(0.1, pause.release)
    timer.start()
    sending.cancel() if ending == "cancel" else sender.abort()
    await asyncio.gather(sending, return_exceptions=True)
    assert pause.is_released
    timer.join()
    receiving.cancel()
    await asyncio.gather(receiving, return_exceptions=True)


async def test_close_delivers(gpu, pair):
    sender, receiver = pair
    receiving = await start(receiver.recv())
    sending = await start(sender.send(gpu.upload(pattern(SIZE))))
    await asyncio.gather(sender.close(), sending)
    assert_same(gpu.peek(await receiving), pattern(SIZE))
    assert carried(*pair) == SIZE


async def test_memory_is_made_on_first_use_and_given_back_when_idle(simulated, pair, monkeypatch):
    gpu = simulated
    monkeypatch.setattr(mappings, "IDLE_SECONDS", 0.1)
    for made in (1, 2):
        assert not gpu.machine.shared_bytes()
        got = await exchange(pair, gpu.upload(pattern(SIZE, made)), pair[1].recv())
        assert_same(gpu.peek(got), pattern(SIZE, made))
        assert gpu.machine.calls["cuMemCreate"] == made and carried(*pair) == made * SIZE
        await until(lambda: not gpu.machine.handles)


async def test_memory_stays_while_a_copy_needs_it(simulated, pair, monkeypatch):
    gpu = simulated
    await warm_up(gpu, pair)
    pause = gpu.machine.pause_shared_copies()
    passing = await start(exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv()))
    await until(lambda: pause.reached)
    monkeypatch.setattr(mappings, "IDLE_SECONDS", 0.0)
    idle = mappings._take_idle()
    pause.release()
    assert not idle
    assert_same(gpu.peek(await passing), pattern(SIZE))


async def test_two_gpus_with_peer_access(simulated, pair):
    gpu = simulated
    got = await exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv(device="cuda:1"))
    assert got.device.id == 1 and carried(*pair) == SIZE
    assert_same(gpu.peek(got), pattern(SIZE))


async def test_another_thread_may_be_capturing_a_graph(simulated, pair):
    gpu = simulated
    arrays = [gpu.upload(pattern(size)) for size in (100, MiB, SIZE)]
    gpu.machine.is_capturing = True
    for array in [*arrays, arrays[1][::2]]:
        got = await exchange(pair, array, pair[1].recv())
    gpu.machine.is_capturing = False
    assert_same(gpu.peek(got), pattern(MiB)[::2])
    assert not gpu.machine.thread.is_relaxed and carried(*pair) == SIZE


# Between processes.


async def pass_on(ep, parent, is_real):
    with open_gpu(is_real):
        receiving = await start(ep.recv())
        parent.tell()
        array = await receiving
        array += 1
        await ep.send(array)
        return ep.stats.bytes_by_channel


async def test_an_array_is_sent_on_and_outlives_its_sender(gpu, link, is_real):
    ep, child = await link.peer(pass_on, is_real)
    await child.hear()
    receiving = await start(ep.recv())
    await ep.send(gpu.upload(pattern(SIZE)))
    got = await receiving
    assert await child.hear() == {"shm": 0, "gpu": 2 * SIZE}
    child.kill()
    assert_same(gpu.peek(got), pattern(SIZE) + 1)


async def stall_halfway(ep, parent, call):
    """Take part in one whole message, and stop in the middle of the second."""
    outboxes.SLOT_BYTES = MiB
    with open_gpu(False) as gpu:
        array, copy = gpu.upload(pattern(SIZE)), gpu.machine.copy
        calling = await start(getattr(ep, call)(array))
        parent.tell()
        await calling
        count = gpu.machine.calls["cuMemcpyAsync"]

        def stalling(*arguments):
            if gpu.machine.calls["cuMemcpyAsync"] > count + (4 if call == "send" else 0):
                parent.tell_and_block()
            copy(*arguments)

        gpu.machine.copy = stalling
        if call == "send":
            await parent.hear()
        await getattr(ep, call)(array)


async def test_a_sender_that_is_killed_costs_only_the_message_under_way(simulated, link):
    gpu, (ep, child) = simulated, await link.peer(stall_halfway, "send")
    whole = await ep.recv()
    await child.hear()
    receiving = await start(ep.recv())
    child.tell()
    await child.hear()
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost):
        await receiving
    assert_same(gpu.peek(whole), pattern(SIZE))
    assert carried(ep) == SIZE
    await warm_up(gpu, await link.pair())


async def stuck_peer(gpu, link):
    ep, child = await link.peer(stall_halfway, "recv_into")
    await child.hear()
    await ep.send(zeros(gpu))
    await asyncio.sleep(0.05)
    sending = await start(ep.send(zeros(gpu)))
    await child.hear()
    return child, sending


async def test_a_receiver_that_is_stuck_or_killed_stops_nobody_else(simulated, link, monkeypatch):
    monkeypatch.setattr(outboxes, "SLOTS", 2)
    gpu, pair = simulated, await link.pair()
    child, sending = await stuck_peer(gpu, link)
    got = await exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv())
    assert_same(gpu.peek(got), pattern(SIZE))
    assert all("outbox is full" in ep.stats.fallbacks["gpu"] for ep in pair)
    assert not sending.done()
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost):
        await sending
    await warm_up(gpu, pair)


@pytest.mark.parametrize("ending", ["withdraw", "abort", "cancel"])
async def test_a_copy_out_of_an_outbox_ends_before_its_receive_does(simulated, link, ending):
    gpu, (ep, child) = simulated, await link.peer(send_twice)
    out = zeros(gpu)
    await ep.recv_into(out)
    pause, receiving = gpu.machine.pause_shared_copies(), await start(ep.recv_into(out))
    child.tell()
    await until(lambda: pause.reached)
    timer = threading.Timer(0.8 if ending == "cancel" else 0.2, pause.release)
    timer.start()
    {"withdraw": child.tell, "abort": ep.abort, "cancel": receiving.cancel}[ending]()
    [error] = await asyncio.gather(receiving, return_exceptions=True)
    assert pause.is_released and isinstance(error, msgxfer.BufferTorn)
    timer.join()


async def send_twice(ep, parent):
    with open_gpu(False) as gpu:
        await ep.send(gpu.upload(pattern(SIZE)))
        await parent.hear()
        sending = await start(ep.send(gpu.upload(pattern(SIZE, 1))))
        await parent.hear()
        await cancel(sending)


async def test_a_cancelled_recv_into_hands_on_what_it_had_fetched(simulated, link):
    gpu, (ep, child) = simulated, await link.peer(send_with_a_pause)
    out = zeros(gpu)
    receiving = await start(ep.recv_into(out))
    child.tell()
    await until(lambda: gpu.peek(out[MiB : MiB + 8]).any())
    receiving.cancel()
    with pytest.raises(msgxfer.BufferTorn):
        await receiving
    overwrite(gpu, out, np.zeros(SIZE, np.uint8))
    await child.hear()
    child.tell()
    assert_same(gpu.peek(await ep.recv()), pattern(SIZE))
    assert not gpu.peek(out).any()


async def send_with_a_pause(ep, parent):
    outboxes.SLOT_BYTES, outboxes.SLOTS = MiB, 1
    with open_gpu(False) as gpu:
        array, copy = gpu.upload(pattern(SIZE)), gpu.machine.copy

        def pausing(destination, source, *arguments):
            if source == array.data.ptr + 2 * MiB:
                gpu.machine.copy = copy
                parent.tell_and_block()
            copy(destination, source, *arguments)

        gpu.machine.copy = pausing
        await parent.hear()
        await ep.send(array)
