"""`recv_into` with dicts, lists and tuples, and arrays that are tied."""

import asyncio
import re
from collections import defaultdict

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.memory import PeakMemory
from tests.support.tasks import cancel, stages, start, turns

sizes = pytest.mark.parametrize("size", [24, 5 * KiB, 2 * MiB])


@pytest.fixture(params=["waiting", "late"])
def deliver(request, pair):
    async def deliver(message, receive):
        if request.param == "waiting":
            receiving = await start(receive(pair[1]))
            return (await asyncio.gather(pair[0].send(message), receiving))[1]
        await pair[0].send(message)
        while not pair[1].pending():
            await asyncio.sleep(0.001)
        return await receive(pair[1])

    return deliver


@sizes
async def test_each_array_is_filled_and_the_rest_arrives(deliver, size):
    def grid(seed):
        return pattern(size, seed).reshape(8, -1)

    sent = {"a": [grid(1), (grid(2).T, "x")], (1, 2): {3: grid(3)}, "b": bytearray(pattern(size))}
    sent |= {"empty": np.ones(0), "extra": grid(4), "text": "é" * 2000, "step": 7}
    wide = np.zeros((8, size // 4), np.uint8)
    out = {(1, 2): {3: np.zeros((8, size // 8), np.uint8, "F")}, "b": bytearray(size), "step": 0}
    out |= {"a": (wide[:, ::2], [wide[:, 1::2].T]), "empty": np.ones(0)}
    got = await deliver(sent, lambda ep: ep.recv_into(out))
    assert_same(got, sent)
    assert got["a"][0] is out["a"][0] and got["a"][1][0] is out["a"][1][0]
    assert got[1, 2][3] is out[1, 2][3] and got["b"] is out["b"] and out["step"] == 0


async def test_numpys_keys_and_defaultdicts_are_paths_too(deliver):
    sent = defaultdict(list, {np.int64(1): np.ones(2), np.str_("a"): np.ones(2)})
    out = {1: np.zeros(2), "a": np.zeros(2)}
    got = await deliver(sent, lambda ep: ep.recv_into(out))
    assert_same(got, sent)
    assert got[1] is out[1] and got["a"] is out["a"]


async def test_a_path_that_doesnt_fit_is_named_before_anything_is_written(deliver, pair):
    sent = {"first": np.ones(3), "layers": [{"w": np.ones((2, 2))}], "name": "x"}
    first = np.zeros(3)
    cases = [
        (
            {"layers": [{"w": np.ones(4)}]},
            "out['layers'][0]['w']: the message has an array of shape",
        ),
        ({"layers": [{"w": np.ones((2, 2), "f4")}]}, "dtype float32"),
        ({"layers": [{}, {"w": first}]}, "out['layers'][1]['w']: the message has nothing there"),
        ({"module.first": first}, "the first keys of message are ['first', 'layers', 'name']"),
        ({"name": first}, "out['name']: the message has no plain array there"),
        ({"x": np.frombuffer(bytes(8))}, "out['x']: it is read-only"),
    ]
    for rest, words in cases:
        with pytest.raises(msgxfer.BufferMismatch, match=re.escape(words)):
            await deliver(sent, lambda ep, rest=rest: ep.recv_into({"first": first} | rest))
        assert not first.any()
        assert_same(await pair[1].recv(), sent)
    with pytest.raises(msgxfer.BufferMismatch, match="one array or bytes, but out is a list"):
        await deliver(first, lambda ep: ep.recv_into([first]))


@sizes
@pytest.mark.parametrize("step", [1, 2])
async def test_tied_arrays_travel_once_and_arrive_tied(deliver, pair, size, step):
    memory = pattern(size * step)
    sent = [memory[::step] for _ in range(12)] + [memory[::step].view(np.int8)]
    got = await deliver(sent, lambda ep: ep.recv())
    assert pair[0].stats.bytes_sent == 2 * size
    assert_same(got, sent)
    assert all(each is got[0] for each in got[:-1]) and not np.shares_memory(got[0], got[-1])
    assert size < 4 * KiB or all(each.ctypes.data % 64 == 0 for each in got)


@sizes
@pytest.mark.parametrize("sent_as", ["one object", "views", "copies"])
@pytest.mark.parametrize("filled", ["views", "copies", "only the second"])
async def test_any_ties_in_the_message_meet_any_in_out(deliver, size, sent_as, filled):
    data, place = pattern(size), np.zeros(size, np.uint8)
    sent = data, {"one object": data, "views": data[:], "copies": data.copy()}[sent_as]
    out = {"views": [place, place[:]], "copies": [place, place + 0]}.get(filled, [None, place])
    got = await deliver(sent, lambda ep: ep.recv_into(out))
    assert_same(got, (data, data))
    assert got[1] is out[1]
    assert not np.shares_memory(got[0], place) if out[0] is None else got[0] is out[0]


@pytest.mark.parametrize("is_tied", [False, True])
async def test_a_cancelled_receive_lets_go_of_out_and_loses_nothing(pair, is_tied):
    sender, receiver = pair
    sent = {name: pattern(3 * MiB, seed) for seed, name in enumerate("abc")}
    sent["twin"] = sent["a"][:]
    for stage in stages():
        out = {name: np.zeros(3 * MiB, np.uint8) for name in sent}
        out["b"] = out["a"][:] if is_tied else out["b"]
        receiving = await start(receiver.recv_into(out))
        sending = asyncio.create_task(sender.send(sent))
        await turns(stage)
        if not await cancel(receiving):
            break
        for array in out.values():
            array[:] = 0
        assert_same(await receiver.recv(), sent)
        await sending
        assert not any(array.any() for array in out.values())
    await sending


async def load_in_place(ep, parent):
    out = [np.ones(MiB, np.uint8) for _ in range(CLOG * 2 // MiB)]
    peak = PeakMemory()
    receiving = await start(ep.recv_into(out))
    parent.tell()
    await receiving
    growth = peak.growth
    assert_same(out, np.split(pattern(CLOG * 2), len(out)))
    return growth


@only("shm", "tcp")
async def test_no_second_copy_is_held(link):
    ep, child = await link.peer(load_in_place)
    await child.hear()
    await ep.send(np.split(pattern(CLOG * 2), CLOG * 2 // MiB))
    assert await child.hear() < 16 * MiB


@only("shm", "ucx")
async def test_a_real_model_gives_the_senders_outputs(deliver, pair):
    torch = pytest.importorskip("torch")

    def make_model(seed):
        torch.manual_seed(seed)
        nn = torch.nn
        layers = nn.Embedding(5000, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 5000)
        layers[-1].weight = layers[0].weight
        return nn.Sequential(*layers)

    trainer, worker, ids = make_model(0), make_model(1), torch.arange(4)
    trainer(ids)
    loss = worker(ids).sum()
    got = await deliver(trainer.state_dict(), lambda ep: ep.recv_into(worker.state_dict()))
    assert torch.equal(worker.eval()(ids), trainer.eval()(ids))
    assert got["0.weight"].data_ptr() == worker[0].weight.data_ptr() and got._metadata
    assert pair[0].stats.bytes_sent < 1.1 * trainer[0].weight.nbytes
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@only("shm")
async def test_tensors_move(pair):
    torch = pytest.importorskip("torch")
    sender, receiver = pair
    whole = msgxfer.shared_empty((100, 1000), torch.bfloat16).fill_(1)
    await sender.send({"rows": whole[:50], "column": whole[50:, 7]}, move=True)
    got = await receiver.recv()
    assert sender.stats.bytes_by_channel["moved"] == 2 * (50 * 1000 + 50)
    got["rows"] += 1
    assert got["rows"].dtype == torch.bfloat16 and whole.sum(1).tolist()[49:51] == [2000, 1000]
    await receiver.send(got["rows"], move=True)
    assert (await sender.recv()).data_ptr() == whole.data_ptr()
