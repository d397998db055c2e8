"""The protocol suite's set-up, on both event loops."""

from tests.conformance.conftest import pytest_asyncio_loop_factories
from tests.protocol.conftest import pytest_runtest_call, stage
from tests.support.early_loans import early_loans

__all__ = ["early_loans", "pytest_asyncio_loop_factories", "pytest_runtest_call", "stage"]
