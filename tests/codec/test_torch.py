"""PyTorch tensors on the CPU."""

import warnings

import numpy as np
import pytest

from msgxfer.arrays.torch import TensorType
from msgxfer.errors import BufferMismatch, SerializationError
from tests.support import frames

from .support import through_serialize, transfer

torch = pytest.importorskip("torch")

DTYPES = "bool uint8 int8 int16 uint16 int32 int64 float16 float32 float64 complex64 complex128"
EXTENSIONS = "bfloat16 float8_e4m3fn float8_e5m2"


def assert_same_tensor(got, sent):
    assert type(got) is torch.Tensor and not got.requires_grad
    assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())


@pytest.mark.parametrize("name", f"{DTYPES} {EXTENSIONS}".split())
def test_dtypes_and_layouts(name):
    whole = torch.arange(12.0).reshape(3, 4).to(getattr(torch, name))
    for sent in (whole, whole.T, whole[1:, ::2], whole[1, 1], whole[:0], whole[0].expand(2, 4)):
        assert_same_tensor(transfer(sent), sent)
        assert_same_tensor(transfer([sent])[0], sent)
        assert_same_tensor(through_serialize(sent), sent)


def test_a_large_tensor_is_not_copied_and_arrives_aligned():
    sent = torch.rand(100_000).bfloat16()
    _, (part,), _ = frames.encode(sent, False)
    assert np.asarray(part).ctypes.data == sent.data_ptr()
    got = transfer(sent)
    assert got.data_ptr() % 64 == 0 and torch.equal(got.add_(0), sent)


def test_autograd_and_lazy_views_do_not_travel():
    parameter = torch.nn.Parameter(torch.ones(3))
    conjugate = torch.tensor([1 + 2j]).conj()
    for sent in (parameter, parameter * 2, conjugate, conjugate.imag):
        assert_same_tensor(transfer(sent), sent)


def test_a_tensor_that_occurs_twice_arrives_as_one():
    first, second = transfer([torch.ones(2)] * 2)
    assert first is second


def test_a_state_dict_loads():
    def model():
        layers = torch.nn.Conv2d(3, 64, 5), torch.nn.BatchNorm2d(64), torch.nn.Linear(4, 2)
        return torch.nn.Sequential(*layers)

    source, copy, batch = model(), model(), torch.rand(2, 3, 8, 8)
    optimizer = torch.optim.Adam(source.parameters())
    source(batch).sum().backward()
    optimizer.step()
    state, optimizer_state = transfer((source.state_dict(), optimizer.state_dict()))
    assert state._metadata == source.state_dict()._metadata
    copy.load_state_dict(state)
    torch.optim.Adam(copy.parameters()).load_state_dict(optimizer_state)
    assert torch.equal(copy.eval()(batch), source.eval()(batch))


def test_tensors_that_are_more_than_their_memory_are_refused():
    with warnings.catch_warnings(action="ignore"):
        tensors = [
            torch.eye(2).to_sparse(),
            torch.empty(2, device="meta"),
            torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {})),
            torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        ]
    for tensor in tensors:
        with pytest.raises(SerializationError, match=r"message\[0\]"):
            frames.encode([tensor], False)


def test_receiving_into_a_tensor():
    grid = torch.zeros(4, 3, dtype=torch.bfloat16)
    column = grid[:, 1]
    assert transfer(torch.ones(4).bfloat16(), out=column) is column
    assert grid.sum(0).tolist() == [0, 4, 0]
    with pytest.raises(BufferMismatch, match=r"int16.*bfloat16"):
        transfer(torch.ones(4, dtype=torch.int16), out=column)
    with pytest.raises(BufferMismatch, match="overlap"):
        frames.make_target(torch.zeros(1).expand(3), None)
    with pytest.raises(BufferMismatch, match=r"conjugated.*Pass a"):
        frames.make_target(torch.tensor([1j]).conj(), None)


def test_receiving_across_libraries():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert transfer(np.ones(2, "f4"), out=torch.nn.Parameter(torch.zeros(2))).tolist() == [1, 1]
    assert transfer(torch.ones(2).bfloat16(), out=np.zeros(2, bfloat16)).tolist() == [1, 1]


def test_the_plan_describes_a_tensor():
    plan = frames.read_plan(frames.serialize(torch.ones(2, 3).bfloat16())[0])
    assert plan.describe() == ((2, 3), torch.bfloat16, "cpu")


@pytest.mark.parametrize("length", [0, 1, 5000, 100_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sending_and_receiving_leave_a_tensor_resizable(length, dtype):
    sent, out = torch.ones(length, dtype=dtype), torch.zeros(length, dtype=dtype)
    received = [transfer(sent), transfer({"w": sent})["w"], transfer(sent, out=out)]
    received += [transfer(sent.expand(2, length))[1], through_serialize(sent.clone())]
    for tensor in [*received, sent]:
        assert_same_tensor(tensor, sent)
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::2]])
def test_autograd_notices_that_a_saved_tensor_was_received_into(view):
    weights = torch.ones(6, requires_grad=True)
    loss = (weights * weights).sum()
    out = weights.detach()[view]
    transfer(torch.full(out.shape, 5.0), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_is_not_alarmed_by_a_send_or_a_mismatch():
    weights = torch.ones(3, requires_grad=True)
    loss = (weights * weights).sum()
    transfer(weights)
    with pytest.raises(BufferMismatch):
        transfer(torch.ones(4), out=weights)
    loss.backward()
    assert weights.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_whose_storage_was_freed_is_neither_read_nor_written(offset):
    freed = torch.ones(3)[offset:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(SerializationError, match=r"message\[0\].*freed"):
        frames.encode([freed], False)
    with pytest.raises(BufferMismatch, match="freed"):
        frames.make_target(freed, None)


def test_the_frames_of_serialize_outlive_a_resize():
    small, large = torch.ones(100), torch.ones(5000)
    header, buffers = frames.serialize([small, large])
    small.resize_(100_000).zero_()
    large.untyped_storage().resize_(0)
    torch.zeros(5000)  # It would get the freed memory.
    reusers = [torch.zeros(100) for _ in range(500)]
    assert [each.sum() for each in frames.deserialize(header, buffers)] == [100, 5000]
    assert not any(each.any() for each in reusers)


def test_an_out_that_is_resized_while_its_receive_waits_is_not_written():
    out = torch.zeros(1000)
    target = frames.make_target(out, None)
    out.resize_(100_000)
    with pytest.raises(BufferMismatch, match="resized"):
        frames.read_plan(frames.serialize(torch.ones(1000))[0]).new_sink(target)


def test_too_many_dimensions_are_the_senders_fault():
    with pytest.raises(SerializationError, match="dimensions"):
        frames.encode(torch.ones([1] * 65), False)


@pytest.mark.parametrize("has_private_allocator", [True, False])
def test_new_tensors_ignore_torchs_defaults(monkeypatch, has_private_allocator):
    if not has_private_allocator:
        monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cpu")
    with torch.device("meta"):
        made = TensorType(torch, torch.int16).empty((3, 4), True)
    assert made.is_cpu and (made.dtype, made.shape, made.stride()) == (torch.int16, (3, 4), (1, 3))


def test_a_view_of_a_tensor_that_has_no_memory_is_refused():
    x = torch.ones(4, requires_grad=True)
    [zeros] = torch.autograd.grad(torch.sgn(x).sum(), x)
    for call in (transfer, through_serialize):
        with pytest.raises(SerializationError, match="memory can't be reached"):
            call(zeros[1:])
