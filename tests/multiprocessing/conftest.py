"""Contexts, processes and threads, all ended after the test."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import msgxfer.multiprocessing as mp


def pytest_collection_modifyitems(items):
    for item in items:
        if "multiprocessing" in item.path.parts:
            item.add_marker(pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"))


@pytest.fixture
def context(request, fork_server):
    """Forks, unless the test is marked with `every_method`."""
    return mp.get_context(getattr(request, "param", "fork"))


@pytest.fixture
def start(context):
    with contextlib.ExitStack() as cleanup:

        def start(program, *args):
            process = context.Process(target=program, args=args)
            process.start()
            for step in (process.close, process.join, process.kill):
                cleanup.callback(step)
            return process

        yield start


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)
