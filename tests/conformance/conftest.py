"""Runs the suite on both event loops, and turns a hang into a failure that shows where it was."""

import asyncio
import functools
import os

import pytest
import pytest_asyncio

from tests.support.transports import LOOPS

PATIENCE = float(os.environ.get("MSGXFER_TEST_PATIENCE", 40))
"""Seconds that a test may take, unless it has a `timeout` mark."""


def pytest_asyncio_loop_factories():
    return LOOPS


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if not pytest_asyncio.is_async_test(item) or item.get_closest_marker("timeout"):
        return
    test = item.obj

    @functools.wraps(test)
    async def bounded(*args, **kwargs):
        async with asyncio.timeout(PATIENCE):
            await test(*args, **kwargs)

    item.obj = bounded
