"""A Dask cluster on msgxfer. The protocol's name is all that it takes: Dask imports the rest.

pip install ".[dask]" "dask[array]"
python examples/dask_cluster.py
python examples/dask_cluster.py --protocol tcp
"""

import argparse
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

SIDE = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description="Add a matrix to its transpose on two workers.")
    parser.add_argument("--protocol", default="msgxfer", help="default: msgxfer")
    protocol = parser.parse_args().protocol

    cluster = LocalCluster(
        protocol=protocol,
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Any port, for its HTTP routes.
    )
    with cluster, Client(cluster) as client:
        print(f"Scheduler at {client.scheduler.address}")
        x = da.random.default_rng(0).random((SIDE, SIDE), chunks=SIDE // 4).persist()
        wait(x)

        start = time.perf_counter()
        result = (x + x.T).compute()
        seconds = time.perf_counter() - start

        local = x.compute()
        np.testing.assert_array_equal(result, local + local.T)
        print(f"x + x.T of {x.nbytes >> 20} MiB took {seconds:.2f} s, and equals NumPy's result")


if __name__ == "__main__":
    main()
