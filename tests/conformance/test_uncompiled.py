"""The plain sources keep the promises too. Only the ring and the loans stay compiled."""

from pathlib import Path

import pytest

from tests.support.matrix import EVERYTHING
from tests.support.uncompiled import copy_tree, run_python

_QUICK = "shm and not (uvloop or mixed or promise_06 or promise_09 or at_once or models)"


@pytest.mark.timeout(900)
def test_the_suite_passes_on_the_plain_sources(tmp_path):
    copy_tree(tmp_path)
    where = run_python(tmp_path, "-c", "import msgxfer.protocol.reader as r; print(r.__file__)")
    assert Path(where.stdout.strip()) == tmp_path / "msgxfer/protocol/reader.py"
    selection = "shm and not uvloop and not mixed" if EVERYTHING else _QUICK
    suite = run_python(tmp_path, "-m", "pytest", "-xq", "tests/conformance", "-k", selection)
    assert suite.returncode == 0, suite.stdout + suite.stderr
