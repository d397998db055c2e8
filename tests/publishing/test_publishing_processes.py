"""Publishers and subscribers that race, stop, die and restart, each in a process of its own."""

import ctypes
import mmap
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import MiB
from tests.support.fixtures import only

near_and_far = only("shm", "tcp")


def values_held(size):
    """How many values' worth of memory the slots hold that this process maps."""
    pattern = r"(?m)^(\w+)-(\w+) rw-s .*/memfd:msgxfer-value"
    held = 0
    for start, end in re.findall(pattern, Path("/proc/self/maps").read_text()):
        length = int(end, 16) - int(start, 16)
        pages = ctypes.create_string_buffer(length // mmap.PAGESIZE)
        address = ctypes.c_void_p(int(start, 16))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(length), pages) == 0
        held += sum(page & 1 for page in pages.raw) * mmap.PAGESIZE
    return round(held / size)


def check_every_value(pipe, address):
    count = torn = last = 0
    with sync.Subscriber(address) as subscriber:
        pipe.send("ready")
        for value in subscriber:
            torn += value["number"] <= last or not (value["data"] == value["number"] % 256).all()
            count, last = count + 1, value["number"]
        pipe.send((torn, last, count + subscriber.skipped))


def numbered(number, size):
    return {"number": number, "data": np.full(size, number % 256, np.uint8)}


@near_and_far
def test_no_value_is_torn_however_the_subscribers_are_stopped(stage):
    publisher = stage.publisher()
    readers = [stage.process(check_every_value, publisher.address) for _ in range(3)]
    assert all(pipe.recv() == "ready" for _, pipe in readers)
    for number in range(1, 601):
        publisher.publish(numbered(number, [MiB, 3 * MiB, 5000][number // 7 % 3]))
        if number % 10 == 0:
            os.kill(readers[number % 3][0].pid, signal.SIGCONT if number % 20 else signal.SIGSTOP)
    for process, _ in readers:
        os.kill(process.pid, signal.SIGCONT)
    publisher.close()
    assert [pipe.recv() for _, pipe in readers] == [(0, 600, 600)] * 3


def stop_in_mid_copy(pipe, address, size):
    out = np.zeros(size, np.uint8)

    def stop(*_):
        if out[0] == out[-1]:  # A repeating timer could run this again from within itself.
            signal.setitimer(signal.ITIMER_REAL, 2e-4)
        else:
            pipe.send("stopping")
            os.kill(os.getpid(), signal.SIGSTOP)
            stops.append(None)

    stops = []
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, 2e-4)
    with sync.Subscriber(address) as subscriber:
        while not stops:
            subscriber.recv_into({"data": out})
        pipe.send(len(np.unique(out)))


@near_and_far
@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_subscriber_stopped_in_mid_copy_holds_one_value_until_it_goes(stage, fate):
    size, number = 16 * MiB, 0
    publisher = stage.publisher()
    process, pipe = stage.process(stop_in_mid_copy, publisher.address, size)
    while not pipe.poll(0.01):
        publisher.publish(numbered(number := number + 1, size))
    assert pipe.recv() == "stopping"
    for later in range(20):
        publisher.publish(numbered(number + 1 + later, size))
    assert values_held(size) <= 3
    os.kill(process.pid, fate)
    if fate == signal.SIGCONT:
        assert pipe.recv() == 1
    process.join()
    for _ in range(40):
        publisher.publish(numbered(0, size))
    assert values_held(size) == 2


def wait_for_values(pipe, address):
    with sync.Subscriber(address) as subscriber:
        subscriber.recv()
        pipe.send("ready")
        pipe.recv()
        pipe.send([value["number"] for value in subscriber][-1])


@only("shm")
def test_stopped_subscribers_hold_no_memory_and_still_get_the_last_value(stage):
    publisher, readers = stage.publisher(), []
    for number in range(1, 25):
        publisher.publish(numbered(number, number * MiB))
        if number % 4 == 0 and number <= 12:
            process, pipe = stage.process(wait_for_values, publisher.address)
            assert pipe.recv() == "ready"
            os.kill(process.pid, signal.SIGSTOP)
            readers.append((process, pipe))
    assert values_held(24 * MiB) <= 4
    for process, _ in readers:
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert int(re.search(r"RssShmem:\s+(\d+) kB", status)[1]) < 1024
    publisher.close(timeout=3)
    for process, pipe in readers:
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("go")
        assert pipe.recv() == 24


@only("tcp")
def test_a_stopped_subscriber_delays_a_close_by_close_timeout_at_most(stage):
    publisher = stage.publisher(close_timeout=0.2)
    publisher.publish(numbered(0, 1))
    process, pipe = stage.process(wait_for_values, publisher.address)
    assert pipe.recv() == "ready"
    os.kill(process.pid, signal.SIGSTOP)
    publisher.publish(numbered(1, 100 * MiB))
    publisher.close(timeout=4)


def publish_and_compute(pipe, address, value):
    with sync.Publisher(address) as publisher:
        pipe.send(publisher.address)
        pipe.recv()
        publisher.publish(value)
        while True:
            sum(range(1000))


@near_and_far
def test_a_publisher_delivers_while_it_computes_and_its_death_is_told(stage):
    value = numbered(5, 5 * MiB)
    process, pipe = stage.process(publish_and_compute, stage.transport.new_address(), value)
    subscriber = stage.subscriber(pipe.recv())
    pipe.send("go")
    assert (subscriber.recv(timeout=20)["data"] == 5).all()
    process.kill()
    with pytest.raises(msgxfer.ConnectionLost):
        subscriber.recv(timeout=20)


@near_and_far
def test_a_subscriber_that_only_polls_outlasts_a_crash_and_a_close(stage):
    def poll():
        for _ in range(2000):
            try:
                return subscriber.recv(timeout=0)
            except TimeoutError:
                time.sleep(0.01)

    process, pipe = stage.process(publish_and_compute, stage.transport.new_address(), "first")
    address = pipe.recv()
    subscriber = stage.subscriber(address, retry_for=20)
    pipe.send("go")
    assert poll() == "first"
    process.kill()
    process.join()
    for value in ["second", "third"]:
        with sync.Publisher(address) as publisher:
            publisher.publish(value)
            assert poll() == value
    assert subscriber.skipped == 0


@near_and_far
def test_the_end_is_reported_once_no_publisher_has_come_back(stage):
    publisher = stage.publisher()
    subscriber = stage.subscriber(publisher.address, retry_for=0.2)
    publisher.publish("last")
    publisher.close()
    assert subscriber.recv(timeout=10) == "last"
    with pytest.raises(msgxfer.EndpointClosed, match="no publisher came back"):
        subscriber.recv(timeout=10)


def use_after_fork(pipe, address):
    with sync.Publisher(address) as publisher, sync.Subscriber(publisher.address) as subscriber:
        publisher.publish(1)
        if not (child := os.fork()):
            refusals = 0
            for call in (subscriber.recv, lambda: publisher.publish(2)):
                try:
                    call()
                except RuntimeError:
                    refusals += 1
            subscriber.close()
            publisher.close()
            os._exit(refusals)
        pipe.send((os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), subscriber.recv(timeout=10)))


@near_and_far
def test_a_forked_child_is_refused_and_disturbs_nothing(stage):
    _, pipe = stage.process(use_after_fork, stage.transport.new_address())
    assert pipe.recv() == (2, 1)


def describe_mappings(pipe, address, locks_memory):
    if locks_memory and ctypes.CDLL(None).mlockall(2):  # MCL_FUTURE
        return pipe.send(None)
    with sync.Subscriber(address) as subscriber:
        pipe.send("ready")
        for value in subscriber:
            maps = Path("/proc/self/maps").read_text()
            pipe.send((value, set(re.findall(r"(?m)^\S+ (\S+) .*/memfd:msgxfer-value", maps))))


@only("shm")
@pytest.mark.parametrize("locks_memory", [False, True])
def test_a_subscriber_sees_slots_change_and_cannot_write_them(stage, locks_memory):
    if locks_memory and os.geteuid():
        pytest.skip("locking all memory takes a privilege")
    publisher = stage.publisher()
    _, pipe = stage.process(describe_mappings, publisher.address, locks_memory)
    if pipe.recv() is None:
        pytest.skip("this system doesn't lock memory")
    for number in range(6):
        publisher.publish(number)
        assert pipe.poll(10) and pipe.recv() == (number, {"r--p"})
