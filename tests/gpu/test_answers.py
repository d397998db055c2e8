"""An answer on a GPU is the value that the work queued before its return gives."""

import asyncio

import numpy as np
import pytest

from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, until

SIZE = 11 * MiB


@only("tcp")
@pytest.mark.parametrize("step", [1, 3])
async def test_later_work_on_its_stream_does_not_change_it(gpu, pair, step):
    client, server = pair
    array, stream, kernels = gpu.upload(np.zeros(SIZE, np.uint8)), gpu.stream(), []

    def refill(seed):
        kernels.append(gpu.fill_later(stream, array, pattern(SIZE, seed)))
        return array[::step]

    with stream:
        serving = await start(server.serve(refill))
        asking = asyncio.gather(*[client.request(seed, device="cpu") for seed in range(3)])
        await until(lambda: len(kernels) == 3)
    gpu.release_all()
    assert_same(await asking, [pattern(SIZE, seed)[::step] for seed in range(3)])
    await cancel(serving)
