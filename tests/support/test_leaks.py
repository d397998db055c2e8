"""The checks that guard every test do fail a test that deserves it."""

from pathlib import Path

SAMPLES = """
import asyncio, os, pytest

async def fail():
    raise RuntimeError("nobody looked")

async def test_clean():
    await asyncio.create_task(asyncio.sleep(0))
    os.close(os.open(os.devnull, os.O_RDONLY))

async def test_task():
    asyncio.create_task(asyncio.sleep(100))

async def test_callback():
    asyncio.get_running_loop().call_soon(lambda: 1 / 0)

async def test_unretrieved():
    cycle = [asyncio.create_task(fail())]
    cycle.append(cycle)

async def test_descriptor():
    os.open(os.devnull, os.O_RDONLY)

def test_descriptor_without_a_loop():
    os.open(os.devnull, os.O_RDONLY)

@pytest.mark.keeps_descriptors
def test_excused():
    os.open(os.devnull, os.O_RDONLY)
"""

CONFTEST = """
from tests.support import leaks
from tests.support.transports import LOOPS

leaks.GRACE = 0.05

def pytest_asyncio_loop_factories():
    return LOOPS
"""


def test_leaks_and_loop_errors_fail_a_test(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    monkeypatch.setenv("COLUMNS", "300")
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(SAMPLES)
    result = pytester.runpytest_subprocess("-ptests.support.leaks", "--asyncio-mode=auto", "-rE")
    result.assert_outcomes(passed=12, errors=9)
    expected = ["ERROR *test_descriptor_without_a_loop - *leaked descriptors*/dev/null*"]
    for loop in ["asyncio", "uvloop"]:
        expected += [
            f"ERROR *test_task?{loop}? - *leaked task*",
            f"ERROR *test_callback?{loop}? - *unhandled in the loop*",
            f"ERROR *test_unretrieved?{loop}? - *never retrieved*",
            f"ERROR *test_descriptor?{loop}? - *leaked descriptors*",
        ]
    result.stdout.fnmatch_lines_random(expected)
