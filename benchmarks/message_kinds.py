"""Typical messages. Each maker gives other values for each index, and the same in any process."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import msgxfer

Maker = Callable[[int], Any]


@msgxfer.register
@dataclass
class Request:
    name: str
    tokens: list[int]
    embedding: Any


def _floats(index: int, length: int) -> Any:
    return np.random.default_rng([index, length]).random(length, np.float32)


def short_bytes(index: int) -> bytes:
    return np.random.default_rng(index).bytes(64)


def scalars(index: int) -> dict[str, Any]:
    return {"step": 37 * index, "loss": 1 / (index + 1), "done": index % 2 == 0, "id": f"r{index}"}


def frame(index: int) -> dict[str, Any]:
    return {"frame": _floats(index, 64), "t": index / 30}


def environment_step(index: int) -> tuple[Any, ...]:
    info = {"steps": index, "x": index / 7}
    return _floats(index, 17), np.float64(index / 3), index % 2 == 0, index % 3 == 0, info


def ragged_arrays(index: int) -> dict[str, Any]:
    """No array has the length that it had in any of the 210 messages before."""
    ids, scores, mask = (1 + stride * (index + 1) % 211 for stride in (37, 59, 101))
    return {
        "ids": np.arange(index, index + ids),
        "scores": _floats(index, scores),
        "mask": _floats(index, mask) < 0.5,
    }


def request(index: int) -> Request:
    tokens = np.random.default_rng(index).integers(0, 50_000, 32).tolist()
    return Request(f"request-{index}", tokens, _floats(index, 64))


@functools.cache
def _request_classes() -> dict[str, Any]:
    """Made on demand, so that the other figures are taken without these libraries."""
    import attrs
    import pydantic

    @attrs.define
    class AttrsRequest:
        name: str
        tokens: list[int]
        embedding: Any

    class ModelRequest(pydantic.BaseModel):
        name: str
        tokens: list[int]
        embedding: Any

    return {
        "attrs": msgxfer.register(AttrsRequest, name="AttrsRequest"),
        "pydantic": msgxfer.register(ModelRequest, name="ModelRequest"),
    }


def attrs_request(index: int) -> Any:
    return _request_classes()["attrs"](**vars(request(index)))


def model_request(index: int) -> Any:
    return _request_classes()["pydantic"](**vars(request(index)))


def small_tuples(index: int) -> list[tuple[int, float, str]]:
    return [(n, n / 7, f"k{n}") for n in range(1000 * index, 1000 * (index + 1))]


def small_array(index: int) -> Any:
    return _floats(index, 64)


def unpickled_array(index: int) -> Any:
    """Its dtype is equal to NumPy's own float32, but is another object."""
    return pickle.loads(pickle.dumps(small_array(index)))


def small_tensor(index: int) -> Any:
    import torch

    return torch.tensor(small_array(index))  # A copy, so that the memory is PyTorch's own.


def two_tensors(index: int) -> dict[str, Any]:
    return {"x": small_tensor(2 * index), "y": small_tensor(2 * index + 1)}
