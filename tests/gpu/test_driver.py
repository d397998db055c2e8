"""What msgxfer asks of CUDA's driver and of cuda-bindings, and what it must not."""

import cuda.bindings
import pytest

import msgxfer
from msgxfer.gpu import driver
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
