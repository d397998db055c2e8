"""GPU arrays on pipes and queues."""

import pytest

import msgxfer.multiprocessing as mp
from tests.support.data import MiB, assert_same, pattern


@pytest.mark.parametrize("nbytes", [100, 11 * MiB + 5])
def test_a_pipe_without_pickle_carries_them_as_an_endpoint_does(gpu, nbytes):
    a, b = mp.Pipe(allow_pickle=False)
    a.send({"there": gpu.upload(pattern(nbytes)), "here": pattern(9)})
    got = b.recv()
    assert_same([gpu.peek(got["there"]), got["here"]], [pattern(nbytes), pattern(9)])


def test_a_queue_copies_a_tensor_to_the_same_device(is_real, gpu, torch):
    if not is_real:
        pytest.skip("the stand-in has none of torch's own copies")
    queue, whole = mp.Queue(), torch.arange(10**6, device="cuda").reshape(1000, 1000)
    expected = [whole.cpu(), whole[5:9, ::3].cpu()]
    queue.put([whole, whole[5:9, ::3]])
    whole.zero_()
    for got, sent in zip(queue.get(), expected, strict=True):
        assert got.device == whole.device and torch.equal(got.cpu(), sent)
