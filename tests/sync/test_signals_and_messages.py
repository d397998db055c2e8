"""A signal handler costs no message, and its calls aren't mixed up with those it interrupts."""

import contextlib
import datetime
import itertools
import logging
import os
import signal
import time

import numpy as np
import pytest

import msgxfer
from msgxfer.system import signals
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.sync.test_signals import Alarm, alarm_without_arguments


@contextlib.contextmanager
def installed(handler, number=signal.SIGVTALRM):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(number, previous)


def start_timer(interval=0):
    """It counts CPU time, so it goes off within the work."""
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, interval)


MAKERS = {
    "number": lambda number: [number],
    "array": lambda number: np.full(3000, number),
    "large": lambda number: np.full(200_000, number),
    "dates": lambda number: [number, datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)],
}


def flood(ep, kind):
    with contextlib.suppress(ConnectionError):
        for number in itertools.count():
            ep.send(MAKERS[kind](number))


class Stop(BaseException):
    pass


@pytest.mark.parametrize("kind", MAKERS)
def test_a_flood_loses_nothing_to_a_handler_that_raises(links, kind):
    ep, _ = links.peer(flood, kind)
    got = []

    def handler(*_):
        raise (Alarm, Stop)[len(got) % 2]

    with installed(handler):
        for _ in range(40):
            with pytest.raises((Alarm, Stop)):
                start_timer()
                while True:
                    message = ep.recv()
                    got += (message[0],)  # Unlike `append`, no place for a handler to run.
    assert got == list(range(len(got)))


def signal_and_send(ep, pid, number):
    for count in ep:
        time.sleep(0.005)
        os.kill(pid, number)
        ep.send(count)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGIO, signal.SIGRTMIN])
def test_a_signal_just_before_the_message(links, number):
    ep, _ = links.peer(signal_and_send, os.getpid(), number)
    with installed(alarm_without_arguments, number):
        for count in range(10):
            got = []
            with pytest.raises(Alarm):
                ep.send(count)
                got += (ep.recv(),)
                time.sleep(10)
            assert (got or [ep.recv(timeout=10)]) == [count]


def fail_or_echo(ep):
    def function(request):
        if request == "bad":
            raise ValueError("bad input")
        return pattern(request)

    logging.getLogger("msgxfer").disabled = True
    ep.serve(function)


@only("shm", "tcp")
def test_a_handlers_requests_do_not_change_how_others_end(links):
    ep, _ = links.peer(fail_or_echo)
    answers = []
    with installed(lambda *_: (answers.append(ep.request(8)), start_timer())):
        start_timer()
        while len(answers) < 20:
            with pytest.raises(msgxfer.RemoteError, match="bad input"):
                ep.request("bad")
    assert_same(answers[:20], [pattern(8)] * 20)


def answer_beside_messages(ep):
    for _ in range(10**4):
        ep.send("news", "news")
    ep.serve(pattern)


@only("shm", "tcp")
def test_a_handler_receives_during_a_request_with_a_large_answer(links):
    ep, _ = links.peer(answer_beside_messages)
    news, expected = [], pattern(2 * MiB)
    with installed(lambda *_: (news.append(ep.recv("news")), start_timer())):
        start_timer()
        while len(news) < 30:
            assert_same(ep.request(2 * MiB), expected)
    assert set(news) == {"news"}


@only("shm", "tls")
def test_a_handler_closes_during_iteration(links):
    for _ in range(5):
        ep, _ = links.peer(flood, "dates")
        with installed(lambda *_, ep=ep: ep.close()):
            start_timer()
            got = [message[0] for message in ep]
        assert got == list(range(len(got)))


def ask_large(ep):
    request, outcomes = np.ones(2 * MiB, np.uint8), set()
    for _ in range(150):
        try:
            outcomes.add(int(ep.request(request, timeout=20).sum()))
        except msgxfer.RemoteError:
            outcomes.add("error")
    assert outcomes <= {2 * MiB, "error"}


@only("shm", "tcp")
def test_every_request_to_an_interrupted_serve_gets_an_answer_or_an_error(links):
    ep, child = links.peer(ask_large)
    interruptions = 0

    def handler(*_):
        raise Stop

    with installed(handler):
        while not ep.closed:
            try:
                start_timer()
                ep.serve(lambda request: request)
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except Stop:
                interruptions += 1
    child.join(20)
    assert interruptions and child.exitcode == 0


def wait_briefly(ep, seconds=0.001):
    with contextlib.suppress(TimeoutError):
        ep.recv(timeout=seconds)


@only("shm")
def test_a_handlers_calls_leave_the_handlers_as_they_were(ends):
    def handler(*_):
        ends[0].pending()
        calls.append(None)
        signal.setitimer(signal.ITIMER_REAL, 1e-4 if len(calls) < 2000 else 0)

    calls, before = [], signal.getsignal(signal.SIGINT)
    with installed(handler, signal.SIGALRM):
        handler()
        while len(calls) < 2000:
            wait_briefly(ends[0], 0)
    assert signals.are_exposed() and signal.getsignal(signal.SIGINT) is before


@only("shm")
def test_a_call_with_no_handler_installed_leaves_later_ones_guarded(ends):
    with installed(signal.SIG_DFL, signal.SIGINT), installed(signal.SIG_DFL, signal.SIGALRM):
        wait_briefly(ends[0])
        assert signals.are_exposed()


@only("shm")
def test_a_handler_may_install_another_and_put_back_what_it_found(ends):
    found = []

    def first(*_):
        found.append(signal.signal(signal.SIGINT, signal.SIG_IGN))
        signal.signal(signal.SIGALRM, second)

    def second(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)

    with installed(signal.default_int_handler, signal.SIGINT), installed(first, signal.SIGALRM):
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        wait_briefly(ends[0], 1)
        assert signal.getsignal(signal.SIGALRM) is second
        signal.signal(signal.SIGINT, found[0])
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
