"""A `recv_into` that ends early leaves `out` as it was, or with the whole message, or says so."""

import asyncio
import ctypes
import dataclasses
import io
import mmap
from collections import deque

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stall_mid_message, stalled
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import cancel, stages, start, turns, until


@pytest.mark.parametrize("has_arrived", [False, True])
async def test_cancelled_at_any_stage(pair, has_arrived):
    sender, receiver = pair
    sent = [np.ones(5 * MiB, np.uint8), np.ones(2 * MiB, np.uint8)]
    for stage in stages():
        out = [np.zeros(5 * MiB, np.uint8), np.zeros(4 * MiB, np.uint8)[::2]]
        sending = asyncio.create_task(sender.send(sent))
        if has_arrived:
            await until(receiver.pending)
        receiving = await start(receiver.recv_into(out))
        await turns(stage)
        is_cancelled = await cancel(receiving)
        assert len({extreme for each in out for extreme in (each.min(), each.max())}) == 1
        if is_cancelled:
            assert_same(await receiver.recv(), sent)
        await sending
        if not is_cancelled:
            break


async def test_a_sender_that_dies_while_out_is_being_filled(link):
    ep, child = await link.peer(stall_mid_message)
    out = np.zeros(CLOG, np.uint8)
    receiving = await start(ep.recv_into(out))
    await stalled(child)
    child.kill()
    with pytest.raises(msgxfer.BufferTorn) as torn:
        await receiving
    assert isinstance(torn.value, msgxfer.ConnectionLost)


@only("shm", "tcp")
@pytest.mark.asyncio_only
@pytest.mark.parametrize("has_next", [False, True])
async def test_a_message_that_is_withdrawn_from_out(pair, has_next):
    sender, receiver = pair
    out = np.zeros(CLOG // 3, np.uint8)
    receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(np.ones_like(out)))
    while not out[0]:
        await turns(1)
    assert await cancel(sending)
    await sender.send(None, "after")
    await receiver.recv("after")
    if has_next:
        await sender.send(pattern(out.size))
        assert_same(await receiving, pattern(out.size))
    else:
        with pytest.raises(msgxfer.BufferTorn):
            await cancel(receiving)


@dataclasses.dataclass
class Holder:
    value: object


def holders():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    array = np.zeros(2)
    stored = io.BytesIO()
    np.savez(stored, array)
    stored.seek(0)
    return [
        *(model.parameters(), model, Holder(array), deque([array]), {0: Holder([array])}),
        *(model.bias.untyped_storage(), np.zeros(1, "f8,f8")[0], Holder(mmap.mmap(-1, 8))),
        np.load(stored),
    ]


@only("shm")
async def test_any_writable_buffer_in_out_is_filled(pair):
    sender, receiver = pair
    out = {"ctypes": (ctypes.c_double * 2)(), "mmap": mmap.mmap(-1, 2), "x": np.zeros(1)}
    await sender.send({"ctypes": np.ones(2), "mmap": np.ones(2, np.uint8), "x": np.ones(1)})
    await receiver.recv_into(out)
    assert (list(out["ctypes"]), out["mmap"][:]) == ([1, 1], b"\1\1")


@only("shm")
async def test_nothing_in_out_that_holds_an_array_is_passed_over(pair):
    sender, receiver = pair
    await sender.send({"x": np.ones(2), "y": [np.ones(2)]})
    x = np.zeros(2)
    for holder in holders():
        with pytest.raises(msgxfer.BufferMismatch, match=r"out\['y'\]"):
            await receiver.recv_into({"x": x, "y": holder})
    assert not x.any()
    await receiver.recv_into({"x": x, "y": Holder("no array"), "step": np.int64(1), "f": print})
    assert x.all()


@only("shm")
async def test_a_state_dict_takes_no_key_that_it_lacks(pair):
    torch = pytest.importorskip("torch")
    sender, receiver = pair
    model = torch.nn.Linear(2, 2, bias=False)
    before = model.weight.clone()
    await sender.send({"weights": torch.nn.Linear(2, 2).state_dict(), "step": 1})
    with pytest.raises(msgxfer.BufferMismatch, match=r"out\['weights'\].*'bias'"):
        await receiver.recv_into({"weights": model.state_dict()})
    assert torch.equal(model.weight, before)
    got = await receiver.recv_into({"weights": torch.nn.Linear(2, 2).state_dict()})
    assert got["step"] == 1


@only("shm")
async def test_a_long_tuple_that_repeats_one_array(pair):
    out = [np.zeros(2) for _ in range(5000)]
    sending = asyncio.create_task(pair[0].send((np.ones(2),) * len(out)))
    got = await pair[1].recv_into(out)
    await sending
    assert type(got) is tuple and list(map(id, got)) == list(map(id, out))
    assert np.all(out)
