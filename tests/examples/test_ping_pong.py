"""examples/ping_pong.py, run as a user runs it."""

import contextlib
import io
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from tests.support import commands
from tests.support.commands import complaint_of, output_of, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "ping_pong.py"
CHECKED = "Every message came back with the same types, dtypes, shapes and values."


def sizes_by_transport(output):
    tables = re.findall(rf"Over (\w+):\n.*?\n(.*?){CHECKED}", output, re.DOTALL)
    sizes = {}
    for transport, table in tables:
        rows = [line.replace(",", "").split()[-3:] for line in table.splitlines()]
        assert all(float(microseconds) > 0 for microseconds, _, _ in rows)
        sizes[transport] = [None if nbytes == "-" else int(nbytes) for _, nbytes, _ in rows]
    return sizes


def saved(save, *arrays):
    file = io.BytesIO()
    save(file, *arrays)
    return file.getvalue()


@pytest.fixture
def npy_file(tmp_path):
    np.save(tmp_path / "grid.npy", np.arange(12.0).reshape(3, 4))
    return tmp_path / "grid.npy"


def test_with_no_arguments_it_times_every_message_on_both_transports():
    output = output_of(run(EXAMPLE))
    sizes = [None, None, None, 8, 4 << 10, 64 << 10, 1 << 20, 64 << 20]
    assert sizes_by_transport(output) == {"shm": sizes, "tcp": sizes}
    assert (output.count("dict of"), output.count("tuple of")) == (4, 2)


def test_its_help_names_the_default_address():
    assert "default: 127.0.0.1:7000" in output_of(run(EXAMPLE, "--help"))


def test_without_the_compiled_core_it_says_so_and_uses_tcp(tmp_path, npy_file):
    env = commands.without_modules(tmp_path, "msgxfer.transports.shm._ring")
    output = output_of(run(EXAMPLE, "--file", npy_file, **env))
    assert "Shared memory is unavailable" in output
    assert sizes_by_transport(output) == {"tcp": [96]}


def test_a_server_serves_separate_clients_until_interrupted(npy_file):
    with commands.server(EXAMPLE, "server", "127.0.0.1:0") as (server, address):
        for scheme, transport in [("", "shm"), ("tcp://", "tcp")]:
            output = output_of(run(EXAMPLE, "client", scheme + address, "--file", npy_file))
            assert sizes_by_transport(output) == {transport: [96]}
        assert "in use" in complaint_of(run(EXAMPLE, "server", address))
        server.send_signal(signal.SIGINT)
        assert server.communicate() == ("", "")


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray([[1, np.nan], [3, 4]], ">f4"),
        np.array([("2020-01-01", (1, 2))], [("day", "M8[D]"), ("at", "i2", 2)]),
        np.ones(5, [("x", "u1"), ("y", "f8"), ("z", "f4")])[["x", "z"]],
        np.array(1.5),
        np.empty((2, 0)),
        np.ones(3, [(f"column_{index}", "f4") for index in range(600)]),
    ],
    ids=["fortran with nan", "records", "some columns", "0-d", "empty", "wide table"],
)
def test_it_bounces_a_users_file(tmp_path, array):
    np.save(tmp_path / "mine.npy", array)
    output = output_of(run(EXAMPLE, "--file", tmp_path / "mine.npy"))
    assert f"{array.dtype} {array.shape}"[-24:] in output
    assert sizes_by_transport(output) == {"shm": [array.nbytes], "tcp": [array.nbytes]}


BAD_FILES = {
    "empty": b"",
    "text": b"1,2,3\n4,5,6\n",
    "truncated": saved(np.save, np.arange(100))[:-8],
    "broken header": saved(np.save, np.arange(100)).replace(b"}", b"("),
    "archive": saved(np.savez, np.arange(3)),
    "objects": saved(np.save, np.array([{}])),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_with_the_fix(tmp_path, kind):
    (tmp_path / "bad.npy").write_bytes(BAD_FILES[kind])
    complaint = complaint_of(run(EXAMPLE, "--file", tmp_path / "bad.npy"))
    assert "bad.npy is not a usable .npy file" in complaint
    assert "numpy.save" in complaint


def test_an_unreadable_file_is_named_with_the_cause(tmp_path):
    assert "gone.npy: No such file" in complaint_of(run(EXAMPLE, "--file", tmp_path / "gone.npy"))
    assert "Is a directory" in complaint_of(run(EXAMPLE, "--file", tmp_path))


def test_a_client_names_the_address_where_nobody_listens(npy_file):
    with commands.refusing_address() as address:
        assert address in complaint_of(run(EXAMPLE, "client", address, "--file", npy_file))


async def complaint_about_echo(change, *arguments):
    async def bad_echo(endpoint):
        with contextlib.suppress(msgxfer.ConnectionLost):
            async for message in endpoint:
                await endpoint.send(change(message))

    done = await commands.run_against(bad_echo, EXAMPLE, *arguments, "client")
    assert CHECKED not in done.stdout
    return complaint_of(done)


@pytest.mark.parametrize(
    "change", [np.negative, np.ravel, lambda a: a.view("i8")], ids=["values", "shape", "dtype"]
)
async def test_a_changed_array_is_noticed(npy_file, change):
    assert "came back changed" in await complaint_about_echo(change, "--file", npy_file)


async def test_a_changed_column_is_noticed(tmp_path):
    def change(table):
        table["z"] += 1
        return table

    np.save(tmp_path / "table.npy", np.ones(5, [("x", "u1"), ("z", "f4")]))
    complaint = await complaint_about_echo(change, "--file", tmp_path / "table.npy")
    assert "came back changed" in complaint


CHANGED_CONTAINERS = {
    "extra key": (dict, lambda m: {**m, "extra": 1}),
    "int for bool": (dict, lambda m: {**m, "done": 0} if "done" in m else m),
    "dtype": (dict, lambda m: {**m, "frame": m["frame"].astype("f8")} if "frame" in m else m),
    "list for tuple": (tuple, list),
    "shorter": (tuple, lambda m: m[:-1]),
    "nested value": (tuple, lambda m: (*m[:-1], {"lives": 2})),
}


@pytest.mark.parametrize("how", CHANGED_CONTAINERS)
async def test_a_changed_dict_or_tuple_is_noticed(how):
    kind, change = CHANGED_CONTAINERS[how]
    complaint = await complaint_about_echo(lambda m: change(m) if type(m) is kind else m)
    assert f"came back changed: {kind.__name__}" in complaint
