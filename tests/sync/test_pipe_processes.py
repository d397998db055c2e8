"""`sync.Pipe` between processes, under each start method."""

import contextlib
import multiprocessing
import multiprocessing.resource_sharer
import os
import pickle
import time
from multiprocessing.connection import wait

import psutil
import pytest

from msgxfer import sync
from tests.multiprocessing.support import eventually, in_pieces, kill, stop_in_mid_item
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.sync.support import waiting

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def start(request, fork_server):
    with contextlib.ExitStack() as cleanup:

        def start(program, *args):
            process = multiprocessing.get_context(request.param).Process(None, program, None, args)
            process.start()
            for step in (process.close, process.join, process.kill):
                cleanup.callback(step)
            return process

        yield start


def echo(end, parents_end):
    parents_end.close()
    with contextlib.suppress(EOFError):
        while True:
            end.send(end.recv())


def test_it_can_be_sent_to_before_its_process_runs(start):
    ours, theirs = sync.Pipe()
    ours.send("early")
    process = start(echo, theirs, ours)
    theirs.close()
    assert ours.recv() == "early"
    for message in ({"a": pattern(3 * KiB)}, pattern(100 * MiB), range(3)):
        ours.send(message)
        assert_same(ours.recv(), message)
    ours.close()
    process.join(30)
    assert process.exitcode == 0


def send_and_exit(end, messages):
    for message in messages:
        end.send(message)
    os._exit(0)


def test_a_process_that_exits_without_closing_loses_nothing(start):
    ours, theirs = sync.Pipe()
    ours.send("never read")
    messages = [*range(1000), pattern(500 * KiB), {1}]
    start(send_and_exit, theirs, messages).join(30)
    theirs.close()
    assert_same([ours.recv() for _ in messages], messages)
    with pytest.raises(EOFError):
        ours.recv()


def test_an_end_is_over_when_its_last_copy_is_closed(start):
    ours, theirs = sync.Pipe()
    start(send_and_exit, theirs, [1]).join(30)
    assert ours.recv() == 1 and not ours.poll(0.05)
    theirs.close()
    assert ours.poll()
    with pytest.raises(EOFError):
        ours.recv()


def test_multiprocessings_wait_serves_several_workers(start):
    readers, got = [], []
    for worker in range(3):
        reader, writer = sync.Pipe(duplex=False)
        readers.append(reader)
        start(send_and_exit, writer, [(worker, number) for number in range(500)])
        writer.close()
    while readers:
        ready = wait(readers, 30)
        assert ready
        for reader in ready:
            try:
                got.append(reader.recv())
            except EOFError:
                readers.remove(reader)
    assert sorted(got, key=lambda pair: pair[0]) == [(w, n) for w in range(3) for n in range(500)]


def test_children_in_turn_send_on_one_end(start):
    reader, writer = sync.Pipe(False)
    writer.send("first")
    for number in range(3):
        start(send_and_exit, writer, [number]).join(30)
    writer.send("last")
    assert [reader.recv() for _ in range(5)] == ["first", 0, 1, 2, "last"]


def answer_once(end):
    end.send(-end.recv())


def test_children_share_an_end_at_once(start):
    ours, theirs = sync.Pipe()
    for _ in range(3):
        start(answer_once, theirs)
    for number in range(3):
        ours.send(number)
    assert sorted(ours.recv() for _ in range(3)) == [-2, -1, 0]


def number_them(ends):
    for number, end in enumerate(ends):
        end.send(number)


def test_a_child_takes_a_hundred_ends(start):
    ours, theirs = zip(*(sync.Pipe() for _ in range(100)), strict=True)
    start(number_them, theirs)
    assert [end.recv() for end in ours] == list(range(100))


def stall(end):
    end.send("ready")
    time.sleep(100)


def test_a_kill_ends_a_receive_and_a_send(start, threads):
    ours, theirs = sync.Pipe()
    process = start(stall, theirs)
    theirs.close()
    assert ours.recv() == "ready"
    ours.send(pattern(2 * CLOG))
    calls = [waiting(threads.submit(ours.recv)), waiting(threads.submit(ours.send, None))]
    process.kill()
    assert [type(each.exception(20)) for each in calls] == [EOFError, BrokenPipeError]


def test_a_send_after_a_kill_fails(start):
    ours, theirs = sync.Pipe()
    process = start(stall, theirs)
    theirs.close()
    ours.send(ours.recv())
    kill(process)
    with pytest.raises(BrokenPipeError):
        ours.send(None)


def send_half(end):
    stop_in_mid_item(end.send, in_pieces())


def test_a_kill_in_the_middle_of_a_message_delivers_none_of_it(start):
    ours, theirs = sync.Pipe()
    process = start(send_half, theirs)
    theirs.close()
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    assert not ours.poll()
    process.kill()
    assert ours.poll(30)
    with pytest.raises(OSError, match="end of file during message"):
        ours.recv()
    with pytest.raises(EOFError):
        ours.recv()


def answer_on_what_comes(end):
    end.recv().send("answer")


@pytest.mark.parametrize("Pipe", [sync.Pipe, multiprocessing.Pipe])
def test_an_end_can_travel_through_a_pipe(start, Pipe):
    ours, theirs = sync.Pipe()
    start(answer_on_what_comes, theirs)
    reader, writer = Pipe(duplex=False)
    try:
        ours.send(writer)
        assert reader.poll(30) and reader.recv() == "answer"
    finally:
        multiprocessing.resource_sharer.stop()
    with pytest.raises(TypeError, match="only through multiprocessing"):
        pickle.dumps(ours)


def return_with_everything_open(end):
    listener = sync.listen("127.0.0.1:0")
    multiprocessing.current_process().kept = sync.connect(listener.address), listener.accept()
    end.send(end.recv())


def test_a_child_that_returns_with_an_end_open_exits_quietly(start, capfd):
    ours, theirs = sync.Pipe()
    with ours, theirs:
        child = start(return_with_everything_open, theirs)
        ours.send(1)
        child.join()
    assert (child.exitcode, capfd.readouterr().err) == (0, "")
