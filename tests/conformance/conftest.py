"""Runs the suite on both event loops and both faces, and turns a hang into a failure."""

import asyncio
import functools
import os
from pathlib import Path

import pytest
import pytest_asyncio

from msgxfer.transports.shm import loans
from tests.support.early_loans import early_loans
from tests.support.tasks import start
from tests.support.transports import LOOPS

__all__ = ["early_loans"]

PATIENCE = float(os.environ.get("MSGXFER_TEST_PATIENCE", 40))
"""Seconds that a test may take, unless it has a `timeout` mark."""


# Large frames on shared memory are lent, on both loops. This third case has the ring alone.
WITHOUT_LOANS = "uvloop_without_loans"

# The sides that use msgxfer.sync.
FACES = {"blocking": ("client", "server"), "mixed": ("client",)}


def is_in_this_suite(item):
    return item.path.is_relative_to(Path(__file__).parent)


def pytest_asyncio_loop_factories(item):
    if not is_in_this_suite(item):
        return LOOPS
    return LOOPS | {WITHOUT_LOANS: LOOPS["uvloop"]} | dict.fromkeys(FACES, LOOPS["asyncio"])


def faces_of(item):
    parts = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    return next((name for name in FACES if name in parts), None)


@pytest.fixture
def blocking_sides(request):
    return FACES.get(faces_of(request.node), ())


def pytest_collection_modifyitems(items):
    def applies(item):
        if is_in_this_suite(item) and faces_of(item):
            return "link" in item.fixturenames and not item.get_closest_marker("asyncio_only")
        return WITHOUT_LOANS not in item.name or item.callspec.params.get("transport") == "shm"

    items[:] = [item for item in items if applies(item)]


@pytest.fixture(autouse=True)
def _without_loans(request, monkeypatch):
    if WITHOUT_LOANS in request.node.name:
        monkeypatch.setattr(loans, "IS_AVAILABLE", False)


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


@pytest.fixture
async def serving(link):
    """Starts `serve`, and cancels it after the test."""
    tasks = []

    async def serving(ep, *args, **options):
        tasks.append(await start(ep.serve(*args, **options)))
        return tasks[-1]

    yield serving
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
