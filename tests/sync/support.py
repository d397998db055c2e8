"""What the tests of blocking calls share."""

import concurrent.futures
import time


def waiting(future, seconds=0.05):
    """Assert that the call goes on for a while, and return its future."""
    concurrent.futures.wait([future], seconds)
    assert not future.done(), f"should still be waiting: {future.result()!r:.200}"
    return future


def assert_uses_no_cpu():
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.25)
    assert time.process_time() - before < 0.015


def echo(ep):
    for message in ep:
        ep.send(message)


def stay_busy(ep):
    ep.send("ready")
    time.sleep(100)
