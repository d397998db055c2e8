"""Giving new memory to a tensor that a call is reading or writing is an error, never a crash."""

import asyncio
import sys

import numpy as np
import pytest
import torch

import msgxfer
from tests.support.data import CLOG
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, turns

pytestmark = only("shm", "tcp")

changes = pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.resize_(2 * CLOG),
        lambda tensor: tensor.untyped_storage().resize_(0).resize_(CLOG),
        lambda tensor: tensor.share_memory_(),
    ],
    ids=["resize_", "freed", "share_memory_"],
)


def ones():
    return torch.ones(CLOG, dtype=torch.uint8)


@changes
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"strided": x[::2], "n": 1}])
async def test_during_a_send(pair, change, wrap):
    tensor = ones()
    sending = await start(pair[0].send(wrap(tensor)))
    change(tensor)
    with pytest.raises(msgxfer.SerializationError, match="resized or moved"):
        await sending
    await pair[0].send("next")
    assert await pair[1].recv() == "next"
    assert tensor.fill_(2).all()


@changes
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"weight": x}])
async def test_during_a_receive(pair, change, wrap):
    out = torch.zeros(CLOG, dtype=torch.uint8)
    receiving = await start(pair[1].recv_into(wrap(out)))
    sending = await start(pair[0].send(wrap(ones())))
    while out[0] == 0:
        await turns(1)
    change(out)
    with pytest.raises(msgxfer.BufferMismatch, match="resized"):
        await receiving
    await sending
    got = await pair[1].recv()
    assert (got["weight"] if isinstance(got, dict) else got).all()


async def test_the_memory_lasts_until_the_last_of_several_sends_has_ended(link):
    tensor, pairs = ones(), [await link.pair(max_buffered=0) for _ in range(2)]
    sends = [await start(sender.send(tensor)) for sender, _ in pairs]
    assert await cancel(sends[0])
    tensor.resize_(2 * CLOG)
    with pytest.raises(msgxfer.SerializationError, match="resized"):
        await sends[1]


async def test_what_numpy_saw_during_a_call_stays_protected(pair):
    tensor = ones()
    sending = await start(pair[0].send(tensor))
    view = tensor.numpy()
    await asyncio.gather(sending, pair[1].recv())
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert np.all(view)


async def test_a_shared_tensor_stays_shared_and_refuses(pair):
    tensor = ones().share_memory_()
    sending = await start(pair[0].send(tensor))
    assert tensor.is_shared()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert (await asyncio.gather(sending, pair[1].recv()))[1].all()


@pytest.mark.parametrize("is_resized", [False, True])
async def test_the_memory_is_freed_in_the_end(pair, is_resized):
    array = np.ones(CLOG, np.uint8)
    tensor, before = torch.from_numpy(array), sys.getrefcount(array)
    sending = await start(pair[0].send(tensor))
    if is_resized:
        tensor.share_memory_()
    await cancel(sending)
    del tensor, sending
    assert sys.getrefcount(array) == before - 1
