"""GPU arrays from a publisher to its subscribers."""

import numpy as np
import pytest

from msgxfer import sync
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only


@only("shm", "tcp")
def test_a_value_waits_for_its_stream_and_goes_into_place(gpu, transport):
    host = pattern(5 * MiB + 3)
    array, out = (gpu.upload(np.zeros_like(host)) for _ in range(2))
    stream = gpu.stream()
    with (
        sync.Publisher(transport.new_address()) as publisher,
        sync.Subscriber(publisher.address) as first,
        sync.Subscriber(publisher.address) as second,
    ):
        hold = gpu.fill_later(stream, array, host)
        with stream:
            with pytest.raises(TimeoutError, match="GPU"):
                publisher.publish({"weights": array}, timeout=0.05)
            hold.release()
            publisher.publish({"weights": array})
        assert first.recv_into({"weights": out}, timeout=10)["weights"] is out
        assert_same(gpu.peek(out), host)
        assert_same(gpu.peek(second.recv(timeout=10)["weights"]), host)
        publisher.publish(host[:100])
        assert_same(gpu.peek(first.recv(device="cuda", timeout=10)), host[:100])
        assert first.skipped == 0
