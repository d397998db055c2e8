"""A plugin that fails any test that leaks a task or a descriptor, or lets an error reach the loop.

Descriptors that a fixture of wider scope opens are not counted against a test.
"""

import asyncio
import contextlib
import gc
import os
import time
import traceback
from importlib.util import find_spec

import pytest
import pytest_asyncio

from tests.support.transports import LOOPS

GRACE = 1.0
"""Seconds that tasks and descriptors which are already on their way out get to go."""


def open_descriptors():
    """Return this process's descriptors, as a set of (number, what it refers to)."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            found.add((int(number), os.readlink(f"/proc/self/fd/{number}")))
    return {entry for entry in found if entry[0] > 2}  # pytest redirects the standard ones


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "keeps_descriptors: uses a library that holds descriptors open for good"
    )
    if find_spec("uvloop"):
        LOOPS["uvloop"]().close()  # libuv opens a pipe for the whole process with its first loop


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # Set the survivors aside, so that collecting after a test costs only what the test made.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _descriptor_check(request):
    before = open_descriptors()
    yield
    if request.node.get_closest_marker("keeps_descriptors"):
        return
    deadline = time.monotonic() + GRACE
    while leaked := open_descriptors() - before:
        if time.monotonic() > deadline:
            pytest.fail(f"leaked descriptors: {sorted(leaked)}", pytrace=False)
        gc.collect()
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def _loop_check(request, _descriptor_check):
    if pytest_asyncio.is_async_test(request.node):
        request.getfixturevalue("loop_errors")


@pytest_asyncio.fixture
async def loop_errors():
    """What has reached the loop's exception handler. A test that expects an entry removes it."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    before = asyncio.all_tasks()
    yield errors
    await asyncio.sleep(0)
    leaked = asyncio.all_tasks() - before - {asyncio.current_task()}
    if leaked:
        leaked = (await asyncio.wait(leaked, timeout=GRACE))[1]
    gc.collect()  # an exception that nobody retrieved is reported when its task is freed
    problems = [f"leaked task: {task!r}" for task in leaked] + list(map(_describe, errors))
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def _describe(context):
    trace = traceback.format_exception(context["exception"]) if "exception" in context else []
    return f"unhandled in the loop: {context['message']}\n{''.join(trace)}"
