"""CPython's own tests of queues, pipes, pools and executors, where the interpreter ships them."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PATIENCE = 600
METHODS = ["fork", "spawn", "forkserver"] if os.environ.get("MSGXFER_TEST_EVERYTHING") else ["fork"]


@pytest.mark.skipif(
    not (find_spec("test") and find_spec("test._test_multiprocessing")),
    reason="this Python comes without its tests",
)
@pytest.mark.timeout(PATIENCE + 10)
@pytest.mark.parametrize("method", METHODS)
def test_they_pass_on_our_classes(method):
    command = [sys.executable, Path(__file__).with_name("cpython_suite.py"), method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
