"""Helpers that every suite may use. `tests/conftest.py` turns some of them into fixtures."""
