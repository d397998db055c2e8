"""`ucp.utils`."""

import asyncio

import numpy as np
import pytest

import msgxfer.ucp.utils
from msgxfer import ucp
from msgxfer.ucp.utils import get_event_loop, get_ucxpy_logger, hash64bits, hmean
from tests.support import commands

PROGRAM = """
import asyncio, threading
from msgxfer import ucp
from msgxfer.ucp.utils import get_event_loop

def main():
    get_event_loop()
    listener = ucp.create_listener(lambda ep: ep.send(b"hello"))
    ep = get_event_loop().run_until_complete(ucp.create_endpoint("127.0.0.1", listener.port))
    print(get_event_loop().run_until_complete(ep.recv_obj()).decode())
    get_event_loop().run_until_complete(ep.close())
    listener.close()
"""


def test_every_form_of_import_gives_the_same():
    assert ucp.utils is msgxfer.ucp.utils
    assert ucp.get_ucxpy_logger is get_ucxpy_logger
    assert ucp.utils.get_address() == "127.0.0.1"


async def test_the_event_loop_is_the_running_one():
    assert get_event_loop() is asyncio.get_running_loop()


@pytest.mark.parametrize(
    "start",
    [
        "main()",
        "asyncio.run(asyncio.sleep(0)); main()",
        "get_event_loop().close(); main()",
        "threading.Thread(target=main).start()",
    ],
)
def test_outside_a_coroutine_the_event_loop_is_that_of_the_endpoints(start):
    result = commands.run("-W", "error::DeprecationWarning", "-c", PROGRAM + start)
    assert commands.output_of(result) == "hello\n"


@pytest.mark.parametrize(("level", "printed"), [("", "loud\n"), ("info", "quiet\nloud\n")])
def test_the_logger_prints_once_at_the_level_of_the_variable(monkeypatch, level, printed):
    monkeypatch.setenv("UCXPY_LOG_LEVEL", level)
    script = (
        "from msgxfer.ucp.utils import get_ucxpy_logger as get\n"
        "get().info('quiet'); get().warning('loud')"
    )
    assert commands.run("-c", script).stderr == printed


def test_a_malformed_level_is_named(monkeypatch):
    monkeypatch.setenv("UCXPY_LOG_LEVEL", "loud")
    with pytest.raises(ucp.exceptions.UCXConfigError, match=r"UCXPY_LOG_LEVEL .*DEBUG.*'loud'"):
        get_ucxpy_logger()


def test_hash64bits_is_the_start_of_the_sha1_of_the_repr():
    # printf "('tag', 1)" | sha1sum
    assert hash64bits("tag", 1) == 0xA0B4D0BD46DC8E9F


@pytest.mark.parametrize(
    ("values", "mean"), [(np.array([1, 4, 4]), 2), ([40.0, 60.0], 48), ([], 0), ([3, 0], 0)]
)
def test_hmean(values, mean):
    assert hmean(values) == pytest.approx(mean)
