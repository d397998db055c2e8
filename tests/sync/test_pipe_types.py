"""Whatever pickle can carry arrives through a Pipe as pickle would give it."""

import array
import collections
import dataclasses
import datetime
import enum
import fractions
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch

import msgxfer
from msgxfer import sync
from tests.support.data import assert_same

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED")


@dataclasses.dataclass
class Batch:
    inputs: object
    labels: object


@dataclasses.dataclass
class Registered:
    value: int


msgxfer.register(Registered, name="tests.sync.Registered", encode=vars, decode=dict)


def through(message):
    a, b = sync.Pipe()
    with a, b:
        a.send(message)
        a.close()
        return b.recv()


VALUES = [
    *[None, 2**100, -0.0, 1j, "\udc80", b"", bytearray(3), {1}, frozenset("a"), range(3), len],
    *[Point(1, 2), Colour.RED, Batch(1, 2), Registered(1), fractions.Fraction(1, 3), int],
    *[array.array("h", [1, 2]), collections.defaultdict(list, a=[1]), collections.deque([1])],
    *[datetime.datetime(2000, 1, 1), {(1, 2): 3}, np.float32(1), np.str_("a"), np.dtype("f4")],
    *[np.arange(6).reshape(2, 3).T, np.array([None, Point(1, 2)], object), np.array(["a", "bc"])],
    *[np.arange(3).astype(">i4"), np.ma.array([1, 2], mask=[0, 1]), np.arange(9)[::2]],
    *[np.arange(3).astype("M8[s]"), np.zeros(2, "i1, f8"), np.zeros(2, "i1, >f8"), np.array(5)],
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_alone_and_inside_others(value):
    for message in (value, {"in": [value, np.ones(2)]}):
        assert_same(through(message), pickle.loads(pickle.dumps(message)))


def test_what_the_codec_would_convert_keeps_its_type(tmp_path):
    assert type(through(np.memmap(tmp_path / "file", np.uint8, "w+", shape=3))) is np.memmap
    frame = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]})
    assert through(frame).equals(frame)
    assert through(KeyError("a")).args == ("a",)


def test_identity_cycles_and_depth_are_kept():
    shared, values = [1], np.ones(3)
    first, second = through((shared, shared))
    assert first is second
    batch, again = through([Batch(values, values), values])
    assert batch.inputs is batch.labels is again
    cycle = {"list": shared}
    shared.append(cycle)
    got = through(cycle)
    assert got["list"][1] is got
    deep = doubled = ()
    for _ in range(200):
        deep, doubled = (deep,), (doubled, doubled)
    assert through(deep) == deep
    got = through(doubled)
    assert got[0] is got[1]


@pytest.mark.parametrize("whole", [np.arange(6.0), np.arange(90_000.0), torch.arange(90_000.0)])
@pytest.mark.parametrize("step", [1, 2])
def test_equal_views_arrive_as_separate_copies(whole, step):
    views = [whole[::step], whole[::step]]
    for first, second in (
        through(views),
        through(Batch(views, 0)).inputs,
        through([{1}, *views])[1:],
    ):
        first += 1
        assert (second == views[0]).all() and (first == views[0] + 1).all()


def test_what_repeats_travels_once():
    for message in (["x" * 1000] * 100_000, ["x" * 1000] * 900, [(1.5, 2.5)] * 2):
        a, b = sync.Pipe(max_message_size=len(pickle.dumps(message)))
        a.send(message)
        got = b.recv()
        assert got == message and got[0] is got[-1]


def test_many_arrays_in_a_pickle_each_arrive_in_their_place():
    large = np.arange(100_000.0)
    message = Batch(
        {1}, [np.arange(3), large, pickle.PickleBuffer(b"raw"), large[:], torch.ones(2)]
    )
    first, second, raw, third, tensor = through(message).labels
    assert_same([first, second, third], [np.arange(3), large, large])
    assert bytes(raw) == b"raw" and torch.equal(tensor, torch.ones(2))
    assert not np.shares_memory(second, third) and not np.shares_memory(*through([large, large[:]]))


@pytest.mark.parametrize("value", [np.ones(2), np.float32(1), torch.ones(2), Batch(1, 2)])
def test_a_reducer_of_multiprocessings_is_used(value, monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, type(value), lambda _: (str, ("reduced",)))
    assert [through(value), *through([value]), *through({1: value}).values()] == ["reduced"] * 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Forgetful:
    value: object

    def __getstate__(self):
        return {"value": "forgotten"}


@dataclasses.dataclass
class Heir(Forgetful):
    pass


@dataclasses.dataclass
class Listed(list):
    value: object


@pytest.mark.parametrize("cls", [Frozen, Slotted, Forgetful, Heir, Listed, Registered])
def test_a_dataclass_arrives_as_its_own_pickling_has_it(cls):
    sent = cls([1, "two"])
    if cls is Listed:
        sent.append("item")
    got, expected = through(sent), pickle.loads(pickle.dumps(sent))
    assert (type(got), got.value) == (cls, expected.value)
    assert cls is not Listed or list(got) == ["item"]


def test_a_dataclass_that_pickle_cant_find_is_refused():
    with pytest.raises(pickle.PicklingError):
        through(dataclasses.make_dataclass("Batch", ["x"], namespace={"__module__": __name__})(1))


def test_a_read_only_array_arrives_writable():
    values = np.frombuffer(bytes(8), np.uint8)
    assert through(values).flags.writeable and through(Batch(values, 0)).inputs.flags.writeable


def test_tensors_are_copied_with_what_pickle_keeps():
    labelled = torch.ones(2)
    labelled.unit = "m"
    tensors = [torch.arange(6).reshape(2, 3)[:, 1], torch.ones(2, dtype=torch.bfloat16), labelled]
    tensors += [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))]
    for sent in tensors:
        for got in (through(sent), through(Batch(sent, 0)).inputs):
            assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
            assert got.dtype == sent.dtype and torch.equal(got, sent) and vars(got) == vars(sent)
            assert not sent.is_shared() and not got.is_shared()
    model = torch.nn.Linear(3, 2)
    assert torch.equal(through(model)(torch.ones(3)), model(torch.ones(3)))


@pytest.mark.filterwarnings("ignore:.*[Ss]parse invariant")
def test_a_sparse_tensor():
    assert torch.equal(through(torch.eye(2).to_sparse()).to_dense(), torch.eye(2))


@pytest.mark.keeps_descriptors
def test_a_tensor_in_shared_memory_stays_shared():
    sent = torch.zeros(3).share_memory_()
    through({"weights": sent})["weights"] += 1
    assert sent.tolist() == [1, 1, 1]
