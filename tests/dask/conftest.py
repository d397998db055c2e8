import logging

import dask
import pytest
import pytest_asyncio

from tests.dask.support import connected


@pytest_asyncio.fixture(params=["shm", "tcp"])
async def comms(request):
    """A client's comm and its server's."""
    with dask.config.set({"distributed.comm.msgxfer.transport": request.param}):
        async with connected() as pair:
            assert [comm.transport for comm in pair] == [request.param] * 2
            yield pair


@pytest.fixture
def configure():
    """Sets keys of `distributed.comm.msgxfer` until the end of the test."""
    with dask.config.set({"distributed.comm.msgxfer": {}}):
        yield dask.config.get("distributed.comm.msgxfer").update


@pytest.fixture
def caplog(caplog):
    """Also hears Dask's loggers, which don't propagate."""
    logger = logging.getLogger("distributed")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
