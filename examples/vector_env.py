"""Four simulated cameras step together, each in a process of its own, with no event loop.

python examples/vector_env.py

The same code runs on multiprocessing's Pipe and on msgxfer's. Both must see the same episode.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from msgxfer import sync

WORKERS = 4
STEPS = 1000
SIZE = 84


def worker(pipe: Any) -> None:
    """A dot that the action moves left or right, and a reward for staying near the middle."""
    position = SIZE // 2
    while (action := pipe.recv()) is not None:
        position = (position + action) % SIZE
        picture = np.zeros((SIZE, SIZE, 4), np.uint8)
        picture[SIZE // 2, position] = 255
        pipe.send((picture, -abs(position - SIZE // 2), {"position": position}))


def play(make_pipe: Callable[[], Any]) -> tuple[float, float]:
    """Return the total reward, and the steps per second."""
    pipes, processes = [], []
    for _ in range(WORKERS):
        ours, theirs = make_pipe()
        processes.append(multiprocessing.Process(target=worker, args=(theirs,), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    total, began = 0.0, time.perf_counter()
    for actions in np.random.default_rng(0).choice([-1, 1], (STEPS, WORKERS)):
        for pipe, action in zip(pipes, actions, strict=True):
            pipe.send(action)
        for pipe in pipes:
            picture, reward, info = pipe.recv()
            if not picture[SIZE // 2, info["position"]].all():
                sys.exit("a picture doesn't show its dot")
            total += reward
    rate = STEPS * WORKERS / (time.perf_counter() - began)

    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
        pipe.close()
    return total, rate


if __name__ == "__main__":
    totals = set()
    for name, make_pipe in [("multiprocessing", multiprocessing.Pipe), ("msgxfer", sync.Pipe)]:
        total, rate = play(make_pipe)
        totals.add(total)
        print(f"{name}: {rate:,.0f} steps a second, for a reward of {total:,.0f}")
    if len(totals) > 1:
        sys.exit("the episodes differ")
    print("Both saw the same episode.")
