"""The GPU channel over many rounds, between containers, and under other allocators."""

import asyncio
import gc
import os
import tempfile
from pathlib import Path

import pytest

import msgxfer
from msgxfer.gpu import mappings
from tests.gpu.harness import carried, exchange, open_gpu
from tests.gpu.stand_in.machine import Allocation
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.namespaces import container, launched
from tests.support.tasks import cancel, start, turns, until

SIZE = 3 * MiB


def memory_in_use(machine):
    gc.collect()
    blocks = [block for block in machine._allocations if type(block) is Allocation]
    return sum(block.size for block in blocks if not block.is_free) + machine.shared_bytes()


@only("shm")
async def test_fifty_rounds_of_a_model_leave_no_memory_behind(
    simulated, small_slots, link, monkeypatch
):
    """Both ends are on this machine, so it counts the memory of both."""
    gpu, hosts = simulated, {f"layer {n}": pattern(256 * KiB, n) for n in range(10)}
    monkeypatch.setattr(mappings, "IDLE_SECONDS", 0.2)
    model = {name: gpu.upload(host) for name, host in hosts.items()}
    at_start = memory_in_use(gpu.machine)

    async def one_round(sender, receiver, number):
        receiving, sending = await start(receiver.recv()), await start(sender.send(model))
        await turns(number // 5)
        was_cancelled = number % 5 < 2 and await cancel([receiving, sending][number % 5])
        await asyncio.wait([sending])
        await sender.send("end")
        got = await (receiver.recv() if receiving.cancelled() else receiving)
        if got == "end":
            assert sending.cancelled()
        else:
            assert_same({name: gpu.peek(array) for name, array in got.items()}, hosts)
            assert await receiver.recv() == "end"
        return was_cancelled

    async with msgxfer.listen("shm://127.0.0.1:0") as listener:
        sender, receiver = await asyncio.gather(
            msgxfer.connect(listener.address), listener.accept()
        )
    assert sum([await one_round(sender, receiver, number) for number in range(50)]) >= 2
    async with receiver:
        await sender.send(model, "never received")
        await sender.close()
        assert carried(sender) >= 30 * 10 * 256 * KiB
        assert memory_in_use(gpu.machine) > at_start
    del receiver  # Until now, the last message could still be read.
    await until(lambda: not (gpu.machine.handles or gpu.machine.shared_bytes()))
    assert memory_in_use(gpu.machine) == at_start


async def echo(parent, address, is_real):
    with open_gpu(is_real):
        async with msgxfer.connect(address) as ep:
            receiving = await start(ep.recv())
            parent.tell({os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "ipc")})
            await ep.send(await receiving)


@only("shm-path")
async def test_separate_pid_and_ipc_namespaces(is_real, link, transport_directory):
    with open_gpu(is_real) as gpu, tempfile.TemporaryDirectory(dir=transport_directory) as root:
        volume, there = Path(root, "volume"), Path(root, "there")
        volume.mkdir()
        there.mkdir()
        async with msgxfer.listen(f"shm://{volume}/s") as listener:
            with launched(container(volume, there), echo, f"shm://{there}/s", is_real) as child:
                ep = await link.accept(listener)
                ours = {os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "ipc")}
                assert ours.isdisjoint(await child.hear())
                got = await exchange([ep], gpu.upload(pattern(SIZE)), ep.recv())
                assert_same(gpu.peek(got), pattern(SIZE))
                # A real driver may refuse to share across namespaces, and must then be named.
                assert carried(ep) == 2 * SIZE or (is_real and ep.stats.fallbacks["gpu"])
                await child.hear()


async def pass_both_ways(ep, library, leads):
    """Each side sends one array for `recv`, and one for `recv_into`."""
    if library == "cupy":
        import cupy

        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
        upload, download = cupy.asarray, cupy.asnumpy
    else:
        import torch

        upload, download = lambda host: torch.from_numpy(host).cuda(), lambda t: t.cpu().numpy()
    for sends in (leads, not leads):
        for seed in (1, 2):
            if sends:
                await ep.recv("ready")
                await ep.send(upload(pattern(SIZE, seed)))
            else:
                receiving = await start(
                    ep.recv() if seed == 1 else ep.recv_into(upload(pattern(SIZE)))
                )
                await ep.send(None, "ready")
                assert_same(download(await receiving), pattern(SIZE, seed))
    return carried(ep)


async def with_allocator(parent, address, library, setting):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
    if address is None:
        async with msgxfer.listen("shm://127.0.0.1:0") as listener:
            parent.tell(listener.address)
            async with await listener.accept() as ep:
                return await pass_both_ways(ep, library, True)
    async with msgxfer.connect(address) as ep:
        return await pass_both_ways(ep, library, False)


@only("shm")
@pytest.mark.parametrize(
    ("library", "first", "second"),
    [
        ("torch", "expandable_segments:True", "expandable_segments:True"),
        ("torch", "expandable_segments:True", "expandable_segments:False"),
        ("torch", "backend:cudaMallocAsync", "backend:cudaMallocAsync"),
        ("cupy", "", ""),
    ],
)
async def test_expandable_segments_and_async_pools(is_real, link, library, first, second):
    if not is_real:
        pytest.skip("needs a real GPU")
    if library == "torch" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    listening = link.child(with_allocator, None, library, first)
    connecting = link.child(with_allocator, await listening.hear(), library, second)
    assert [await listening.hear(), await connecting.hear()] == [4 * SIZE] * 2
