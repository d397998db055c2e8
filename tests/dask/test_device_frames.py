"""Dask's own CuPy and RMM serializers, over the stand-in for the GPU."""

import asyncio
import importlib.util
import sys
from types import SimpleNamespace

import distributed.protocol
import numpy as np
import pytest
from distributed.protocol import to_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
from distributed.protocol.serialize import dask_deserialize, dask_serialize

from msgxfer.dask import comm
from tests.dask.support import carry, connected
from tests.gpu.harness import open_gpu
from tests.support.data import KiB, MiB, assert_same, pattern

VALUES = pattern(MiB).view("i4").reshape(512, -1)


class DeviceBuffer:
    """As RMM's: a copy of the memory at `ptr`, if that is given."""

    made = 0

    def __init__(self, *, ptr=None, size):
        DeviceBuffer.made += 1
        cupy = sys.modules["cupy"]
        self.array = cupy.ndarray((size,), np.uint8)
        self.nbytes = size
        if ptr is None:
            return
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(self.array.data.ptr, ptr, size, runtime.memcpyDefault, 0)
        cupy.cuda.Stream.null.synchronize()

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


def rmm_cupy_allocator(nbytes):
    cuda, buffer = sys.modules["cupy"].cuda, DeviceBuffer(size=nbytes)
    return cuda.MemoryPointer(cuda.UnownedMemory(buffer.array.data.ptr, nbytes, buffer, 0), 0)


@pytest.fixture
def gpu(monkeypatch):
    with open_gpu(False) as gpu:
        cupy, upload = gpu.cupy, gpu.cupy.asarray
        what_dask_also_uses = {
            "__version__": "13",
            "dtype": np.dtype,
            "asarray": lambda array: array if type(array) is cupy.ndarray else upload(array),
        }
        for name, value in what_dask_also_uses.items():
            monkeypatch.setattr(cupy, name, value, raising=False)
        monkeypatch.setitem(sys.modules, "rmm", SimpleNamespace(DeviceBuffer=DeviceBuffer))
        allocators = SimpleNamespace(rmm_cupy_allocator=rmm_cupy_allocator)
        monkeypatch.setitem(sys.modules, "rmm.allocators.cupy", allocators)
        monkeypatch.setitem(sys.modules, "cupyx", None)
        # NumPy's serializers register once, which must not be in the copies below.
        importlib.import_module("distributed.protocol.numpy")
        for dispatch in (cuda_serialize, cuda_deserialize, dask_serialize, dask_deserialize):
            monkeypatch.setattr(dispatch, "_lookup", dict(dispatch._lookup))
            monkeypatch.setattr(dispatch, "_lazy", dict(dispatch._lazy))
        importlib.import_module("distributed.protocol.cupy")
        yield gpu
        for name in ("cupy", "rmm"):
            del sys.modules[f"distributed.protocol.{name}"]
            delattr(distributed.protocol, name)


async def test_device_and_host_arrays_in_one_message(gpu, comms):
    on_device = [gpu.upload(VALUES), gpu.upload(VALUES).T, gpu.upload(VALUES[:1, :2])]
    *received, on_host = await carry(*comms, list(map(to_serialize, [*on_device, VALUES])))
    for got, sent in zip(received, [VALUES, VALUES.T, VALUES[:1, :2]], strict=True):
        assert_same(gpu.peek(got), sent)
    assert_same(on_host, VALUES)


@pytest.mark.parametrize("scheduler_has_room", [True, False])
async def test_a_scheduler_forwards_device_frames(gpu, scheduler_has_room):
    array = gpu.upload(VALUES)
    async with connected(listen_args={"deserialize": False}) as (client, scheduler):
        with gpu.memory_limit(2 * MiB if scheduler_has_room else KiB):
            held = await carry(client, scheduler, to_serialize(array))
        assert held.header["serializer"] == "cuda"
        assert list(map(type, held.frames)) == [type(array) if scheduler_has_room else memoryview]
        assert_same((await carry(scheduler, client, held)).get(), VALUES)


async def test_explicit_serializers_are_respected(gpu):
    async with connected(listen_args={"deserialize": False}) as comms:
        with pytest.raises(TypeError, match="Could not serialize"):
            message = to_serialize(gpu.upload(VALUES))
            await comms[0].write(message, serializers=["msgpack"], on_error="raise")


async def test_an_rmm_buffer_arrives_as_one(gpu):
    source = gpu.upload(pattern(100))
    async with connected() as comms:
        got = await carry(*comms, to_serialize(DeviceBuffer(ptr=source.data.ptr, size=100)))
    assert type(got) is DeviceBuffer
    assert_same(gpu.peek(got.array), pattern(100))


async def test_a_large_frame_goes_from_gpu_to_gpu_and_straight_into_rmms_memory(gpu, monkeypatch):
    source = gpu.upload(pattern(3 * MiB))
    message = to_serialize(DeviceBuffer(ptr=source.data.ptr, size=source.nbytes))
    monkeypatch.setattr(DeviceBuffer, "made", 0)
    async with connected() as (near, far):
        await carry(near, far, "connected")
        got, _ = await asyncio.gather(far.read(), near.write(message))
        assert near._endpoint.stats.bytes_by_channel["gpu"] == source.nbytes
    assert type(got) is DeviceBuffer and DeviceBuffer.made == 1
    assert_same(gpu.peek(got.array), pattern(3 * MiB))


async def test_a_worker_with_rmm_and_no_cupy_yet_sends_device_frames(gpu, monkeypatch):
    source = gpu.upload(pattern(100))
    message = to_serialize(DeviceBuffer(ptr=source.data.ptr, size=100))
    async with connected(listen_args={"deserialize": False}) as (client, scheduler):
        with monkeypatch.context() as patch:
            # Describing the frame imports CuPy, which Dask's choice of serializer comes before.
            modules = {name: each for name, each in sys.modules.items() if name != "cupy"}
            patch.setattr(comm, "sys", SimpleNamespace(modules=modules))
            patch.setattr(comm, "_is_cupy_installed", lambda: True)
            await client.write(message)
        assert (await scheduler.read()).header["serializer"] == "cuda"


@pytest.mark.parametrize("library", ["rmm", "numba.cuda"])
async def test_without_cupy_dasks_own_serializers_stay(monkeypatch, request, library):
    class OnDevice:
        pass

    for dispatch, frame in (cuda_serialize, b"on the device"), (dask_serialize, b"on the host"):
        monkeypatch.setitem(dispatch._lookup, OnDevice, lambda _, frame=frame: ({}, [frame]))
    monkeypatch.setattr(comm, "sys", SimpleNamespace(modules={library: object()}))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "cupy" else find_spec(name, *rest),
    )
    comm._is_cupy_installed.cache_clear()
    request.addfinalizer(comm._is_cupy_installed.cache_clear)
    async with connected(listen_args={"deserialize": False}) as comms:
        held = await carry(*comms, to_serialize(OnDevice()))
    assert held.header["serializer"] == "dask"


async def test_frames_that_a_scheduler_held_on_the_host_return_to_the_gpu(gpu):
    source = gpu.upload(VALUES)
    message = [DeviceBuffer(ptr=source.data.ptr, size=MiB), source]
    async with connected(listen_args={"deserialize": False}) as (client, scheduler):
        with gpu.memory_limit(KiB):
            held = await carry(client, scheduler, list(map(to_serialize, message)))
        assert [type(each.frames[0]) for each in held] == [memoryview] * 2
        buffer, array = await carry(scheduler, client, held)
    assert type(buffer) is DeviceBuffer
    assert_same(gpu.peek(buffer.array), pattern(MiB))
    assert_same(array.get(), VALUES)


async def test_a_full_gpu_costs_a_worker_one_message(gpu):
    array = gpu.upload(VALUES)
    async with connected() as comms:
        with gpu.memory_limit(KiB), pytest.raises(MemoryError):
            await carry(*comms, to_serialize(array))
        assert await carry(*comms, "next") == "next"
