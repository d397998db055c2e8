import asyncio

import pytest
import pytest_asyncio

from msgxfer import ucp
from tests.support.processes import Child


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    """Otherwise a listener binds all interfaces."""
    monkeypatch.setenv("UCXPY_IFNAME", "lo")
    for name in ("MSGXFER_TOKEN", "MSGXFER_TRANSPORT", "UCXPY_CONNECT_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    yield
    ucp.reset()


@pytest_asyncio.fixture
async def pair():
    """A client and its server, both in this process."""
    accepted = asyncio.Queue()
    listener = ucp.create_listener(accepted.put)
    endpoints = await ucp.create_endpoint("127.0.0.1", listener.port), await accepted.get()
    listener.close()
    yield endpoints
    for endpoint in endpoints:
        endpoint.abort()


async def _connect_and_run(parent, port, transport, program, args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSGXFER_TRANSPORT", transport)
        return await program(await ucp.create_endpoint("127.0.0.1", port), parent, *args)


@pytest_asyncio.fixture(params=["shm", "tcp", "ucx"])
async def peer(request, fork_server, monkeypatch):
    """Returns an endpoint, and the `Child` that runs `program(ep, parent, *args)` as its peer."""
    if request.param == "ucx":
        monkeypatch.setenv("MSGXFER_TRANSPORT", "ucx")
    accepted, started = asyncio.Queue(), []
    listener = ucp.create_listener(accepted.put)

    async def start(program, *args):
        child = Child(_connect_and_run, listener.port, request.param, program, args)
        started.append(child.dispose)
        ep = await accepted.get()
        started.append(ep.abort)
        assert f", {request.param}, " in repr(ep)
        return ep, child

    yield start
    listener.close()
    for end in started:
        end()
