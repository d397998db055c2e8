"""GPU arrays on blocking endpoints."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from msgxfer import deserialize, serialize, sync
from tests.support.data import KiB, MiB, assert_same, pattern

SLOW_CUPY = """
import time
time.sleep(0.3)
from tests.gpu.stand_in.arrays import cuda, ndarray
"""


@pytest.fixture
def ends(transport):
    with sync.listen(transport.new_address(), **transport.listen_options) as listener:
        near = sync.connect(listener.address, **transport.connect_options)
        far = listener.accept()
    yield near, far
    near.abort()
    far.abort()


@pytest.mark.parametrize("nbytes", [100, 11 * MiB + 5])
def test_recv_and_recv_into(gpu, ends, nbytes):
    near, far = ends
    host, out = pattern(nbytes), gpu.upload(np.zeros(nbytes, np.uint8))
    messages = [{"a": gpu.upload(host)}, gpu.upload(host), host]
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(lambda: [far.send(message) for message in messages])
        assert_same(gpu.peek(near.recv()["a"]), host)
        assert_same(gpu.peek(near.recv_into(out)), host)
        assert_same(gpu.peek(near.recv(device="cuda")), host)
        sending.result()


def test_a_send_waits_for_its_stream_and_can_time_out(gpu, ends):
    near, far = ends
    array, stream = gpu.upload(np.zeros(KiB, np.uint8)), gpu.stream()
    hold = gpu.fill_later(stream, array, pattern(KiB))
    with stream:
        with pytest.raises(TimeoutError):
            near.send(array, "late", timeout=0.05)
        hold.release()
        near.send(array)
    tag, got = far.recv_any(device="cpu")
    assert tag is None
    assert_same(got, pattern(KiB))


def test_a_message_that_was_left_reaches_the_gpu_after_the_end(gpu, ends):
    near, far = ends
    far.send(pattern(KiB))
    far.close()
    near.wait_closed()
    assert_same(gpu.peek(near.recv(device="cuda", timeout=0)), pattern(KiB))


def test_a_thread_waits_while_another_is_importing_cupy(simulated, monkeypatch, tmp_path):
    """A program that only receives may leave that import to its first GPU messages."""
    (tmp_path / "cupy.py").write_text(SLOW_CUPY)
    monkeypatch.syspath_prepend(tmp_path)
    header, parts = serialize(pattern(100))
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.delitem(sys.modules, "cupy")
        first = pool.submit(deserialize, header, parts, device="cuda")
        while "cupy" not in sys.modules:
            time.sleep(0.001)
        arrays = deserialize(header, parts, device="cuda"), first.result()
    for array in arrays:
        assert_same(simulated.peek(array), pattern(100))
