"""What a blocking subscriber gets, with both ends in this process."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from msgxfer.transports.shm import segments
from tests.support.commands import output_of, refusing_address, run
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only

near_and_far = only("shm", "tcp")


def test_values_of_any_kind_and_size_arrive(stage):
    publisher, subscriber = stage.pair()
    for value in [None, "text", b"x" * 100_000, {"step": (1, 2.5)}, []]:
        publisher.publish(value)
        assert subscriber.recv(timeout=10) == value
    grid = pattern(6 * MiB).reshape(2048, -1)
    for array in [pattern(9 * MiB + 1), pattern(0), grid[::2, 1::3], grid.T, pattern(10)]:
        publisher.publish({"array": array})
        assert_same(subscriber.recv(timeout=10)["array"], array)
    assert subscriber.skipped == 0


@near_and_far
def test_a_late_subscriber_gets_the_current_value_at_once_and_only_once(stage):
    publisher = stage.publisher()
    for number in range(5):
        publisher.publish(number)
    subscriber = stage.subscriber(publisher.address)
    assert (subscriber.recv(timeout=0), subscriber.skipped) == (4, 4)
    with pytest.raises(TimeoutError, match=r"recv timed out after 0.01 s: .* has no new value"):
        subscriber.recv(timeout=0.01)


@only("shm")
def test_on_one_host_a_poll_gets_what_was_just_published(stage):
    publisher, subscriber = stage.pair()
    out = np.zeros(32 * MiB, np.uint8)
    for number in range(1, 10):
        publisher.publish(np.full_like(out, number))
        if number % 3 == 0:
            assert subscriber.recv_into(out, timeout=0) is out
            assert (out == number).all()
    assert subscriber.skipped == 6


@near_and_far
def test_each_side_has_a_copy_of_its_own(stage):
    publisher, first = stage.pair()
    second, array = stage.subscriber(publisher.address), pattern(MiB).copy()
    publisher.publish(array)
    array[:] = 0
    kept = first.recv(timeout=10)
    first_copy, kept[:] = kept.copy(), 1
    assert_same(first_copy, pattern(MiB))
    assert_same(second.recv(timeout=10), pattern(MiB))
    for _ in range(4):
        publisher.publish(array)
        first.recv(timeout=10)
    assert (kept == 1).all()


@near_and_far
def test_a_model_goes_into_place(stage):
    torch = pytest.importorskip("torch")

    def make_model():
        model = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))
        model[1].weight = model[0].weight
        return model

    publisher, subscriber = stage.pair()
    learner, actor = make_model(), make_model()
    publisher.publish({"step": 7, "weights": learner.state_dict()})
    with pytest.raises(msgxfer.BufferMismatch):
        subscriber.recv_into({"weights": actor[1].state_dict()}, timeout=10)
    assert subscriber.recv_into({"weights": actor.state_dict()}, timeout=0)["step"] == 7
    assert torch.equal(actor(torch.arange(9)), learner(torch.arange(9)))


@near_and_far
def test_a_value_that_cannot_be_sent_leaves_the_last_good_one(stage):
    publisher = stage.publisher()
    publisher.publish("good")
    with pytest.raises(msgxfer.SerializationError, match=r"\(in publish\)"):
        publisher.publish([pattern(MiB), object()])
    subscriber = stage.subscriber(publisher.address)
    assert (subscriber.recv(timeout=10), subscriber.skipped) == ("good", 0)


@near_and_far
def test_a_value_that_cannot_be_taken_is_one_error(stage):
    publisher = stage.publisher(allow_pickle=True)
    subscriber = stage.subscriber(publisher.address, max_message_size=MiB)
    publisher.publish(pattern(2 * MiB))
    with pytest.raises(msgxfer.MessageTooLarge, match="max_message_size"):
        subscriber.recv(timeout=10)
    publisher.publish(Opaque(Fraction(1, 3)))
    with pytest.raises(msgxfer.SerializationError, match="pickle") as caught:
        subscriber.recv(timeout=10)
    assert msgxfer.deserialize(*caught.value.serialized, allow_pickle=True).part == Fraction(1, 3)
    publisher.publish(pattern(MiB - 100))
    assert_same(subscriber.recv(timeout=10), pattern(MiB - 100))


@dataclass
class Opaque:
    part: object


def test_after_a_close_the_last_value_comes_and_then_the_end(stage):
    publisher, subscriber = stage.pair()
    for number in range(1, 8):
        publisher.publish(np.full(number * MiB, number, np.uint8))
    publisher.close()
    with pytest.raises(msgxfer.EndpointClosed, match="is closed"):
        publisher.publish(1)
    values = list(subscriber)
    assert_same(values[-1], np.full(7 * MiB, 7, np.uint8))
    assert len(values) + subscriber.skipped == 7
    with pytest.raises(msgxfer.EndpointClosed, match="has closed"):
        subscriber.recv(timeout=0)


@near_and_far
def test_a_publisher_that_fails_is_no_clean_end(stage):
    with pytest.raises(ZeroDivisionError), sync.Publisher(stage.transport.new_address()) as failing:
        subscriber = stage.subscriber(failing.address)
        raise ZeroDivisionError
    with pytest.raises(msgxfer.ConnectionLost):
        list(subscriber)


@near_and_far
def test_threads_share_a_subscriber_and_close_ends_their_waits(stage):
    publisher, subscriber = stage.pair()
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(lambda: [int(each[-1]) for each in subscriber]) for _ in range(3)]
        for number in range(100):
            publisher.publish(np.full(MiB, number, np.uint8))
        time.sleep(0.3)
        subscriber.close()
        numbers = [number for reader in readers for number in reader.result(10)]
    assert len(set(numbers)) == len(numbers) == max(numbers) + 1 - subscriber.skipped


@only("shm")
@pytest.mark.parametrize("from_the_start", [True, False])
def test_without_descriptors_for_shared_memory_copies_are_sent(stage, monkeypatch, from_the_start):
    if from_the_start:
        monkeypatch.setattr(segments, "_budget", lambda: 0)
    publisher, subscriber = stage.pair()
    for number in range(6):
        publisher.publish(pattern(MiB << number // 2) + number)
        assert_same(subscriber.recv(timeout=10), pattern(MiB << number // 2) + number)
        monkeypatch.setattr(segments, "_budget", lambda: 0)


@only("shm")
def test_a_handler_that_raises_in_mid_copy_leaves_out_whole_and_the_value_unseen(stage):
    publisher, subscriber = stage.pair()
    out = np.zeros(64 * MiB, np.uint8)
    publisher.publish(np.ones_like(out))

    def interrupt(*_):
        if out[0] and not out[-1] and not interruptions:
            interruptions.append(None)
            raise KeyboardInterrupt

    interruptions, before = [], signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
        with pytest.raises(KeyboardInterrupt):
            for _ in range(50):
                out[:] = 0
                subscriber.recv_into(out, timeout=10)
                publisher.publish(np.ones_like(out))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert out.all()
    assert subscriber.recv(timeout=0).all()


@near_and_far
def test_a_handler_may_close_a_subscriber_that_waits(stage):
    _, subscriber = stage.pair()
    before = signal.signal(signal.SIGUSR1, lambda *_: subscriber.close())
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        assert list(subscriber) == []
    finally:
        signal.signal(signal.SIGUSR1, before)


@only("tcp")
def test_what_cannot_be_subscribed_to_says_why(stage):
    with refusing_address() as address:
        with pytest.raises(msgxfer.ConnectError, match="nobody is listening"):
            sync.Subscriber(address)
        with pytest.raises(TimeoutError):
            sync.Subscriber(address, retry_for=30, timeout=0.05)
        with pytest.raises(msgxfer.ListenError):
            sync.Publisher(address)
    with pytest.raises(msgxfer.AuthenticationError):
        sync.Subscriber(stage.publisher(token="right").address, token="wrong")
    with (
        sync.listen("127.0.0.1:0") as plain,
        pytest.raises(msgxfer.ConnectError, match="Publisher"),
    ):
        sync.Subscriber(plain.address, connect_timeout=1)
    with pytest.raises(TypeError, match="unknown option"):
        sync.Publisher("127.0.0.1:0", colour="red")


@only("shm")
def test_one_that_is_dropped_warns_and_ends(stage):
    publisher = sync.Publisher(stage.transport.new_address())
    subscriber = stage.subscriber(publisher.address)
    with pytest.warns(ResourceWarning, match="unclosed <Subscriber"):
        sync.Subscriber(publisher.address)
    with pytest.warns(ResourceWarning, match="unclosed <Publisher"):
        del publisher
    assert list(subscriber) == []


def test_a_program_may_exit_with_both_open():
    program = """
from msgxfer import Subscriber, sync
publisher = sync.Publisher("127.0.0.1:0")
subscribers = sync.Subscriber(publisher.address), Subscriber(publisher.address)
publisher.publish(7)
print(subscribers[0].recv())
"""
    assert output_of(run("-c", program)) == "7\n"
