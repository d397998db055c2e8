"""Turns a time on the monotonic clock into a timeout."""

from time import monotonic

LONGEST_WAIT_SECONDS = 1e9
"""The `threading` module takes no infinite timeout."""


def seconds_until(deadline: float) -> float:
    return min(max(deadline - monotonic(), 0.0), LONGEST_WAIT_SECONDS)
