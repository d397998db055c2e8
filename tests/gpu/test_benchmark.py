"""The GPU benchmark runs, so that the first card that it meets isn't spent on its typos."""

import subprocess
import sys
from importlib.util import find_spec

from tests.support.uncompiled import ROOT

PROGRAM = """
import sys
from benchmarks import gpu
from benchmarks.settings import Settings

settings = Settings(paths=[], sizes=[], rounds=1, seconds=0.01, peers=[])
rows = [*gpu.run_overhead(settings)]
rows += gpu.compare(settings, [4, 3 << 20], gpu.free_cupy, sys.argv[1] or None)
print(len(rows), "rows")
"""


def test_it_measures_every_contender_on_a_mock():
    device = "cpu" if find_spec("torch") else ""
    command = [sys.executable, "-c", PROGRAM, device]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("4 rows\n")
    assert run.stdout.count("MB/s") == 2 * (5 if device else 4)
