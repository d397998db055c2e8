"""Comms and clusters that stay on loopback."""

import asyncio
import contextlib
import logging

from distributed import LocalCluster
from distributed.comm import connect, listen
from distributed.comm.core import Comm


@contextlib.asynccontextmanager
async def connected(scheme="msgxfer", *, listen_args=None, connect_args=None):
    """Yield a client's comm and its server's, both in this process."""
    accepted = asyncio.Queue()
    async with listen(f"{scheme}://127.0.0.1:0", accepted.put, **listen_args or {}) as listener:
        client = await connect(listener.contact_address, **connect_args or {})
        server = await accepted.get()
    try:
        yield client, server
    finally:
        client.abort()
        server.abort()


async def carry(sender, receiver, message, **arguments):
    _, received = await asyncio.gather(sender.write(message, **arguments), receiver.read())
    return received


def local_cluster(protocol="msgxfer", **arguments):
    return LocalCluster(
        protocol=protocol,
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=1,
        memory_limit=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
        **arguments,
    )


def open_comms():
    return [comm for comm in list(Comm._instances) if not comm.closed()]


def outgoing_transports(dask_worker):
    """For `Client.run`: the transports of a worker's comms, by the address that it dialled."""
    pool = dask_worker.rpc
    return {
        address: {comm.transport for comm in pool.available[address] | pool.occupied[address]}
        for address in {*pool.available, *pool.occupied}
    }


def exchange_between_all(client):
    """Have each worker fetch from each other, and return the transports by (fetcher, owner)."""
    workers = list(client.nthreads())
    pairs = [(fetcher, owner) for fetcher in workers for owner in workers if fetcher != owner]
    for fetcher, owner in pairs:
        data = client.submit(bytes, 3_000_000, workers=[owner], pure=False)
        assert client.submit(len, data, workers=[fetcher]).result() == 3_000_000
    transports = client.run(outgoing_transports)
    return {(fetcher, owner): transports[fetcher][owner] for fetcher, owner in pairs}
