"""Views of exactly the same memory travel once, and arrive tied."""

import types

import numpy as np
import pytest
import torch

import msgxfer

from .support import assert_same, through_serialize, transfer

both_ways = pytest.mark.parametrize("carry", [transfer, through_serialize])


def make_model(seed, is_tied, width):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(50, width), torch.nn.Linear(width, 50, False))
    if is_tied:
        model[1].weight = model[0].weight
    return model


@both_ways
@pytest.mark.parametrize("width", [1, 1000])
def test_a_models_weights_arrive_tied(carry, width):
    model = make_model(0, True, width)
    sent = model.state_dict() | {"parameter": model[0].weight}
    assert [len(part) for part in msgxfer.serialize(sent)[1]] == [model[0].weight.nbytes]
    got = carry(sent)
    assert torch.equal(got["1.weight"], model[0].weight)
    assert len({tensor.data_ptr() for tensor in got.values()}) == 1


@pytest.mark.parametrize("width", [1, 1000])
@pytest.mark.parametrize("is_tied", [False, True])
def test_they_fill_a_model_that_is_tied_or_not(is_tied, width):
    source, model = make_model(0, True, width), make_model(1, is_tied, width)
    transfer(source.state_dict(), out=model.state_dict())
    assert all(torch.equal(layer.weight, source[0].weight) for layer in model)
    assert (model[0].weight.data_ptr() == model[1].weight.data_ptr()) == is_tied


@both_ways
def test_only_the_same_view_is_tied(carry):
    grid = np.arange(16).reshape(4, 4)

    def views():
        return [grid[:], grid.T, grid.ravel(), grid[:2], grid[::2], grid[::-1], grid.view("u8")]

    sent = views() + views()
    got = carry(sent)
    assert_same(got, sent)
    assert len(set(map(id, got))) == 7 and all(got[n] is got[n + 7] for n in range(7))
    assert type(carry([grid, torch.from_numpy(grid)])[1]) is torch.Tensor


@both_ways
def test_temporary_memory_at_one_address_is_not_tied(carry):
    sent = [torch.full((3,), complex(n, n)).conj() for n in range(50)]
    assert [each.tolist() for each in carry(sent)] == [each.tolist() for each in sent]


@pytest.mark.parametrize("array", [np.ones(3), np.ones(0), torch.ones(3)], ids=repr)
def test_an_array_is_one_object_in_and_around_a_pickle(array):
    holder = types.SimpleNamespace(array=array)
    before, inside, after = transfer([array, holder, array], allow_pickle=True)
    assert before is inside.array is after
