"""examples/gpu_ping_pong.py, run as a user runs it."""

import os
import sys
from pathlib import Path

from tests.support import commands

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "gpu_ping_pong.py"

USE_STAND_IN = """
import atexit
from tests.gpu import stand_in
installation = stand_in.installed()
installation.__enter__()
atexit.register(installation.__exit__, None, None, None)
"""


def test_it_bounces_arrays(is_real, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("" if is_real else USE_STAND_IN)
    path = os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])
    output = commands.output_of(commands.run(EXAMPLE, "--trips", "2", PYTHONPATH=path))
    assert "Every array came back" in output


def test_it_says_when_there_is_no_gpu():
    assert "needs a GPU" in commands.complaint_of(commands.run(EXAMPLE, CUDA_VISIBLE_DEVICES=""))
