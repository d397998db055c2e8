"""What can be sent from a GPU, and what it arrives as."""

import dataclasses

import numpy as np
import pytest

import msgxfer
from tests.gpu.harness import DLPack, Interface, exchange, open_gpu
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import cancel, start

LAYOUTS = {
    "whole": lambda a: a,
    "offset": lambda a: a[3:9],
    "every other": lambda a: a[::2, 1::2, ::3],
    "column": lambda a: a[:, :, 5],
    "rows": lambda a: a[:, 2:17],
    "reversed": lambda a: a[::-1, :, ::-1],
    "fortran": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 0, 2),
    "0-d": lambda a: a[4, 5, 6, ...],
    "empty": lambda a: a[:, :0],
}
PADDED = np.dtype(
    {"names": ["x", "z"], "formats": ["u1", "<f4"], "offsets": [0, 8], "itemsize": 16}
)


def grid(dtype, seed=0):
    dtype = np.dtype(dtype)
    return pattern(12 * 20 * 30 * dtype.itemsize, seed).view(dtype).reshape(12, 20, 30)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert_same(got.tobytes(), expected.tobytes())


@pytest.mark.parametrize("receive_first", [True, False])
async def test_a_large_array(gpu, pair, receive_first):
    host = pattern(11 * MiB + 5)
    got = await exchange(pair, gpu.upload(host), pair[1].recv(), receive_first)
    assert_same(gpu.peek(got), host)


async def echo_plus_one(ep, parent, is_real):
    with open_gpu(is_real):
        array = await ep.recv()
        array += 1
        await ep.send(array)


async def test_between_processes(gpu, link, is_real):
    ep, child = await link.peer(echo_plus_one, is_real)
    host = np.arange(MiB).reshape(1024, -1)
    await ep.send(gpu.upload(host))
    assert_same(gpu.peek(await ep.recv()), host + 1)
    await child.hear()


@only("tcp")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["u1", "f2", "c16"])
async def test_every_layout_both_ways(tiny_chunks, gpu, pair, dtype, layout):
    view = LAYOUTS[layout]
    host = view(grid(dtype))
    source = view(gpu.upload(grid(dtype)))
    got = await exchange(pair, source, pair[1].recv())
    assert_same_bits(gpu.peek(got), host)
    assert got.flags.f_contiguous if layout == "fortran" else got.flags.c_contiguous

    for message in [source, host.copy()]:
        expected = grid(dtype, 1)
        whole = gpu.upload(expected)
        out = view(whole)
        assert await exchange(pair, message, pair[1].recv_into(out)) is out
        view(expected)[...] = host
        assert_same_bits(gpu.peek(whole), expected)


@only("tcp")
async def test_a_large_strided_view_needs_no_whole_copy(gpu, pair):
    host = pattern(24 * MiB).view(np.int32).reshape(-1, 2)
    source, whole = gpu.upload(host), gpu.upload(np.zeros_like(host))
    with gpu.memory_limit(5 * MiB):
        await exchange(pair, source[:, 0], pair[1].recv_into(whole[::-1, 1]))
    assert_same(gpu.peek(whole), np.stack([0 * host[:, 0], host[::-1, 0]], axis=1))


@only("tcp")
async def test_a_broadcast_array_is_sent_but_not_received_into(gpu, pair):
    array = gpu.cupy.broadcast_to(gpu.upload(np.arange(5)), (3, 5))
    got = await exchange(pair, array, pair[1].recv())
    assert_same(gpu.peek(got), np.tile(np.arange(5), (3, 1)))
    with pytest.raises(msgxfer.BufferMismatch, match="overlap"):
        await pair[1].recv_into(array)


@pytest.mark.parametrize("dtype", [*"bhilBHILefdFD", "bfloat16", "u1,<f8"])
def test_every_dtype_through_serialize(gpu, dtype):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    header, frames = msgxfer.serialize(gpu.upload(grid(dtype))[::2])
    assert [bytes(frame) for frame in frames] == [grid(dtype)[::2].tobytes()]
    assert_same_bits(gpu.peek(msgxfer.deserialize(header, frames)), grid(dtype)[::2])
    assert_same_bits(msgxfer.deserialize(header, frames, device="cpu"), grid(dtype)[::2])


@only("tcp")
async def test_the_padding_of_records_is_neither_read_nor_written(tiny_chunks, gpu, pair):
    def records(array):
        return gpu.cupy.ndarray((500,), PADDED, array.data)

    raw, before = pattern(8000).reshape(500, 16), pattern(8000, 1).reshape(500, 16)
    is_field = np.isin(np.arange(16), [0, 8, 9, 10, 11])
    source, whole = records(gpu.upload(raw)), gpu.upload(before)
    assert bytes(msgxfer.serialize(source)[1][0]) == (raw * is_field).tobytes()
    await exchange(pair, source, pair[1].recv_into(records(whole)))
    assert_same(gpu.peek(whole), np.where(is_field, raw, before))


@msgxfer.register
@dataclasses.dataclass
class GpuLayer:
    weights: object


@only("tcp")
@pytest.mark.parametrize("path", ["posted", "queued", "serialize"])
async def test_nested_among_host_values(gpu, pair, path):
    hosts = [pattern(size, size) for size in [3 * MiB, 0, *range(1, 40)]]
    arrays = [gpu.upload(host) for host in hosts]
    cells = np.empty(1, object)
    cells[0] = arrays[3]
    on_host = {"strided": pattern(MiB)[::2], "bytes": b"x" * 5000, "none": np.empty(0), "n": 7}
    message = {
        **on_host,
        "all": arrays,
        "mixed": [(gpu.upload(host), host) for host in hosts[2:12]],
        "layer": GpuLayer(arrays[0]),
        "cells": cells,
    }
    if path == "serialize":
        got = msgxfer.deserialize(*msgxfer.serialize(message))
    else:
        got = await exchange(pair, message, pair[1].recv(), path == "posted")
    assert_same({key: got[key] for key in on_host}, on_host)
    assert_same([gpu.peek(array) for array in got["all"]], hosts)
    assert_same([(gpu.peek(a), host) for a, host in got["mixed"]], [(h, h) for h in hosts[2:12]])
    assert got["layer"].weights is got["all"][0]
    assert got["cells"][0] is got["all"][3]


@only("tcp")
@pytest.mark.parametrize("layout", ["whole", "reversed", "fortran", "empty"])
@pytest.mark.parametrize("producer", [Interface, DLPack])
async def test_other_producers_arrive_as_cupy_and_can_be_filled(gpu, pair, producer, layout):
    def wrap(array):
        view = LAYOUTS[layout](array)
        return DLPack(view, gpu.stream()) if producer is DLPack else Interface(view)

    host, whole = LAYOUTS[layout](grid("i4")), gpu.upload(grid("i4", 1))
    got = await exchange(pair, [wrap(gpu.upload(grid("i4")))], pair[1].recv())
    assert_same(gpu.peek(got[0]), host)
    await exchange(pair, host, pair[1].recv_into(wrap(whole)))
    assert_same(LAYOUTS[layout](gpu.peek(whole)), host)


@pytest.mark.parametrize("dtype", ["<M8[s]", "<i4,<i4"])
def test_an_interface_keeps_dtypes_that_cupy_cannot_compute_with(gpu, dtype):
    dtype = np.dtype(dtype)
    producer = Interface(gpu.upload(np.arange(4)), typestr=dtype.str, descr=dtype.descr)
    got = msgxfer.deserialize(*msgxfer.serialize(producer))
    assert got.dtype == dtype
    assert_same(gpu.peek(gpu.view(got.data.ptr, 32, got)), np.arange(4).view(np.uint8))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"mask": object()}, "mask"),
        ({"typestr": "|O"}, "pointers"),
        ({"strides": (8, 8)}, "impossible"),
        ({"shape": None}, "failed to export"),
        ({"data": (0, False)}, "CUDA doesn't know"),
        ({"data": (4096, False)}, "CUDA doesn't know"),
    ],
)
def test_a_bad_interface_is_refused_with_its_path(gpu, changes, complaint):
    with pytest.raises(msgxfer.SerializationError, match=rf'message\["a"\]\[0\].*{complaint}'):
        msgxfer.serialize({"a": [Interface(gpu.upload(np.arange(4)), **changes)]})


def test_a_subclass_is_refused(gpu):
    class Tagged(gpu.cupy.ndarray):
        pass

    with pytest.raises(msgxfer.SerializationError, match="subclass"):
        msgxfer.serialize(Tagged((3,), "u1"))


@only("tcp")
async def test_an_out_that_does_not_fit_leaves_the_message_queued(gpu, pair):
    sender, receiver = pair
    await sender.send(gpu.upload(np.arange(6)))
    info = await receiver.probe()
    assert (info.shape, info.dtype, info.device) == ((6,), np.int64, "cuda:0")
    fitting = gpu.upload(np.zeros(6, np.int64))
    for out in [
        fitting[:5],
        gpu.upload(np.zeros(6)),
        Interface(fitting, data=(fitting.data.ptr, True)),
    ]:
        with pytest.raises(msgxfer.BufferMismatch):
            await receiver.recv_into(out)
    assert_same(await receiver.recv_into(np.empty(6, np.int64)), np.arange(6))


@only("tcp")
async def test_a_read_only_dlpack_producer_is_not_written(simulated, pair):
    class Frozen(DLPack):
        def __dlpack__(self, *, stream, max_version):
            decoy = self._array._decoy()
            decoy.flags.writeable = False
            return decoy.__dlpack__(max_version=max_version)

    with pytest.raises(msgxfer.BufferMismatch, match="read-only"):
        await pair[1].recv_into(Frozen(simulated.upload(np.arange(6)), None))


@only("tcp")
async def test_a_producer_that_cannot_show_that_it_is_writable_is_not_written(gpu, pair):
    class Unversioned(DLPack):
        def __dlpack__(self, *, stream):
            return super().__dlpack__(stream=stream)

    array = gpu.upload(np.arange(6))
    producer = Unversioned(array, gpu.stream())
    await pair[0].send(np.ones(6, np.int64))
    with pytest.raises(msgxfer.BufferMismatch, match="doesn't show that it may be written"):
        await pair[1].recv_into(producer)
    assert_same(gpu.peek(array), np.arange(6))
    producer.__cuda_array_interface__ = array.__cuda_array_interface__
    await pair[1].recv_into(producer)
    assert_same(gpu.peek(array), np.ones(6, np.int64))


def test_a_dlpack_dtype_that_cupy_lacks_is_refused_with_a_way_round(gpu, torch):
    class Float8:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            device = "cuda" if gpu.machine is None else "cpu"
            return torch.zeros(4, dtype=torch.float8_e4m3fn, device=device).__dlpack__()

    with pytest.raises(msgxfer.SerializationError, match=r"torch\.from_dlpack"):
        msgxfer.serialize(Float8())


@only("tcp")
async def test_bytes_fill_a_gpu_array(gpu, pair):
    out = gpu.upload(np.zeros((4, 25), np.int32))
    await exchange(pair, pattern(400).tobytes(), pair[1].recv_into(out))
    assert gpu.peek(out).tobytes() == pattern(400).tobytes()


@pytest.mark.parametrize("nbytes", [100, 3 * MiB])
async def test_requests_and_answers(gpu, pair, nbytes):
    client, server = pair
    serving = await start(server.serve(lambda array: {"on": array}, device="cuda"))
    assert_same(gpu.peek((await client.request(pattern(nbytes)))["on"]), pattern(nbytes))
    got = await client.request(gpu.upload(pattern(nbytes)), device="cpu")
    assert_same(got, {"on": pattern(nbytes)})
    await cancel(serving)


@only("shm")
@pytest.mark.parametrize("nbytes", [200 * 1024, 3 * MiB])
async def test_a_request_that_the_device_has_no_room_for_is_refused(gpu, pair, nbytes):
    client, server = pair
    serving = await start(server.serve(lambda array: array.nbytes, device="cuda"))
    with gpu.memory_limit(1024), pytest.raises(msgxfer.RemoteError) as caught:
        await client.request(pattern(nbytes))
    assert caught.value.type_name == "DeviceError"
    assert await client.request(pattern(8)) == 8 and server.stats.bytes_buffered == 0
    await cancel(serving)


@only("shm", "ucx")
@pytest.mark.parametrize("receive_first", [True, False])
@pytest.mark.parametrize("nbytes", [100, 8192, 3 * MiB])
async def test_a_tree_fills_host_and_gpu_arrays_and_tied_ones_arrive(
    gpu, pair, nbytes, receive_first
):
    hosts = [pattern(nbytes, seed) for seed in range(12)]
    sent = [gpu.upload(each) for each in hosts]
    sent += [sent[0][:], sent[1][:], sent[2][:], hosts[3]]
    hosts += hosts[:4]
    out = [gpu.upload(np.zeros(2 * nbytes, np.uint8))[::2] for _ in range(13)]
    out[1] = np.zeros(nbytes, np.uint8)
    for receive in (pair[1].recv_into(out), pair[1].recv()):
        got = await exchange(pair, sent, receive, receive_first)
        assert_same([each if type(each) is np.ndarray else gpu.peek(each) for each in got], hosts)
        assert type(got[13]) is gpu.cupy.ndarray and got[13].data.ptr != got[2].data.ptr
    assert got[14] is got[2]
    assert_same([gpu.peek(out[12]), out[1]], hosts[:2])


def test_deserialize_returns_only_when_every_chunk_is_on_the_gpu(gpu):
    host = pattern(7 * MiB)
    assert_same(gpu.peek(msgxfer.deserialize(*msgxfer.serialize(host), device="cuda")), host)
