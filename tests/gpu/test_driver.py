"""What msgxfer asks of CUDA's driver and of cuda-bindings, and what it must not."""

import asyncio
import threading

import cuda.bindings
import pytest

import msgxfer
from msgxfer.gpu import driver
from tests.gpu.harness import exchange
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start

pytestmark = only("shm")


async def test_the_default_stream_is_never_named_by_zero(simulated, pair):
    gpu = simulated
    with pytest.raises(RuntimeError, match="INVALID_HANDLE"):
        driver.device(0).call("cuStreamQuery", 0)
    array = gpu.upload(pattern(MiB))
    kernel = gpu.fill_later(gpu.cupy.cuda.Stream.null, array, pattern(MiB, 1))
    sending = await start(pair[0].send(array))
    await assert_waiting(sending)
    kernel.release()
    await sending
    assert_same(await pair[1].recv(device="cpu"), pattern(MiB, 1))
    serving = await start(pair[1].serve(lambda _: array))
    assert_same(gpu.peek(await pair[0].request(None)), pattern(MiB, 1))
    await cancel(serving)


@pytest.mark.parametrize("version", ["12.8.0", "12.9.0"])
async def test_bindings_that_hold_the_gil_are_refused(simulated, pair, monkeypatch, version):
    monkeypatch.setattr(cuda.bindings, "__version__", version)
    await pair[0].send(pattern(9))
    with pytest.raises(msgxfer.DeviceError, match=f"cuda-bindings 12.9.1 or later.*{version}"):
        await pair[1].recv(device="cuda")
    monkeypatch.setattr(cuda.bindings, "__version__", "12.9.1")
    assert_same(simulated.peek(await pair[1].recv(device="cuda")), pattern(9))


@pytest.mark.parametrize("size", [100, 3 * MiB])
async def test_the_default_stream_is_left_alone_during_a_capture(simulated, pair, size):
    gpu, array = simulated, simulated.upload(pattern(size))
    gpu.fill_later(gpu.cupy.cuda.Stream.null, array, pattern(size, 1)).release()
    gpu.machine.is_capturing_blocking_stream = True
    passing = await start(exchange(pair, array, pair[1].recv()))
    await asyncio.wait([passing], timeout=0.05)
    has_waited = not passing.done()
    gpu.machine.is_capturing_blocking_stream = False
    assert_same(gpu.peek(await passing), pattern(size, 1))
    assert has_waited


async def test_an_answer_is_copied_only_after_a_capture(simulated, pair):
    gpu, array = simulated, simulated.upload(pattern(MiB))
    ending = threading.Timer(0.05, setattr, [gpu.machine, "is_capturing_blocking_stream", False])

    def answer(_):
        gpu.machine.is_capturing_blocking_stream = True
        ending.start()
        return array

    serving = await start(pair[1].serve(answer))
    assert_same(gpu.peek(await pair[0].request(None)), pattern(MiB))
    await cancel(serving)
    ending.join()


async def test_a_worker_waits_for_a_queued_copys_own_event(simulated, pair):
    """A new one would come after every later copy too."""
    await pair[0].send(simulated.upload(pattern(MiB // 4)))
    assert_same(await pair[1].recv(device="cpu"), pattern(MiB // 4))
    calls = simulated.machine.calls
    assert (calls["cuEventRecord"], calls["cuEventSynchronize"]) == (1, 1)
