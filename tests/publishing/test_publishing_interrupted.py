"""Ctrl-C at each point of a call in turn, and what is left once both ends have closed."""

import contextlib
import gc
import itertools
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.fixtures import only

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def is_interrupted(call, point):
    """Raise SIGINT where Python looks for signals: as a function begins, or a built-in one ends."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame is not here and next(points) == point:
            signal.raise_signal(signal.SIGINT)

    handler, here = signal.signal(signal.SIGINT, signal.default_int_handler), sys._getframe()
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return False


def mapped_slots():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:msgxfer-value")


@only("shm", "tcp")
def test_an_interrupted_receive_keeps_its_value(stage):
    publisher, subscriber = stage.pair()
    for point in itertools.count():
        publisher.publish(point)
        if not is_interrupted(partial(subscriber.recv, timeout=10), point):
            break
        assert subscriber.recv(timeout=5) == point
    assert point > 10
    assert subscriber.skipped == 0


@only("shm", "tcp")
def test_an_interrupted_wait_leaves_the_subscriber_usable(stage):
    publisher, subscriber = stage.pair()

    def wait():
        with contextlib.suppress(TimeoutError):
            subscriber.recv(timeout=0.005)

    for point in itertools.count():
        if not is_interrupted(wait, point):
            break
        publisher.publish(point)
        assert subscriber.recv(timeout=5) == point
    assert point > 10


@only("shm")
def test_an_interrupted_publish_gives_its_slot_back(stage):
    publisher = stage.publisher()
    publisher.publish("first")
    publisher.publish("second")
    before = mapped_slots()
    # A real timer also reaches the points after compiled calls.
    interruptions, handler = 0, signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        for number in range(5000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + number % 100))
                publisher.publish(number)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interruptions += 1
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)
    assert interruptions > 10
    assert mapped_slots() <= before


@only("shm")
def test_closed_ends_hold_no_value(stage):
    before = mapped_slots()
    publisher, subscriber = stage.pair()
    publisher.publish("value")
    assert subscriber.recv(timeout=10) == "value"
    subscriber.close()
    publisher.close()
    assert mapped_slots() <= before


@only("shm")
def test_a_receive_whose_every_release_was_interrupted_leaves_the_subscriber_usable(stage):
    def interrupt(call):
        raise KeyboardInterrupt

    publisher, subscriber = stage.pair()
    publisher.publish("value")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subscriber._feed, "_release", interrupt)
        subscriber.recv(timeout=10)
    assert subscriber.recv(timeout=10) == "value"
