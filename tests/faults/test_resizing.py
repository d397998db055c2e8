"""Resizing a tensor that a call is reading or writing is an error, and never a crash."""

import pytest
import torch

from tests.support.data import CLOG
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, turns

pytestmark = only("shm", "tcp")


def assert_refuses(tensor):
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)


def assert_resizes(tensor):
    assert tensor.resize_(2 * tensor.numel()).untyped_storage().nbytes() == tensor.nbytes


def ones():
    return torch.ones(CLOG, dtype=torch.uint8)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"strided": x[::2], "n": 1}])
async def test_during_a_send(pair, wrap):
    tensor = ones()
    sending = await start(pair[0].send(wrap(tensor)))
    assert_refuses(tensor)
    got = await pair[1].recv()
    await sending
    assert (got["strided"] if isinstance(got, dict) else got).all()
    assert_resizes(tensor)


async def test_until_the_last_of_several_sends_has_ended(link):
    tensor = ones()
    sends = [await start((await link.pair(max_buffered=0))[0].send(tensor)) for _ in range(2)]
    for sending in sends:
        assert_refuses(tensor)
        assert await cancel(sending)
    assert_resizes(tensor)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"weight": x}])
async def test_during_a_receive(pair, wrap):
    out = torch.zeros(CLOG, dtype=torch.uint8)
    receiving = await start(pair[1].recv_into(wrap(out)))
    sending = await start(pair[0].send(wrap(ones())))
    while out[0] == 0:
        await turns(1)
    assert not receiving.done()
    assert_refuses(out)
    await receiving
    await sending
    assert out.all()
    assert_resizes(out)
