"""The protocol suite's set-up."""

from tests.protocol.conftest import pytest_runtest_call, stage

__all__ = ["pytest_runtest_call", "stage"]
