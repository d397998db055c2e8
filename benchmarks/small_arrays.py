"""Ping-pong of a dict of 200 small arrays, beside pickle protocol 5 over pyzmq."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .contenders import ours, zmq_peers
from .echo import time_contender
from .report import Row
from .settings import Settings


def make_dict(seed: int = 0) -> dict[str, Any]:
    """Like a small model's weights: 20 shapes, from 64 B to 1,280 B."""
    rng = np.random.default_rng(seed)
    return {f"layer{n}.weight": rng.random((1 + n % 20, 16), np.float32) for n in range(200)}


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        times = settings.interleave(
            {
                each.name: partial(time_contender, each, [make_dict], settings.seconds)
                for each in [ours(path), *zmq_peers(path, pickled=True)]
            }
        )
        [own] = times.pop(ours(path).name)
        [best], name = min((time, name) for name, time in times.items())
        yield Row(f"dict of 200 arrays, {path}", "us", own * 1e6, name, best * 1e6, "faster", 1)
