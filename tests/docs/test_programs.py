"""The programs of the guide and the README, run as printed but for their addresses."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import README, ROOT, blocks
from tests.gpu.harness import why_no_real_gpu
from tests.gpu.test_example import USE_STAND_IN
from tests.support import commands
from tests.support.namespaces import two_hosts

GUIDE = ROOT / "docs" / "guide.md"
PROGRAMS = {re.match(r"# (\S+\.py)\n", code)[1]: code for code in blocks(GUIDE, "python")}


def read_console(text):
    """The programs that it starts, and what the last of them prints."""
    return re.findall(r"^\$ python (\S+)$", text, re.M), re.sub(r"(?m)^\$ .*\n", "", text)


RUNS = {names[-1]: (names, output) for names, output in map(read_console, blocks(GUIDE, "console"))}


@pytest.fixture
def folder(tmp_path):
    """Where a reader has followed the guide's shell commands."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for script in blocks(GUIDE, "sh"):
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env={"PATH": path}, check=True)
    return tmp_path


@contextlib.contextmanager
def started(folder, name, replacements, host=None, first=""):
    code = PROGRAMS[name]
    for old, new in replacements.items():
        code = re.sub(old, new, code)
    (folder / name).write_text(code)
    command = [sys.executable, "-W", "error", name]
    env = commands.environment(**commands.starting_with(folder, first))
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        host.command(*command) if host else command, cwd=folder, env=env, text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_prints(process, output):
    assert (*process.communicate(timeout=commands.PATIENCE), process.returncode) == (output, "", 0)


@pytest.fixture
def port():
    """Bound but not listened on, so that it is given to nobody else and a listener can share it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_the_guide_runs_every_program_that_it_shows():
    assert len(PROGRAMS) == len(blocks(GUIDE, "python")) > 0
    assert {name for names, _ in RUNS.values() for name in names} == set(PROGRAMS)


@pytest.mark.parametrize("client", RUNS)
def test_a_step_of_the_guide(client, folder, port):
    names, output = RUNS[client]
    assert len({re.search(r':(\d+)"|$', PROGRAMS[name])[1] for name in names}) == 1, "ports differ"
    on_loopback = {r'"\*:': '"127.0.0.1:', '"node1:': '"tcp://127.0.0.1:', r':500\d"': f':{port}"'}
    first = USE_STAND_IN if "import cupy" in PROGRAMS[client] and why_no_real_gpu() else ""
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started(folder, name, on_loopback, first=first)) for name in names
        ]
        assert_prints(processes[-1], output)
        assert all(server.poll() is None for server in processes[:-1])


def test_the_step_between_two_hosts(folder):
    (server, client), output = RUNS["remote_client.py"]
    with (
        two_hosts() as (here, there),
        started(folder, client, {"node1": there.ip}, here) as process,
        started(folder, server, {}, there),
    ):
        assert_prints(process, output)


def test_the_programs_of_the_readme():
    programs = blocks(README, "python")
    outputs = [commands.output_of(commands.run("-W", "error", "-c", code)) for code in programs]
    assert outputs == ["shm (480, 640) uint8\n", "42\n"]
