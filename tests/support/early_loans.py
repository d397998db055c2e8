"""Lending frames of a quarter of the usual size, which keeps the tests of loans quick."""

import pytest

from msgxfer.transports.shm import lending
from tests.support.data import MiB

EARLY = 24 * MiB


def lend_early():
    """For a child process, which has no fixtures."""
    lending.LEND_FROM_BYTES = EARLY


@pytest.fixture(autouse=True)
def early_loans(monkeypatch):
    monkeypatch.setattr(lending, "LEND_FROM_BYTES", EARLY)
