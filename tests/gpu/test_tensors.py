"""CUDA tensors arrive as tensors, and follow PyTorch's current stream and not CuPy's."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import msgxfer
from tests.gpu.harness import carried, exchange
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start

pytestmark = only("shm")


@pytest.fixture(autouse=True)
def without_cupy(gpu, monkeypatch):
    """The harness keeps its own reference. The real CuPy imports itself as it runs."""
    if gpu.machine is not None:
        monkeypatch.setitem(sys.modules, "cupy", None)


def memory_of(gpu, tensor):
    storage = tensor.untyped_storage()
    return gpu.view(storage.data_ptr(), storage.nbytes(), tensor)


def upload(gpu, torch, host):
    tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device="cuda")
    stream = gpu.stream()
    gpu.fill_later(stream, memory_of(gpu, tensor), host.view(torch.uint8).numpy()).release()
    stream.synchronize()
    return tensor


def peek(gpu, torch, tensor):
    assert type(tensor) is torch.Tensor and tensor.is_cuda
    memory = torch.from_numpy(gpu.peek(memory_of(gpu, tensor))).view(tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def handle_of(stream):
    return SimpleNamespace(ptr=stream.cuda_stream)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int64", "bool"])
async def test_dtypes_and_layouts(gpu, torch, pair, dtype):
    host = (torch.arange(600).reshape(20, 30) % 7).to(getattr(torch, dtype))
    tensor = upload(gpu, torch, host)
    for view in [lambda t: t, lambda t: t.T, lambda t: t[3::2, 5], lambda t: t[2, 2]]:
        got = await exchange(pair, view(tensor), pair[1].recv())
        assert (got.dtype, got.shape) == (host.dtype, view(host).shape)
        assert peek(gpu, torch, got).float().tolist() == view(host).float().tolist()
    assert (await exchange(pair, tensor.T, pair[1].recv())).stride() == (1, 30)
    got = await exchange(pair, tensor[:0], pair[1].recv())
    assert got.is_cuda and got.shape == (0, 30)


@pytest.mark.parametrize("receive_first", [True, False])
async def test_a_model_with_strided_and_tied_tensors(small_slots, gpu, torch, pair, receive_first):
    hosts = {"a": torch.rand(1500, 400), "b": torch.rand(700, 900).bfloat16()}
    model = {name: upload(gpu, torch, host) for name, host in hosts.items()}
    whole = upload(gpu, torch, torch.zeros(1500, 800))
    out = {"a": whole[:, ::2], "b": upload(gpu, torch, 0 * hosts["b"][:, 1::2].contiguous())}
    sent = {"a": model["a"], "b": model["b"][:, 1::2], "tied": model["a"][:]}
    await exchange(pair, sent, pair[1].recv_into(out | {"tied": out["a"]}), receive_first)
    assert torch.equal(peek(gpu, torch, out["a"]), hosts["a"])
    assert torch.equal(peek(gpu, torch, out["b"]), hosts["b"][:, 1::2])
    assert not peek(gpu, torch, whole[:, 1::2]).any()
    assert carried(*pair) == (pair[0].stats.bytes_sent if receive_first else 0)


async def test_an_answer_is_copied_by_pytorchs_allocator(gpu, torch, pair):
    host = torch.rand(MiB)
    tensor = upload(gpu, torch, host)
    serving = await start(pair[1].serve(lambda _: tensor))
    assert torch.equal(peek(gpu, torch, await pair[0].request(None)), host)
    await cancel(serving)


async def test_parameters_and_device_overrides(gpu, torch, pair):
    host = torch.arange(12.0)
    message = {"w": torch.nn.Parameter(upload(gpu, torch, host)), "step": host + 1}
    got = await exchange(pair, message, pair[1].recv())
    assert torch.equal(peek(gpu, torch, got["w"]), host) and got["step"].is_cpu
    got = await exchange(pair, message, pair[1].recv(device="cpu"))
    assert got["w"].is_cpu and torch.equal(got["w"], host)
    got = await exchange(pair, message, pair[1].recv(device="cuda"))
    assert torch.equal(peek(gpu, torch, got["step"]), host + 1)


async def test_a_cupy_array_fills_a_column_of_a_tensor(gpu, torch, pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", gpu.cupy)
    tensor = upload(gpu, torch, torch.zeros(3, 2, dtype=torch.int64))
    await exchange(pair, gpu.upload(np.array([1, 2, 3])), pair[1].recv_into(tensor[:, 1]))
    assert peek(gpu, torch, tensor).tolist() == [[0, 1], [0, 2], [0, 3]]


async def test_autograd_notices_that_a_tensor_was_received_into(gpu, torch, pair):
    tensor = upload(gpu, torch, torch.zeros(3))
    before = tensor._version
    await exchange(pair, torch.ones(3), pair[1].recv_into(tensor))
    assert tensor._version > before


@pytest.mark.parametrize("call", ["send", "recv_into", "recv"])
async def test_pytorchs_stream_is_followed(gpu, torch, pair, call):
    sender, receiver = pair
    tensor, stream = upload(gpu, torch, torch.zeros(MiB, dtype=torch.uint8)), torch.cuda.Stream()
    kernel = gpu.fill_later(handle_of(stream), memory_of(gpu, tensor), pattern(MiB))
    gpu.hold(gpu.cupy.cuda.Stream.null)
    if call != "send":
        await sender.send(torch.from_numpy(pattern(MiB, 1)))
    calls = {
        "send": lambda: sender.send(tensor),
        "recv_into": lambda: receiver.recv_into(tensor),
        "recv": lambda: receiver.recv(device="cuda"),
    }
    with torch.cuda.stream(stream):
        calling = await start(calls[call]())
    await assert_waiting(calling)
    kernel.release()
    got = await calling
    if call == "send":
        assert_same((await receiver.recv(device="cpu")).numpy(), pattern(MiB))
    else:
        assert_same(peek(gpu, torch, got).numpy(), pattern(MiB, 1))


async def test_a_torch_without_cuda_leaves_the_message_queued(gpu, torch, pair, monkeypatch):
    await pair[0].send(upload(gpu, torch, torch.ones(3)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(msgxfer.DeviceError, match=r"torch can't use CUDA.*device=\"cpu\""):
        await pair[1].recv()
    assert (await pair[1].recv(device="cpu")).tolist() == [1, 1, 1]


async def test_receiving_on_another_gpu_makes_no_context_on_the_current_one(gpu, torch, pair):
    if gpu.machine is None:
        pytest.skip("only the stand-in lists its contexts")
    got = await exchange(pair, torch.arange(9), pair[1].recv(device="cuda:1"))
    assert got.device.index == 1 and gpu.machine.contexts == {1}
