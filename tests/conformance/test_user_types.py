"""`register` and `move`, through a connection."""

import pickle

import numpy as np
import pytest

import msgxfer
from msgxfer.codec import registry
from tests.support.data import MiB, assert_same, pattern
from tests.support.tasks import cancel, start, turns


class Quantity(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


def make_quantity(state):
    values, unit = state
    if unit == "cubits":
        raise ValueError("unknown unit")
    quantity = values.view(Quantity)
    quantity.unit = unit
    return quantity


msgxfer.register(
    Quantity,
    name="conformance.Quantity",
    encode=lambda quantity: (np.asarray(quantity), quantity.unit),
    decode=make_quantity,
)


async def send_quantities(ep, parent):
    lengths = make_quantity((np.arange(6.0), "m"))
    for message in [lengths, lengths[::2], [lengths, lengths[1:]]]:
        await ep.send(message)


async def test_a_registered_subclass_keeps_its_attributes_between_processes(link):
    ep, _ = await link.peer(send_quantities)
    whole, sliced, both = [message async for message in ep]
    for got, view in zip([whole, sliced, *both], np.s_[:, ::2, :, 1:], strict=True):
        assert_same(got, np.arange(6.0)[view].view(Quantity))
        assert got.unit == "m"


async def test_a_decoder_that_raises_consumes_only_its_own_message(pair):
    sender, receiver = pair
    quantity = np.arange(3).view(Quantity)
    quantity.unit = "cubits"
    for stage in range(5):
        # A receive that is cancelled as the message lands must not swallow the error.
        receiving = await start(receiver.recv_any())
        await sender.send(quantity, ("t", 1))
        await sender.send("next", ("t", 1))
        await turns(stage)
        with pytest.raises(msgxfer.SerializationError, match="unknown unit") as caught:
            await cancel(receiving)
            await receiver.recv_any()
        assert caught.value.tag == ("t", 1)
        assert await receiver.recv(("t", 1)) == "next"


async def add_one_and_move_on(ep, parent):
    async for message in ep:
        message["array"] += 1
        await ep.send(message, move=True)


async def test_an_ordinary_array_can_be_moved_and_moved_on(link):
    ep, _ = await link.peer(add_one_and_move_on)
    for size in [8, 3 * MiB]:
        await ep.send({"array": pattern(size)}, move=True)
        assert_same(await ep.recv(), {"array": pattern(size) + 1})


class Late:
    def __init__(self, array):
        self.array = array


async def send_late(ep, parent, size):
    msgxfer.register(Late, name=f"late {size}", encode=lambda late: late.array, decode=Late)
    await ep.send({"late": Late(pattern(size)), "plain": pattern(size)[::-1]}, "tag")


@pytest.mark.parametrize("size", [8, 3 * MiB])
async def test_a_type_that_is_registered_a_moment_too_late(link, size, monkeypatch):
    monkeypatch.delitem(registry.BY_NAME, f"late {size}", raising=False)
    ep, _ = await link.peer(send_late, size)
    with pytest.raises(msgxfer.SerializationError, match="no type is registered") as caught:
        await ep.recv("tag")
    fresh = type("Late", (Late,), {})
    msgxfer.register(fresh, name=f"late {size}", encode=lambda late: late.array, decode=fresh)
    got = msgxfer.deserialize(*pickle.loads(pickle.dumps(caught.value)).serialized)
    assert_same([got["late"].array, got["plain"]], [pattern(size), pattern(size)[::-1]])
