"""`request` and `serve` from blocking code."""

import time

import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.sync.support import waiting
from tests.sync.test_signals import signalled


def nap(request):
    time.sleep(request["seconds"])
    return pattern(request["size"])


def serve_naps(ep):
    ep.serve(nap)


@pytest.mark.parametrize("size", [8, 3 * MiB])
def test_a_late_answer_is_never_taken_for_the_next(links, size):
    ep, _ = links.peer(serve_naps)
    for attempt in range(10):
        with pytest.raises(TimeoutError, match="request timed out"):
            ep.request({"seconds": 0.02, "size": size, "data": pattern(size)}, timeout=0.002)
        assert_same(ep.request({"seconds": 0, "size": attempt}), pattern(attempt))
    assert ep.stats.bytes_buffered == ep.stats.receives_waiting == 0


def test_a_large_request_times_out_on_a_full_path(ends):
    for size in (MiB, MiB, CLOG):
        with pytest.raises(TimeoutError):
            ends[0].request(pattern(size), timeout=0.01)


def test_threads_ask_at_once_and_a_function_can_ask_back(ends, threads):
    near, far = ends
    servers = [
        threads.submit(far.serve, lambda x: far.request(x, "inner") + 1),
        threads.submit(near.serve, lambda x: 2 * x, "inner"),
    ]
    assert list(threads.map(near.request, range(200))) == [2 * x + 1 for x in range(200)]
    near.close()
    assert [each.result(20) for each in servers] == [None, None]


@only("shm")
def test_serve_answers_what_is_there_and_times_out(ends, threads):
    near, far = ends
    asking = waiting(threads.submit(near.request, CLOG))
    assert sync.wait([far], 20) == [far]
    with pytest.raises(TimeoutError, match="serve timed out"):
        far.serve(pattern, timeout=0)
    assert_same(asking.result(20), pattern(CLOG))


@only("shm")
def test_ctrl_c_in_the_function_ends_serve_and_tells_the_caller(ends, threads):
    near, far = ends
    asking = threads.submit(near.request, 100)
    with pytest.raises(KeyboardInterrupt), signalled(after=0.2):
        far.serve(time.sleep)
    assert asking.exception(20).type_name == "KeyboardInterrupt"


@only("shm")
def test_an_async_function_is_refused(ends, threads):
    async def function(request):
        pass

    near, far = ends
    with pytest.raises(TypeError, match="plain function"):
        far.serve(function)
    threads.submit(far.serve, lambda request: function(request))
    with pytest.raises(msgxfer.RemoteError, match="plain function"):
        near.request(1)
