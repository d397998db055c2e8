"""Runs on both event loops, with the protocol suite's raw peer and limit on a hang."""

from tests.conformance.conftest import pytest_asyncio_loop_factories
from tests.protocol.conftest import pytest_runtest_call, stage

__all__ = ["pytest_asyncio_loop_factories", "pytest_runtest_call", "stage"]
