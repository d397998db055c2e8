"""Heat spreads over a plate that is cut into strips, one for each process.

python examples/halo_exchange.py

At each step, neighbours swap their edge columns. A column is a strided view: it is sent as it is,
and received straight into the grid. The result is checked against one process doing it all.
"""

import asyncio
import multiprocessing
import sys

import numpy as np

import msgxfer

STRIPS = 3
ROWS = 200
COLUMNS_PER_STRIP = 60
STEPS = 50


def initial_plate() -> np.ndarray:
    """The outermost rows and columns keep their temperature."""
    return np.random.default_rng(0).random((ROWS, STRIPS * COLUMNS_PER_STRIP + 2))


def relax(grid: np.ndarray) -> None:
    grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


async def swap(neighbour: msgxfer.Endpoint, edge: np.ndarray, halo: np.ndarray, step: int) -> None:
    tag = ("halo", step)
    await asyncio.gather(neighbour.recv_into(halo, tag), neighbour.send(edge, tag))


async def compute_strip(coordinator_address: str) -> None:
    async with (
        msgxfer.listen("127.0.0.1:0") as listener,
        msgxfer.connect(coordinator_address) as coordinator,
    ):
        await coordinator.send(listener.address, "address")
        job = await coordinator.recv("job")
        grid = job["grid"]

        sides = []
        if job["left_address"]:
            sides.append((await msgxfer.connect(job["left_address"]), grid[:, 1], grid[:, 0]))
        if job["has_right"]:
            sides.append((await listener.accept(), grid[:, -2], grid[:, -1]))

        for step in range(STEPS):
            relax(grid)
            await asyncio.gather(*(swap(*side, step) for side in sides))

        await coordinator.send(grid[:, 1:-1], "result")
        for neighbour, _, _ in sides:
            await neighbour.close()


def strip_process(coordinator_address: str) -> None:
    asyncio.run(compute_strip(coordinator_address))


async def coordinate(listener: msgxfer.Listener, plate: np.ndarray) -> None:
    workers = [await listener.accept() for _ in range(STRIPS)]
    addresses = [None] + [await worker.recv("address") for worker in workers]
    strips = [
        plate[:, rank * COLUMNS_PER_STRIP : (rank + 1) * COLUMNS_PER_STRIP + 2]
        for rank in range(STRIPS)
    ]
    for rank, (worker, strip) in enumerate(zip(workers, strips, strict=True)):
        job = {"grid": strip, "left_address": addresses[rank], "has_right": rank < STRIPS - 1}
        await worker.send(job, "job")
    for worker, strip in zip(workers, strips, strict=True):
        await worker.recv_into(strip[:, 1:-1], "result")
        await worker.close()


async def main() -> None:
    plate = initial_plate()
    spawn = multiprocessing.get_context("spawn")
    async with msgxfer.listen("127.0.0.1:0") as listener:
        processes = [
            spawn.Process(target=strip_process, args=(listener.address,), daemon=True)
            for _ in range(STRIPS)
        ]
        for process in processes:
            process.start()
        await coordinate(listener, plate)
    for process in processes:
        await asyncio.to_thread(process.join)

    expected = initial_plate()
    for _ in range(STEPS):
        relax(expected)
    if any(process.exitcode for process in processes) or not np.array_equal(plate, expected):
        sys.exit("A process failed, or the strips differ from the one-process result.")
    print(f"After {STEPS} steps, {STRIPS} processes match the one-process result exactly.")


if __name__ == "__main__":
    asyncio.run(main())
