"""Arrays that `out` holds other than as its items."""

import types
import weakref
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest

from msgxfer import BufferMismatch

from .support import transfer


def subclass(base, **body):
    return type("Batch", (base,), body)


@pytest.mark.parametrize(
    "cls",
    [
        *(subclass(base) for base in (dict, list, tuple, namedtuple("Empty", []), UserDict)),
        subclass(dict, __slots__=("extra",)),
        OrderedDict,
    ],
)
def test_an_array_in_a_containers_attribute(cls):
    x, holder = np.zeros(2), cls()
    holder.extra = [np.zeros(2)]
    with pytest.raises(BufferMismatch, match=r"out\['y'\].*attributes"):
        transfer({"x": np.ones(2), "y": {}}, out={"x": x, "y": holder})
    holder.extra = ["no array", x]
    transfer({"x": np.ones(2), "y": {}}, out={"y": holder, "x": x})
    assert x.all()


def test_an_array_in_a_key():
    torch = pytest.importorskip("torch")
    with pytest.raises(BufferMismatch, match="keys"):
        transfer({"x": np.ones(2)}, out={"x": np.zeros(2), torch.zeros(2): 1})


def test_containers_whose_attributes_hold_only_their_items():
    arrays = {index: np.zeros(1) for index in range(10_100)}
    mirrored = subclass(dict)(arrays)
    mirrored.__dict__ = mirrored
    for out in mirrored, UserDict(arrays), subclass(dict, __array__=None)(arrays):
        arrays[7][0] = 0
        transfer({index: np.ones(1) for index in arrays}, out=out)
        assert arrays[7][0] == 1


def test_weak_references_and_proxies():
    class Impostor:
        __class__ = np.ndarray

    array, batch = np.zeros(2), subclass(dict)(x=np.zeros(2))
    proxies = [weakref.proxy(array), weakref.proxy(batch), weakref.proxy(np.zeros(2))]
    for each in *proxies, weakref.ref(array), Impostor():
        with pytest.raises(BufferMismatch):
            transfer(np.ones(2), out=each)
        for holder in each, types.SimpleNamespace(held=each), UserDict(held=each):
            with pytest.raises(BufferMismatch, match=r"out\['y'\]"):
                transfer({"x": np.ones(2), "y": np.ones(2)}, out={"x": np.zeros(2), "y": holder})


def test_an_ordered_dict_may_take_part_of_a_state_dict():
    torch = pytest.importorskip("torch")
    sent, out = torch.nn.Linear(2, 2).state_dict(), OrderedDict(bias=torch.zeros(2))
    transfer(sent, out=out)
    assert torch.equal(out["bias"], sent["bias"])
