"""The `msgxfer` command, run as a user runs it."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import msgxfer
from msgxfer.cli.ping_pong import summarize
from msgxfer.cli.units import format_number, format_size, parse_sizes
from tests.cli.bench import BENCH, SERVER, SHORT_BENCH, report_of, table_of
from tests.support import commands, uncompiled
from tests.support.commands import complaint_of, output_of, run, without_modules

INFO = ("-m", "msgxfer", "info")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
HEAVY = ("ucxx", "torch", "cupy")
USE_STAND_IN_GPU = """
import atexit, contextlib
from tests.gpu import stand_in
stack = contextlib.ExitStack()
stack.enter_context(stand_in.installed())
atexit.register(stack.close)
"""


def test_sizes_are_read_and_written_in_powers_of_1024():
    sizes = [8, 3, 65536, 1536, 1 << 20, 2 << 30]
    assert parse_sizes("8,3B, 64k,1536,1MiB,2 GB") == sizes
    assert list(map(format_size, sizes)) == ["8 B", "3 B", "64 KiB", "1.5 KiB", "1 MiB", "2 GiB"]


def test_numbers_keep_three_digits():
    values = [0, 0.01234, 1.234, 12.34, 12345.6]
    assert list(map(format_number, values)) == ["0", "0.0123", "1.23", "12.3", "12,346"]


@pytest.mark.parametrize("transport", ["auto", "shm", "tcp", "unix", "ucx"])
def test_bench_measures_each_transport(transport):
    report = report_of("--transport", transport)
    assert report["transport"] == transport.replace("auto", "shm")
    assert [result["nbytes"] for result in report["results"]] == [8, 1 << 20]
    for result in report["results"]:
        times = [result[f"{name}_us"] for name in ("min", "p50", "p90", "p99", "max")]
        assert times == sorted(times)
        assert times[0] > 0
        assert result["round_trips"] >= 5
        assert result["bytes_per_second"] == pytest.approx(result["nbytes"] / times[1] * 1e6)


@pytest.mark.parametrize(("client", "server"), [("cuda:1", None), ("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("mode", [(), ("--stream", "--message", "dict")], ids=["arrays", "stream"])
def test_bench_bounces_gpu_arrays(tmp_path, client, server, mode):
    env = commands.starting_with(tmp_path, USE_STAND_IN_GPU)
    options = ["--device", server] if server else []
    with commands.server(*SERVER, *options, **env) as (_, address):
        done = run(*SHORT_BENCH, *mode, "--connect", address, "--device", client, "--json", **env)
    report = json.loads(output_of(done))
    assert (report["device"], report["server_device"]) == (client, server or client)
    assert [result["nbytes"] for result in report["results"]] == [8, 1 << 20]


def test_bench_shows_the_same_results_as_a_table_json_and_a_plot(tmp_path):
    done = run(*SHORT_BENCH, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    table = table_of(done.stdout)
    assert list(table[0]) == [
        "size",
        "trips",
        "min us",
        "p50 us",
        "p90 us",
        "p99 us",
        "max us",
        "MB/s",
    ]
    assert [row["size"] for row in table] == ["8 B", "1 MiB"]
    for row, result in zip(table, results, strict=True):
        for name, needed in {"p50": 5, "p90": 100, "p99": 1000}.items():
            is_shown = result["round_trips"] >= needed
            assert row[f"{name} us"] == (format_number(result[f"{name}_us"]) if is_shown else "-")
    plot = (tmp_path / "out.svg").read_text()
    assert all(label in plot for label in ("1 MiB", "p50", "bandwidth"))


def test_bench_shows_no_high_percentile_of_five_trips(tmp_path):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    [row] = table_of(run(*BENCH, "--sizes", "8", "--seconds", "0", *files).stdout)
    assert (row["trips"], row["p90 us"], row["p99 us"]) == ("5", "-", "-")
    assert re.findall(r"<!-- (p\d+) -->", (tmp_path / "out.svg").read_text()) == ["p50"]
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["too_few_trips_for"] == ["p90_us", "p99_us"]


@pytest.mark.parametrize(
    ("trips", "shown"),
    [(99, [None, None]), (100, [1e6, None]), (999, [1e6, None]), (1000, [1e6, 1e6])],
)
def test_a_percentile_needs_ten_trips_beyond_it(trips, shown):
    result = summarize(8, [2.0] * trips)
    assert [result.supported("p90_us"), result.supported("p99_us")] == shown


@pytest.mark.parametrize("mode", [(), ("--stream",)], ids=["ping-pong", "stream"])
def test_bench_shows_progress_on_a_terminal_and_stops_cleanly_at_ctrl_c(mode):
    screen, terminal = pty.openpty()
    command = [sys.executable, *BENCH, *mode, "--sizes", "64K", "--seconds", "60"]
    with (
        open(screen, "rb", buffering=0) as reader,
        subprocess.Popen(command, stderr=terminal, start_new_session=True) as process,
    ):
        os.close(terminal)
        shown = b""
        try:
            while b"64 KiB" not in shown:
                shown += reader.read(4096)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(OSError):  # EIO, once both processes have let go of it.
            while chunk := reader.read(4096):
                shown += chunk
    assert process.returncode == 130
    assert re.fullmatch(rb"(\r\x1b\[K(\[[#.]+\] +\d+%  64 KiB)?)+(\^C)?", shown), shown


def test_bench_server_serves_clients_until_interrupted():
    with commands.server(*SERVER) as (server, address):
        assert "over shm" in output_of(run(*SHORT_BENCH, "--connect", address))
        assert "over tcp" in output_of(run(*SHORT_BENCH, "--connect", f"tcp://{address}"))
        assert "in use" in complaint_of(run(*BENCH, "--listen", address))
        server.send_signal(signal.SIGINT)
        assert server.communicate() == ("", "")


def test_bench_server_with_a_token_serves_only_those_who_have_it():
    with commands.server(*SERVER, MSGXFER_TOKEN="right") as (_, address):
        client = (*SHORT_BENCH, "--connect", address)
        assert "token" in complaint_of(run(*client, MSGXFER_TOKEN="wrong"))
        assert "1 MiB" in output_of(run(*client, MSGXFER_TOKEN="right"))


@pytest.mark.parametrize(
    ("greeting", "reason"), [({"bench": "cuda"}, "CuPy"), (np.arange(3), "bench --connect")]
)
async def test_bench_server_tells_a_client_why_it_cannot_serve(greeting, reason):
    with commands.server(*SERVER, **NO_GPU) as (_, address):
        async with msgxfer.connect(address) as endpoint:
            await endpoint.send(greeting)
            assert reason in (await endpoint.recv())["error"]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ({"device": "cpu"}, "8 B came back changed"),
        ({"error": "no GPU here"}, "no GPU here"),
        ("hello", "is not a benchmark server"),
    ],
)
async def test_bench_client_reports_a_server_that_misbehaves(answer, complaint):
    async def invert(endpoint):
        await endpoint.recv()
        await endpoint.send(answer)
        with contextlib.suppress(msgxfer.ConnectionLost):
            async for array in endpoint:
                await endpoint.send(~array)

    assert complaint in complaint_of(await commands.run_against(invert, *SHORT_BENCH, "--connect"))


def test_bench_names_the_address_where_nobody_listens():
    with commands.refusing_address() as address:
        assert address in complaint_of(run(*BENCH, "--connect", address))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--sizes", "8,big"], "'big' is not a size"),
        (["--sizes", "0"], "'0' is not a size"),
        (["--sizes", "999999999G"], "allocate"),
        (["--sizes", "99999999999999999999G"], "is too large"),
        (["--seconds", "nan"], "not a number of seconds"),
        (["--device", "tpu"], "use cpu, cuda or cuda:N"),
        (["--device", "cuda"], "CuPy"),
        (["--connect", "nonsense"], "nonsense"),
        (["--listen", "127.0.0.1:0", "--sizes", "8"], "--sizes is the client's"),
        (["--listen", "127.0.0.1:0", "--stream"], "--stream is the client's"),
        (["--listen", "127.0.0.1:0", "--message", "dict"], "--message is the client's"),
        (["--message", "tree"], "state-dict"),
        (["--json", "no/such/out.json"], "no folder no/such"),
        (["--plot", "."], "it is a folder"),
        (["--plot", "out.txt"], ".png"),
    ],
)
def test_bench_refuses_bad_options_before_it_measures(arguments, complaint):
    done = run(*BENCH, *arguments, **NO_GPU)
    assert complaint in complaint_of(done)
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("module", "arguments", "fix"),
    [
        ("matplotlib", ["--plot", "out.png"], "`plot` extra"),
        ("cupy", ["--device", "cuda"], "`cuda13` extra"),
        ("ucxx", ["--transport", "ucx"], "ucxx"),
    ],
)
def test_bench_names_the_missing_extra(tmp_path, module, arguments, fix):
    assert fix in complaint_of(run(*BENCH, *arguments, **without_modules(tmp_path, module)))


def test_info_finds_all_that_works_without_a_gpu():
    report = json.loads(output_of(run(*INFO, "--json", **NO_GPU)))
    outcomes = report["transports"] | report["arrays"]
    working = {name for name, outcome in outcomes.items() if outcome["works"]}
    assert working == {"shm", "tcp", "unix", "ucx", "numpy", "ml_dtypes", "torch"}, outcomes
    assert outcomes["numpy"]["detail"] == np.__version__
    assert "cudaError" in outcomes["cupy"]["detail"]
    assert report["compiled_core"] == {"works": True, "detail": ""}


def test_info_says_why_each_thing_does_not_work(tmp_path):
    output = output_of(
        run(*INFO, **without_modules(tmp_path, "msgxfer.transports.shm._ring", *HEAVY))
    )
    for line in [
        r"shm +no .*compiled",
        r"tcp +works",
        r"ucx +no .*ucxx",
        r"torch +no +not installed",
        r"cupy +no .*`cuda13` extra",
    ]:
        assert re.search(line, output), output


def test_info_says_what_an_install_without_a_compiler_lacks(tmp_path):
    uncompiled.copy_tree(tmp_path)

    def info(*arguments):
        env = without_modules(tmp_path, *HEAVY) | {"PYTHONPATH": str(tmp_path)}
        done = uncompiled.run_python(tmp_path, *INFO, *arguments, **env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    always = ["compiled core is missing", "slower", "install a C compiler", "--force-reinstall"]
    without_rings = ["no shared memory", "over TCP", "Unix socket", "sync.Pipe() can't"]
    with_rings = " ".join(info().split())
    assert [each for each in always + without_rings if each in with_rings] == always

    for module in list(tmp_path.rglob("*.so")):
        module.unlink()
    words = " ".join(info().partition("\nInstallation\n")[2].split())
    assert [each for each in always + without_rings if each not in words] == []
    assert json.loads(info("--json"))["compiled_core"] == {"works": False, "detail": words}
