"""The GPU benchmark runs, so that the first card that it meets isn't spent on its typos."""

import asyncio
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from tests.support.uncompiled import ROOT

PROGRAM = """
import sys
from benchmarks import gpu
from benchmarks.settings import Settings

settings = Settings(paths=[], sizes=[], rounds=1, seconds=0.01, peers=[])
rows = [*gpu.run_overhead(settings)]
rows += gpu.compare(settings, [4, 3 << 20], gpu.free_cupy, sys.argv[1] or None)
if sys.argv[1] == "cpu":
    assert [*gpu.compare_models(settings, 1 << 20, "cpu")][0].theirs
print(len(rows), "rows")
"""


def run_on_a_mock(device):
    command = [sys.executable, "-c", PROGRAM, device]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("7 rows\n")
    return run


def test_it_measures_every_contender_on_a_mock():
    device = "cpu" if find_spec("torch") else ""
    run = run_on_a_mock(device)
    assert run.stdout.count("MB/s") == 2 * (5 if device else 4)


def test_a_failure_of_torchs_queue_costs_no_other_figure():
    """Containers often refuse the CUDA IPC that it needs."""
    pytest.importorskip("torch")
    run = run_on_a_mock("no such device")
    assert "torch's queue, and a clone failed" in run.stdout
    assert run.stdout.count("MB/s") == 2 * 4


async def test_a_slow_start_of_cuda_does_not_cut_the_first_size_short():
    sent = []

    async def send(message):
        sent.append(message)

    async def recv():
        if len(sent) == 2:
            await asyncio.sleep(0.2)
        return sent[-1]

    link = SimpleNamespace(send=send, recv=recv)
    await gpu._time(link, partial(gpu.HostArrays, load_cupy=None), [4], 0.01)
    assert len(sent) > 100
