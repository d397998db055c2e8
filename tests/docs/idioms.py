"""What the reference pages show in fragments. Type checkers read this, and nothing runs it."""

import asyncio
import multiprocessing.connection
from dataclasses import dataclass
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import msgxfer
import msgxfer.multiprocessing as mp
from msgxfer import sync


@msgxfer.register
@dataclass
class Step:
    number: int


async def echo(ep: msgxfer.Endpoint) -> None:
    async for message in ep:
        await ep.send(message)


async def with_asyncio(grid: NDArray[np.float32]) -> None:
    await msgxfer.listen("127.0.0.1:0", lambda ep: ep.serve(sum))
    async with msgxfer.listen("127.0.0.1:0", echo, token="secret") as listener:
        ep = await asyncio.create_task(msgxfer.connect(listener.address, token="secret"))
        assert_type(ep, msgxfer.Endpoint)
        await ep.send(Step(1), tag=("halo", 1))
        assert_type(await ep.recv_into(grid, tag=("halo", 1)), NDArray[np.float32])
        update = await ep.recv_into({"weights": grid})
        print(update["step"] + 1, update["name"].upper())
        print((await ep.recv_into([grid]))[1].upper())
        async with asyncio.timeout(1):
            print(await ep.request({"ids": grid}, into=grid))
        async for item in ep.stream("prompt"):
            print(item)
        await listener.serve_forever()


def blocking(grid: NDArray[np.float32]) -> None:
    with sync.connect("127.0.0.1:5000", timeout=1) as ep:
        assert_type(ep.recv_into(grid, timeout=1), NDArray[np.float32])
        print(ep.recv_into({"weights": grid})["name"].upper())
        assert_type(sync.wait([ep]), list[sync.Endpoint])
        for item in ep.stream("prompt", timeout=1):
            print(item)


def pipes() -> None:
    a, b = sync.Pipe()
    assert_type(sync.wait([a, b]), list[sync.PipeEnd])
    print(multiprocessing.connection.wait([a, b]))


def pools() -> None:
    with mp.ProcessPoolExecutor(8) as pool:
        assert_type(list(pool.map(str, [1])), list[str])
    with mp.Pool(2) as workers:
        print(workers.map(abs, [1]))
    queue: mp.Queue[int] = mp.Queue()
    mp.Process(target=queue.put, args=(1,)).start()
    assert_type(queue.get(), int)


def shared_arrays(dtype_of_torch: object) -> None:
    assert_type(msgxfer.shared_empty((1080, 1920, 3), np.uint8), NDArray[np.uint8])
    assert_type(msgxfer.shared_empty(3), NDArray[np.float64])
    assert_type(msgxfer.shared_empty([3], "f4"), NDArray[Any])
    assert_type(msgxfer.shared_empty(3, dtype_of_torch), Any)


def stored() -> None:
    header, frames = msgxfer.serialize(Step(1))
    print(msgxfer.deserialize(header, frames))
