"""A 320 MiB model into place, beside one array of that size and torch.distributed's gloo."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .contenders import Link, ours
from .memory import PeakMemory
from .processes import Side, run_pair
from .report import Row
from .settings import Settings

TENSORS = 100
ITEMS = 320 * 2**20 // 4 // TENSORS
PUSHES = 7


def _model() -> dict[str, Any]:
    import torch

    return {f"layers.{n}.weight": torch.rand(ITEMS) for n in range(TENSORS)}


def _array() -> Any:
    import torch

    return torch.rand(TENSORS * ITEMS)


def _tensors(weights: Any) -> list[Any]:
    return list(weights.values()) if isinstance(weights, dict) else [weights]


def _train(weights: Any, step: int) -> None:
    for tensor in _tensors(weights):
        tensor[::4096] = step


def _check(weights: Any, step: int) -> None:
    if not all((tensor[::4096] == step).all() for tensor in _tensors(weights)):
        raise AssertionError("what arrived differs from what was sent")


async def _load(link: Link, make: Callable[[], Any]) -> float:
    weights = make()
    _train(weights, -1)
    _check(weights, -1)
    peak = PeakMemory()
    for step in range(PUSHES):
        await link.send("ready")
        await link.recv_into(weights)
        await link.send("loaded")
        _check(weights, step)
    return peak.growth() / 2**20


async def _push(link: Link, make: Callable[[], Any]) -> list[float]:
    weights, times = make(), []
    _train(weights, -1)
    peak = PeakMemory()
    for step in range(PUSHES):
        _train(weights, step)
        await link.recv()
        began = time.perf_counter()
        await link.send(weights)
        await link.recv()
        times.append(time.perf_counter() - began)
    return [1000 * np.median(times), peak.growth() / 2**20]


def _ours(path: str, make: Callable[[], Any]) -> list[float]:
    loader, pusher = ours(path).run(partial(_load, make=make), partial(_push, make=make))
    return [*pusher, loader]


async def _by_gloo(side: Side, folder: str) -> list[float]:
    import torch.distributed as dist

    weights, times, rank = _model(), [], int(side.is_server)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    for step in range(PUSHES):
        _train(weights, -1 if rank else step)
        dist.barrier()
        began = time.perf_counter()
        for tensor in weights.values():
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.barrier()
        times.append(time.perf_counter() - began)
        _check(weights, step)
    dist.destroy_process_group()
    return [1000 * np.median(times)]


def _gloo() -> Any:
    with TemporaryDirectory() as folder:
        return run_pair(partial(_by_gloo, folder=folder), env={"GLOO_SOCKET_IFNAME": "lo"})[1]


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        trials = {make: partial(_ours, path, make) for make in (_model, _array)}
        (own, sender, receiver), (array, _, _), [gloo] = settings.interleave(
            trials | {_gloo: _gloo}
        ).values()
        work = f"320 MiB model into place, {path}"
        yield Row(work, "ms", own, "one array", array, "at most", 1.2)
        yield Row(work, "ms", own, "gloo", gloo, "faster", 1)
        yield Row(f"{work}: extra memory", "MiB", max(sender, receiver), "", None, "at most", 16)
