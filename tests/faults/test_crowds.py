"""A thousand connections to one listener, all made at once."""

import asyncio
import resource

import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.faults.traces import held
from tests.support.data import assert_same, pattern
from tests.support.tasks import until

COUNT = 1000
DESCRIPTORS = 4 * COUNT
UCX_COUNT = 40  # Each has a worker at both ends, with a dozen descriptors and 4 MiB.
PATIENT = {"connect_timeout": 60}


def allow_many_descriptors():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def serve(parent, transport):
    allow_many_descriptors()
    options = PATIENT | transport.listen_options
    async with msgxfer.listen(transport.new_address(), echo, **options) as listener:
        before = held()
        parent.tell(listener.address)
        await parent.hear()
        await until(lambda: held() == before)
        return "nothing left"


async def crowd(parent, transport, address, count):
    async def talk(number, ep):
        await ep.send(pattern(5000, number))
        assert_same(await ep.recv(), pattern(5000, number))

    allow_many_descriptors()
    options = PATIENT | transport.connect_options
    endpoints = await asyncio.gather(*[msgxfer.connect(address, **options) for _ in range(count)])
    await asyncio.gather(*map(talk, range(count), endpoints))
    await asyncio.gather(*[ep.close() for ep in endpoints])
    return [ep.transport for ep in endpoints]


@pytest.mark.timeout(120)
@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_all_are_served_and_then_let_go(link, transport):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < DESCRIPTORS:
        pytest.skip(f"the hard limit on file descriptors is below {DESCRIPTORS}")
    server = link.child(serve, transport)
    count = UCX_COUNT if transport.name == "ucx" else COUNT
    clients = link.child(crowd, transport, await server.hear(), count)
    assert await clients.hear() == [transport.name] * count
    server.tell()
    assert await server.hear() == "nothing left"
