"""Runs on both event loops, with the conformance suite's limit on a hang."""

from tests.conformance.conftest import pytest_asyncio_loop_factories, pytest_runtest_call

__all__ = ["pytest_asyncio_loop_factories", "pytest_runtest_call"]
