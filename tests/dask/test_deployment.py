"""The ways in which a cluster is started and stopped."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import pytest
from distributed import Client

from tests.dask.support import exchange_between_all, local_cluster, open_comms
from tests.support import commands
from tests.support.data import MiB, assert_same, pattern
from tests.support.namespaces import two_hosts

pytestmark = pytest.mark.keeps_descriptors

ROOT = Path(__file__).parents[2]
HERE = {"PYTHONPATH": str(ROOT)}
STRICT = ["-W", "error::ResourceWarning", "-W", "error::RuntimeWarning"]
A_APART_FROM_B_AND_C = {
    **{pair: ["tcp"] for pair in ("ab", "ba", "ac", "ca")},
    **{pair: ["shm"] for pair in ("bc", "cb")},
}


class Deployment:
    """Runs `dask scheduler` and `dask worker`. `host` is a namespace, or None for loopback."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.stack = contextlib.ExitStack()

    def start(self, host, *arguments):
        ip = host.ip if host else "127.0.0.1"
        command = [sys.executable, *STRICT, "-m", "dask", *map(str, arguments)]
        command += ["--no-dashboard", "--dashboard-address", f"{ip}:0"]
        log = self.stack.enter_context((self.folder / f"{len(self.processes)}.log").open("w"))
        process = subprocess.Popen(
            host.command(*command) if host else command, stderr=log, cwd=ROOT
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.processes.append(process)

    def scheduler(self, host=None, *, is_told_where=True):
        assert host or is_told_where, "only a namespace's wildcard may be bound"
        file = self.folder / "scheduler.json"
        place = ["--host", host.ip if host else "127.0.0.1", "--port", "0"] if is_told_where else []
        self.start(host, "scheduler", "--protocol", "msgxfer", *place, "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert self.processes[-1].poll() is None, self.logs()
            time.sleep(0.02)
        return json.loads(file.read_text())["address"]

    def worker(self, scheduler, *arguments, host=None):
        common = ["--nthreads", 1, "--memory-limit", 0, "--local-directory", self.folder]
        self.start(host, "worker", scheduler, *common, *arguments)

    def interrupt(self):
        for process in reversed(self.processes):
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0

    def logs(self):
        return "\n".join(log.read_text() for log in sorted(self.folder.glob("*.log")))


@pytest.fixture
def deployment(tmp_path):
    deployment = Deployment(tmp_path)
    with deployment.stack:
        yield deployment
    print(deployment.logs())


def quieten(client):
    """On any protocol, Dask logs a traceback if a worker leaves just as it sends a heartbeat or
    is sent an order. So the workers fall quiet first, and go one at a time."""
    client.run(lambda dask_worker: dask_worker.periodic_callbacks["heartbeat"].stop())
    while any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()):
        time.sleep(0.02)


def test_the_command_line(deployment):
    address = deployment.scheduler()
    assert address.startswith("msgxfer://127.0.0.1:")
    for _ in range(2):
        deployment.worker(address, "--host", "127.0.0.1")
    with Client(address) as client:
        client.wait_for_workers(2, timeout=60)
        assert list(exchange_between_all(client).values()) == [{"shm"}] * 2
        quieten(client)
    deployment.interrupt()
    for sign_of_trouble in ("Traceback", "Warning", "WARNING", "ERROR", "never", "destroyed"):
        assert sign_of_trouble not in deployment.logs()


def print_paths(address):
    with Client(address) as client:
        client.wait_for_workers(3, timeout=60)
        names = client.run(lambda dask_worker: dask_worker.name)
        paths = exchange_between_all(client).items()
        print(json.dumps({names[one] + names[other]: list(used) for (one, other), used in paths}))
        quieten(client)


def paths_seen_from(host, address):
    script = f"from {__name__} import print_paths; print_paths({address!r})"
    done = subprocess.run(
        host.command(sys.executable, "-c", script), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_two_hosts_use_shared_memory_within_and_tcp_between(deployment, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__MSGXFER__ALLOW_ANYONE", "True")
    with two_hosts() as (first, second):
        address = deployment.scheduler(first)
        deployment.worker(address, "--name", "a", "--host", first.ip, host=first)
        deployment.worker(address, "--name", "b", "--host", second.ip, host=second)
        # This one binds its namespace's wildcard, and must advertise the side facing the scheduler.
        deployment.worker(address, "--name", "c", "--host", "0.0.0.0", "--no-nanny", host=second)
        assert paths_seen_from(first, address) == A_APART_FROM_B_AND_C


def test_the_command_line_with_no_host(deployment, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__MSGXFER__TOKEN", "secret")
    with two_hosts() as (first, second):
        # Dask advertises the address on the default route. This one ends at the other namespace.
        first.configure(f"route add default via {second.ip}")
        address = deployment.scheduler(first, is_told_where=False)
        assert address == f"msgxfer://{first.ip}:8786"
        deployment.worker(address, "--name", "a", host=first)
        deployment.worker(address, "--name", "b", host=second)
        deployment.worker(address, "--name", "c", "--no-nanny", host=second)
        assert paths_seen_from(second, address) == A_APART_FROM_B_AND_C
        deployment.interrupt()
    for sign_of_trouble in ("Traceback", "Warning", "ERROR"):
        assert sign_of_trouble not in deployment.logs()


def test_a_secure_cluster_uses_tls_everywhere():
    with local_cluster(security=True) as cluster, Client(cluster) as client:
        assert list(exchange_between_all(client).values()) == [{"tls"}] * 2
        assert client.scheduler_comm.comm.transport == "tls"


def test_the_configuration_reaches_the_workers():
    settings = {"transport": "tcp", "token": "secret", "max-buffered": "1MiB"}
    with (
        dask.config.set({"distributed.comm.msgxfer": settings}),
        local_cluster() as cluster,
        Client(cluster) as client,
    ):
        assert list(exchange_between_all(client).values()) == [{"tcp"}] * 2


def test_the_example_runs_and_ends_without_a_warning():
    output = commands.output_of(commands.run(*STRICT, ROOT / "examples" / "dask_cluster.py"))
    assert "equals NumPy's" in output


def test_exiting_with_a_cluster_open_is_quiet(tmp_path):
    script = tmp_path / "careless.py"
    script.write_text(
        "from distributed import Client\n"
        "from tests.dask.support import local_cluster\n"
        "if __name__ == '__main__':\n"
        "    client = Client(local_cluster(processes=False))\n"
        "    print(client.submit(abs, -1).result())\n"
    )
    assert commands.output_of(commands.run(*STRICT, script, **HERE)) == "1\n"


def print_ucx_traffic():
    def bytes_over_ucx():
        return sum(comm._endpoint.stats.bytes_by_channel.get("ucx", 0) for comm in open_comms())

    with local_cluster("msgxfer-ucx") as cluster, Client(cluster) as client:
        assert client.scheduler.address.startswith("msgxfer-ucx://127.0.0.1:")
        assert list(exchange_between_all(client).values()) == [{"ucx"}] * 2
        array = pattern(8 * MiB)
        assert_same(client.gather(client.scatter(array)), array)
        print(min(client.run(bytes_over_ucx).values()))


def test_a_cluster_on_ucx():
    done = commands.run("-c", f"import {__name__} as test; test.print_ucx_traffic()", **HERE)
    assert int(commands.output_of(done)) > 3_000_000


def test_ucx_without_ucxx_says_what_to_install(tmp_path):
    script = (
        "import asyncio, sys; from distributed.comm import connect\n"
        "try: asyncio.run(connect('msgxfer-ucx://' + sys.argv[1]))\n"
        "except OSError as error: print(repr(error))"
    )
    with commands.refusing_address() as address:
        done = commands.run("-c", script, address, **commands.without_modules(tmp_path, "ucxx"))
    assert re.match("FatalCommClosedError.*install", commands.output_of(done))
