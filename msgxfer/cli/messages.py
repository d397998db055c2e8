"""The kinds of message that `msgxfer bench` sends."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from msgxfer.cli.devices import array_module, to_host
from msgxfer.cli.errors import CommandError
from msgxfer.cli.units import format_size

_MANY = 100

Place = Callable[[Any], Any]
"""Puts a host array on the device."""


def _arrays(data: Any, place: Place) -> Iterator[Any]:
    return itertools.repeat(place(data))


def _dicts(data: Any, place: Place) -> Iterator[Any]:
    array = place(data)
    return (
        {"id": f"job-{step}", "step": step, "time": step / 30, "done": step % 7 == 0, "data": array}
        for step in itertools.count()
    )


def _state_dicts(data: Any, place: Place) -> Iterator[Any]:
    parts = enumerate(np.array_split(data, min(_MANY, data.size)))
    return itertools.repeat({f"layers.{index}.weight": place(part.copy()) for index, part in parts})


KINDS = {"array": _arrays, "dict": _dicts, "state-dict": _state_dicts}


async def make_messages(kind: str, nbytes: int, device: str) -> Iterator[Any]:
    """An endless supply of messages, each with arrays of `nbytes` random bytes in all."""
    data = np.random.default_rng().integers(0, 256, nbytes, np.uint8)
    return await asyncio.to_thread(lambda: KINDS[kind](data, array_module(device).asarray))


def array_bytes(message: Any) -> int:
    if isinstance(message, dict):
        return sum([getattr(value, "nbytes", 0) for value in message.values()])
    return getattr(message, "nbytes", 0)


async def require_unchanged(sent: Any, returned: Any) -> None:
    if not await asyncio.to_thread(_are_equal, sent, returned):
        raise CommandError(f"the message of {format_size(array_bytes(sent))} came back changed")


def _are_equal(sent: Any, returned: Any) -> bool:
    sent, returned = to_host(sent), to_host(returned)
    if type(sent) is not type(returned):
        return False
    if isinstance(sent, dict):
        values = sent.values(), returned.values()
        return list(sent) == list(returned) and all(map(_are_equal, *values))
    if isinstance(sent, np.ndarray):
        return sent.dtype == returned.dtype and np.array_equal(sent, returned)
    return bool(sent == returned)
