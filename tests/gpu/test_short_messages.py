"""Short messages are copied by polling, with no thread, and under the same rules as long ones."""

import asyncio
import gc
import threading

import numpy as np
import pytest
from cuda.bindings import driver as bindings

from msgxfer import DeviceError, sync
from msgxfer.gpu import pinned, workers
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import flat_array
from msgxfer.payload import block_on
from tests.gpu.harness import exchange
from tests.support import frames
from tests.support.data import KiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, until

on_tcp = only("tcp")
DIRECTIONS = ["to host", "to device"]
PER_THREAD_STREAM = 2


@pytest.fixture
def prompt(simulated):
    """A GPU that is done with whatever can run by the time it is first asked."""
    simulated.machine.polls_until_done = 1
    return simulated


@pytest.fixture
def jobs(monkeypatch):
    """What has been left to a thread."""
    submitted, submit = [], workers.submit
    monkeypatch.setattr(workers, "submit", lambda *job: submitted.append(job) or submit(*job))
    return submitted


async def arrived(pair, message, **options):
    """Receive a message that is already on the wire, and that nothing has read yet."""
    await pair[0].send(message)
    return await pair[1].recv(**options)


async def waited_for(pair, message, **options):
    return await exchange(pair, message, pair[1].recv(**options))


async def queued(pair, message, **options):
    return await exchange(pair, message, pair[1].recv(**options), receive_first=False)


each_way = pytest.mark.parametrize("way", [arrived, waited_for, queued])


@only("tcp", "shm")
@each_way
@pytest.mark.parametrize("nbytes", [4, 3 * KiB, 60 * KiB])
async def test_no_thread_is_needed(prompt, pair, jobs, way, nbytes):
    for seed in range(3):
        got = await way(pair, prompt.upload(pattern(nbytes, seed)))
        assert_same(prompt.peek(got), pattern(nbytes, seed))
    assert not jobs
    assert [copy.direction for copy in prompt.machine.host_copies] == 3 * DIRECTIONS


@only("shm")
@each_way
async def test_gpu_and_host_values_in_one_message(prompt, pair, jobs, way):
    hosts = [pattern(size, size) for size in (24, 5000, 0, 8, 16)]
    message = [prompt.upload(host) if i in (0, 2, 3) else host for i, host in enumerate(hosts)]
    got = await way(pair, {"arrays": message, "step": 3})
    for index, (array, host) in enumerate(zip(got["arrays"], hosts, strict=True)):
        assert_same(prompt.peek(array) if index in (0, 2, 3) else array, host)
    assert got["step"] == 3 and not jobs


@only("shm")
async def test_arrays_between_host_values_are_polled_for_once(prompt, pair, jobs, monkeypatch):
    hosts = [pattern(index % 7, index) for index in range(100)]
    message = [host if index % 2 else prompt.upload(host) for index, host in enumerate(hosts)]
    polls, poll = [], prompt.machine.poll
    monkeypatch.setattr(prompt.machine, "poll", lambda *args: polls.append(args) or poll(*args))
    await pair[0].send(message)
    assert len(polls) == 1, "each poll may hold up the event loop for a whole spin"
    for array, host in zip(await pair[1].recv(device="cpu"), hosts, strict=True):
        assert_same(array, host)
    assert not jobs


@only("shm")
async def test_no_thread_is_needed_for_recv_into_or_a_device(prompt, pair, jobs):
    out = prompt.upload(pattern(100))
    await exchange(pair, pattern(100, 1), pair[1].recv_into(out))
    assert_same(prompt.peek(out), pattern(100, 1))
    assert_same(prompt.peek(await arrived(pair, pattern(100), device="cuda")), pattern(100))
    assert not jobs


def test_no_thread_is_needed_without_an_event_loop(prompt, jobs):
    with (
        sync.listen("127.0.0.1:0") as listener,
        sync.connect(listener.address) as near,
        listener.accept() as far,
    ):
        near.send(prompt.upload(pattern(100)))
        assert_same(prompt.peek(far.recv()), pattern(100))
    assert not jobs


@on_tcp
@each_way
@pytest.mark.parametrize("polls", [2, 50, 10**9])
async def test_a_slower_copy_is_polled_or_left_to_a_thread(simulated, pair, way, polls):
    simulated.machine.polls_until_done = polls
    got = [await way(pair, simulated.upload(pattern(100, seed))) for seed in range(4)]
    for seed, array in enumerate(got):
        assert_same(simulated.peek(array), pattern(100, seed))


@on_tcp
@pytest.mark.parametrize("is_running", [False, True])
async def test_a_short_send_comes_after_its_kernel(prompt, pair, jobs, is_running):
    array, stream = prompt.upload(np.zeros(100, np.uint8)), prompt.stream()
    kernel = prompt.fill_later(stream, array, pattern(100))
    if not is_running:
        kernel.release()
    with stream:
        sending = await start(pair[0].send(array))
    if is_running:
        await assert_waiting(sending)
        kernel.release()
    assert_same(await pair[1].recv(device="cpu"), pattern(100))
    await sending
    assert bool(jobs) == is_running


@only("shm")
async def test_a_short_recv_spares_memory_that_a_kernel_still_reads(prompt, pair):
    stream, copy = prompt.stream(), prompt.upload(np.zeros(100, np.uint8))
    with stream:
        freed = prompt.cupy.asarray(pattern(100))
        stream.synchronize()
    kernel = prompt.copy_later(stream, copy, freed)
    del freed
    await pair[0].send(prompt.upload(pattern(100, 1)))
    with stream:
        receiving = await start(pair[1].recv())
    await assert_waiting(receiving)
    kernel.release()
    assert_same(prompt.peek(await receiving), pattern(100, 1))
    assert_same(prompt.peek(copy), pattern(100))


@only("shm")
async def test_a_short_recv_into_comes_after_the_kernel_that_reads_out(prompt, pair):
    stream, out, copy = prompt.stream(), prompt.upload(pattern(100)), prompt.upload(pattern(100, 2))
    kernel = prompt.copy_later(stream, copy, out)
    await pair[0].send(pattern(100, 1))
    with stream:
        receiving = await start(pair[1].recv_into(out))
    await assert_waiting(receiving)
    kernel.release()
    assert_same(prompt.peek(await receiving), pattern(100, 1))
    assert_same(prompt.peek(copy), pattern(100))


@only("shm")
async def test_a_copy_that_outlasts_the_poll_keeps_its_memory(prompt, pair):
    await pair[0].send(prompt.upload(pattern(100)))
    pause = prompt.machine.pause_copies()
    receiving = await start(pair[1].recv())
    await assert_waiting(receiving)
    gc.collect()
    pinned.pool.take(1, 0)
    assert len(prompt.machine.pinned) == 2, "the copy's buffer should still be lent"
    pause.release()
    assert_same(prompt.peek(await receiving), pattern(100))


@only("shm")
async def test_a_cancelled_recv_into_is_never_written_again(prompt, pair):
    out = prompt.upload(np.zeros(100, np.uint8))
    await pair[0].send(pattern(100))
    pause = prompt.machine.pause_copies()
    receiving = await start(pair[1].recv_into(out))
    await until(lambda: pause.reached)
    release = threading.Timer(0.1, pause.release)
    release.start()
    assert await cancel(receiving)
    assert pause.is_released, "cancelling should wait for the copy that is queued"
    release.join()
    assert_same(await pair[1].recv(), pattern(100))


@only("shm")
@pytest.mark.parametrize("ending", ["cancelled", "too large"])
async def test_a_send_outlasts_the_copy_that_it_gave_up(prompt, link, ending):
    sender, _ = await link.pair(max_message_size=4 * KiB)
    array = prompt.upload(pattern(100 if ending == "cancelled" else 8 * KiB))
    pause = prompt.machine.pause_copies()
    release = threading.Timer(0.1, pause.release)
    release.start()
    sending = await start(sender.send(array))
    sending.cancel()
    await asyncio.gather(sending, return_exceptions=True)
    assert prompt.machine.host_copies and pause.is_released
    release.join()


def test_closing_a_sink_waits_for_a_copy_that_no_thread_has(prompt):
    out, pause = prompt.upload(pattern(100, 1)), prompt.machine.pause_copies()
    plan = frames.read_plan(frames.encode(pattern(100), False)[0])
    sink = plan.new_sink(frames.make_target(out, None))
    sink.get_buffer()[:] = pattern(100).data
    sink.advance(100)
    release = threading.Timer(0.1, pause.release)
    release.start()
    sink.close()
    assert pause.is_released
    release.join()


def filled_sink(host):
    plan = frames.read_plan(frames.encode(host, False)[0])
    sink = plan.new_sink(frames.make_target(None, "cuda"))
    sink.get_buffer()[:] = host.data
    sink.advance(host.nbytes)
    return sink


def test_a_message_that_is_never_received_gives_its_buffer_back(simulated):
    """As when a receive is cancelled after its message has landed, and the endpoint dropped."""
    machine = simulated.machine
    for _ in range(5):
        filled_sink(pattern(100))
        machine.wait(machine.host_copies[-1].queue.mark())
    assert len(machine.pinned) <= 2


def test_a_copy_that_ctrl_c_kept_from_being_queued_is_not_taken_for_done(prompt, monkeypatch):
    def interrupt(*args):
        interrupted.append(args)
        if len(interrupted) == 1:
            raise KeyboardInterrupt
        return copy(*args)

    copy, interrupted = bindings.cuMemcpyAsync, []
    monkeypatch.setattr(bindings, "cuMemcpyAsync", interrupt)
    stream = prompt.stream()
    kernel = prompt.hold(stream)
    with stream:
        sink = filled_sink(pattern(100))
    kernel.release()
    with pytest.raises(KeyboardInterrupt):
        sink.settled()
    block_on(sink.notify)
    with pytest.raises(DeviceError, match="interrupted"):
        sink.settled()
    assert b"".join(sink.contents()) == pattern(100).tobytes()
    sink.close()


@only("shm")
async def test_a_failed_copy_loses_nothing(prompt, pair):
    array, failures = prompt.upload(pattern(100)), prompt.machine.copies_until_failure
    await pair[0].send(array)
    failures.update(dict.fromkeys(DIRECTIONS, 0))
    with pytest.raises(DeviceError, match="CUDA_ERROR_UNKNOWN"):
        await pair[0].send(array)
    with pytest.raises(DeviceError, match="CUDA_ERROR_UNKNOWN"):
        await pair[1].recv()
    await pair[0].send("next")
    assert_same(await pair[1].recv(device="cpu"), pattern(100))
    assert await pair[1].recv() == "next"


async def test_an_earlier_gate_does_not_wait_behind_a_later_one(simulated):
    stream = simulated.stream()
    kernels, gates = [], []
    for _ in range(2):
        kernels.append(simulated.hold(stream))
        gates.append(Gate([flat_array(1, 1, 0, None, stream.ptr)]))
    for gate in reversed(gates):
        gate.leave_to_worker()
    kernels[0].release()
    await until(lambda: gates[0].done, seconds=5)
    assert not gates[1].done


async def test_per_thread_streams_are_told_apart_by_the_threads_that_called(simulated):
    """On a blocking connection, whichever thread reads the message hands its gate over."""
    machine, kernels, gates = simulated.machine, [], []

    def call():
        stream = simulated.stream()
        machine.queues[PER_THREAD_STREAM] = machine.queue(stream.ptr)
        kernels.append(simulated.hold(stream))
        gates.append(Gate([flat_array(1, 1, 0, None, PER_THREAD_STREAM)]))

    call()
    await asyncio.to_thread(call)
    for gate in gates:
        gate.leave_to_worker()
    kernels[1].release()
    await until(lambda: gates[1].done, seconds=5)
    assert not gates[0].done
