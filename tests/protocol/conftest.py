"""Limits a hang as the conformance suite does, and adds the `stage` fixture."""

from tests.conformance.conftest import pytest_runtest_call
from tests.protocol.stage import stage

__all__ = ["pytest_runtest_call", "stage"]
