"""Real clusters, whose workers are processes under nannies."""

import os
import signal
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from tests.dask.support import exchange_between_all, local_cluster
from tests.support.data import MiB, assert_same, pattern

pytestmark = pytest.mark.keeps_descriptors


@pytest.fixture(scope="module")
def client():
    with local_cluster() as cluster, Client(cluster) as client:
        yield client


class Accumulator:
    def __init__(self):
        self.total = 0

    def add(self, array):
        self.total = self.total + array
        return self.total


def slowly_doubled(block):
    time.sleep(0.05)
    return 2 * block


def test_workers_on_one_host_use_shared_memory(client):
    addresses = [client.scheduler.address, *client.nthreads()]
    assert all(address.startswith("msgxfer://127.0.0.1:") for address in addresses)
    assert list(exchange_between_all(client).values()) == [{"shm"}] * 2
    assert client.scheduler_comm.comm.transport == "shm"


@pytest.mark.parametrize("direct", [False, True])
def test_scatter_and_gather(client, direct):
    values = [pattern(70 * MiB).view("i8"), pattern(24).reshape(2, 12).T, b"bytes", {"k": 1.5}]
    futures = client.scatter(values, direct=direct, broadcast=True, hash=False)
    assert_same(client.gather(futures, direct=direct), values)
    assert client.submit(lambda array: array.flags.writeable, futures[0]).result()


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_rechunk(client, method):
    expected = np.random.default_rng(0).random((1500, 1200))
    rows = da.arange(1500, chunks=250)[:, None] + da.from_array(expected[0], chunks=-1)
    columns = rows.rechunk((1500, 200), method=method)
    assert_same(columns.compute(), np.arange(1500)[:, None] + expected[0])


def test_adding_the_transpose(client):
    x = da.random.default_rng(0).random((2000, 2000), chunks=500).persist()
    expected = x.compute()
    assert_same((x + x.T).compute(), expected + expected.T)


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_dataframe_shuffle(client, method):
    keys = np.random.default_rng(0).integers(0, 100, 50_000)
    frame = pd.DataFrame({"key": keys, "value": np.arange(len(keys)) / 2, "row": range(len(keys))})
    shuffled = dd.from_pandas(frame, npartitions=6).shuffle("key", shuffle_method=method)
    parts = client.gather(client.compute(shuffled.to_delayed()))
    assert sum(part.key.nunique() for part in parts) == 100
    pd.testing.assert_frame_equal(
        pd.concat(parts).sort_values("row"), frame, check_index_type=False
    )


def test_actors(client):
    home, elsewhere = client.nthreads()
    actor = client.submit(Accumulator, actor=True, workers=[home]).result()
    array = np.arange(500_000)
    assert_same(actor.add(array).result(), array)
    from_a_task = client.submit(lambda actor: actor.add(1).result(), actor, workers=[elsewhere])
    assert_same(from_a_task.result(), array + 1)


def test_a_tasks_error_reaches_the_client(client):
    with pytest.raises(ZeroDivisionError):
        client.submit(divmod, 1, 0).result()


def test_a_worker_killed_mid_computation(client):
    pids = client.run(os.getpid)
    victim = next(iter(pids))
    x = da.arange(1000 * 1000, chunks=200_000).reshape(1000, 1000).rechunk(200)
    doubled = x.map_blocks(slowly_doubled, meta=x)
    future = client.compute(doubled + doubled.T)
    while not any("doubled" in str(key) for key in client.has_what()[victim]):
        assert not future.done()
    os.kill(pids[victim], signal.SIGKILL)
    assert not future.done()
    expected = 2 * np.arange(1000 * 1000).reshape(1000, 1000)
    assert_same(future.result(), expected + expected.T)
    client.wait_for_workers(2)
    assert victim not in client.nthreads()


def test_restart(client):
    before = set(client.run(os.getpid).values())
    client.restart()
    assert len(set(client.run(os.getpid).values()) - before) == 2
    assert list(exchange_between_all(client).values()) == [{"shm"}] * 2
