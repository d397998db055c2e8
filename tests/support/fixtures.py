"""A plugin with the fixtures that run a test on every transport.

To choose transports: `@pytest.mark.parametrize("transport", ["tcp"], indirect=True)`, or `only`.
"""

import asyncio
import contextlib
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import pytest_asyncio

from tests.support.link import Link
from tests.support.processes import start_fork_server
from tests.support.transports import ADDRESSES, PACKAGES, Transport, write_certificates

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])
"""In a suite that runs on both loops, marks a slow test to which the loop makes no difference."""


def only(*names):
    """Mark a test to run on just these transports."""
    return pytest.mark.parametrize("transport", names, indirect=True)


@pytest.fixture(scope="session")
def transport_directory():
    # pytest's own directories can be too long for a Unix socket's path.
    with tempfile.TemporaryDirectory(prefix="msgxfer-") as name:
        if find_spec(PACKAGES["tls"]):
            write_certificates(Path(name))
        yield Path(name)


@pytest.fixture(scope="session")
def fork_server():
    start_fork_server()


@pytest.fixture
def blocking_sides():
    return ()


@pytest.fixture(params=ADDRESSES)
def transport(request, transport_directory, blocking_sides):
    if (package := PACKAGES.get(request.param)) and not find_spec(package):
        pytest.skip(f"needs {package}")
    if request.param == "shm-path":  # Only for tests that name it.
        return Transport("shm", transport_directory, blocking_sides, "shm://{directory}/{unique}")
    return Transport(request.param, transport_directory, blocking_sides)


@pytest_asyncio.fixture
async def link(transport, fork_server):
    link = Link(transport)
    yield link
    async with asyncio.timeout(20):
        await link.aclose()


@pytest_asyncio.fixture
async def pair(link):
    """A client and its server in this process, with default options."""
    return await link.pair()


@pytest.fixture
def start_on(link):
    with contextlib.ExitStack() as cleanup:

        def start_child(host, program, *args):
            child = host.child(program, *args)
            cleanup.callback(child.dispose)
            return child

        yield start_child
