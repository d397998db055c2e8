"""PyTorch's tensors on a queue, and a real DataLoader."""

import collections
import multiprocessing.resource_sharer
import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import msgxfer.multiprocessing as mp
from tests.multiprocessing.support import finished, held_by
from tests.support.data import KiB, MiB

Pair = collections.namedtuple("Pair", "left right")


def through(item):
    queue = mp.Queue()
    queue.put(item)
    assert held_by(queue._reader) < 256 * KiB
    return queue.get()


def labelled(tensor):
    tensor.unit = "m"
    return tensor


VIEWS = {
    "crop": lambda big: big[5:9, 7:11],
    "transposed crop": lambda big: big[5:9, 7:12].T,
    "row": lambda big: big[7],
    "one item": lambda big: big[3, 4],
    "column": lambda big: big[:9, 3:4].T,
    "permuted": lambda big: big.view(20, 100, 2000)[:3, :4, :10:2].permute(2, 0, 1),
    "empty": lambda big: big[:0, ::2],
    "broadcast": lambda big: big[:4, 9].expand(10**6, 4),
    "windows": lambda big: big[0].unfold(0, 1000, 1),
    "conjugate": lambda big: torch.view_as_complex(big.view(-1, 2))[:6:2].conj(),
    "with a gradient": lambda big: big[5:9, 7:11].requires_grad_(),
    "with an attribute": lambda big: labelled(big[5:9, 7:11]),
    "parameter": lambda big: torch.nn.Parameter(big[5:9, 7:11]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_travels_without_the_rest_of_its_storage(view):
    sent = VIEWS[view](torch.arange(2000 * 2000.0).reshape(2000, 2000))
    got, again = through([sent, sent])
    assert got is again and torch.equal(got, sent) and not (sent.is_shared() or got.is_shared())
    assert (type(got), got.requires_grad, vars(got)) == (type(sent), sent.requires_grad, vars(sent))
    assert got.untyped_storage().nbytes() <= min(sent.nbytes, 8000) and got._base is None


def test_a_forked_child_puts_a_view_without_torchs_threads(context, start):
    queue, big = context.Queue(), torch.rand(2000, 2000) + 1  # That has started them.
    assert finished(start(queue.put, big[:, ::2]))
    assert torch.equal(queue.get(), big[:, ::2])


def test_a_memory_format_is_kept():
    sent = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    got = through(sent)
    assert torch.equal(got, sent) and got.stride() == sent.stride()


class Subclass(torch.Tensor):
    pass


def unusual_tensors():
    return [
        torch.eye(2).to_sparse(),
        torch.ones(2).as_subclass(Subclass),
        torch.ones(2).share_memory_(),
    ]


def put_unusual_tensors(queue):
    queue.put([*unusual_tensors(), torch.empty(3, device="meta")])


@pytest.mark.filterwarnings("ignore:.*[Ss]parse invariant")
def test_tensors_outlive_their_sender(context, start):
    queue = context.Queue()
    assert finished(start(put_unusual_tensors, queue))
    *tensors, meta = queue.get()
    for got, sent in zip(tensors, unusual_tensors(), strict=True):
        assert (type(got), got.layout) == (type(sent), sent.layout)
        assert torch.equal(got.to_dense(), sent.to_dense())
    assert meta.is_meta


def test_large_shared_tensors_say_that_their_sender_is_gone(context, start):
    queue = context.Queue()
    tensors = [torch.empty(10 * MiB, dtype=torch.uint8).share_memory_() for _ in range(2)]
    assert finished(start(queue.put, tensors))
    with pytest.raises(OSError) as caught:
        queue.get()
    assert "tensor.clone()" in caught.value.__notes__[0]


def add_one(model):
    model.bias.data += 1


@pytest.mark.keeps_descriptors
def test_a_model_in_shared_memory_stays_shared(context):
    model = torch.nn.Linear(2, 2).share_memory()
    expected = model.bias.detach() + 1
    with context.Pool(1) as pool:
        pool.apply(add_one, (model,))
    multiprocessing.resource_sharer.stop()
    assert torch.equal(model.bias, expected)


class Samples:
    def __init__(self, trouble=None):
        self._trouble = trouble

    def __len__(self):
        return 22

    def __getitem__(self, index):
        if index == 9 and self._trouble == "raise":
            raise KeyError("sample nine")
        if index == 9 and self._trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        image = torch.full((3, 64, 64), index, dtype=torch.bfloat16)
        rest = Pair(np.arange(3) + index, [index, index / 2, f"#{index}", torch.tensor(index)])
        return {"image": image, "wide": np.full(9000, index), "rest": rest}


def assert_same_batch(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor):
        assert got.dtype == expected.dtype and torch.equal(got, expected) and not got.is_shared()
    elif isinstance(got, dict):
        assert_same_batch(list(got.items()), list(expected.items()))
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same_batch(*pair)
    else:
        assert got == expected


def loader_of(samples, context, **options):
    return DataLoader(samples, 4, num_workers=2, multiprocessing_context=context, **options)


loads = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@loads
@pytest.mark.parametrize(
    ("context", "collate"),
    [("fork", default_collate), ("fork", mp.collate), ("spawn", mp.collate)],
    indirect=["context"],
)
def test_a_loader_with_persistent_workers_and_an_early_exit(context, collate):
    loader = loader_of(Samples(), context, collate_fn=collate, persistent_workers=True)
    expected = list(DataLoader(Samples(), 4))
    assert_same_batch(next(iter(loader)), expected[0])
    for _ in range(2):
        assert_same_batch(list(loader), expected)


@loads
def test_leaving_a_loader_early_ends_its_workers(context):
    batches = iter(loader_of(Samples(), context))
    next(batches)
    workers = batches._workers
    del batches
    assert [each.exitcode for each in workers] == [0, 0]


@loads
@pytest.mark.parametrize(
    ("trouble", "error", "text"),
    [("raise", KeyError, "sample nine"), ("die", RuntimeError, "DataLoader worker")],
)
def test_a_workers_trouble_reaches_the_loop(context, trouble, error, text):
    with pytest.raises(error, match=text):
        list(loader_of(Samples(trouble), context, collate_fn=mp.collate))


def collate_twice(batch):
    first, second = mp.collate(batch), mp.collate(batch[::-1])
    return first["wide"].is_shared(), first, second


@loads
def test_collate_shares_no_memory_and_reuses_none_that_is_in_use(context):
    is_shared, first, second = next(iter(loader_of(Samples(), context, collate_fn=collate_twice)))
    samples = [Samples()[index] for index in range(4)]
    assert not is_shared
    assert_same_batch([first, second], [default_collate(samples), mp.collate(samples[::-1])])
