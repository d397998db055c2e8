"""`sync.wait`."""

import pytest

from msgxfer import sync
from tests.support.data import CLOG, assert_same, pattern
from tests.sync.support import assert_uses_no_cpu, waiting


def test_it_gives_those_that_have_a_message_or_have_ended(links):
    (quiet, _), (told, teller), (left, leaver) = (links.pair() for _ in range(3))
    pipe, other_end = sync.Pipe()
    everything = [quiet, told, left, pipe]
    with pipe, other_end:
        assert sync.wait(everything, 0) == sync.wait(everything, timeout=0.02) == []
        teller.send("hello", tag=5)
        assert sync.wait(everything) == sync.wait(iter(everything), 0) == [told]
        other_end.send(None)
        leaver.close()
        assert sync.wait([left]) == [left]
        assert sync.wait(everything) == [told, left, pipe]
        assert (told.recv_any(timeout=0), pipe.recv()) == ((5, "hello"), None)
        assert sync.wait(everything) == [left]


@pytest.mark.parametrize("max_buffered", [0, 2 * CLOG])
def test_it_takes_in_a_large_message(links, threads, max_buffered):
    near, far = links.pair(max_buffered=max_buffered)
    sending = threads.submit(far.send, pattern(CLOG))
    assert sync.wait([near]) == [near]
    assert_same(near.recv(timeout=0), pattern(CLOG))
    sending.result()


def test_it_shares_an_endpoint_with_other_threads(ends, threads):
    near, far = ends
    waits = [threads.submit(sync.wait, [near]) for _ in range(2)]
    receiving = waiting(threads.submit(near.recv, "mine"))
    assert_uses_no_cpu()
    near.send("a call in between")
    far.send(1, "mine")
    assert receiving.result() == 1
    threads.submit(near.wait_closed)
    waiting(waits[0])
    far.send(2)
    assert [each.result(20) for each in waits] == [[near], [near]]


def test_closing_in_another_thread_ends_it(ends, threads):
    pipe, other_end = sync.Pipe()
    with other_end:
        for each in (ends[0], pipe):
            pending = waiting(threads.submit(sync.wait, [each]))
            each.close()
            assert pending.result(20) == [each]


def test_what_it_cant_wait_for_is_refused():
    with pytest.raises(TypeError, match="endpoints and pipe ends"):
        sync.wait([3])
    with pytest.raises(ValueError, match="never return"):
        sync.wait([])
    assert sync.wait([], 0) == []
