"""A camera, a queue and a pool of workers, on multiprocessing and then on msgxfer.multiprocessing.

python examples/one_import.py

The program is the same both times. Only the module that it is given differs.
"""

import multiprocessing
import sys
import time
from types import ModuleType
from typing import Any

import numpy as np

import msgxfer.multiprocessing

FRAMES = 60
WORKERS = 2


def camera(queue: Any) -> None:
    """A bright bar that moves across a 1080p picture."""
    for number in range(FRAMES):
        frame = np.zeros((1080, 1920, 3), np.uint8)
        frame[:, 30 * number : 30 * number + 10] = 255
        queue.put(frame)


def find_bar(frame: Any) -> tuple[int, Any]:
    """Return where the bar is, and a thumbnail."""
    return int(frame[0, :, 0].argmax()), frame[::8, ::8]


def run(mp: ModuleType) -> tuple[list[int], float]:
    """Return the bar's positions, and the frames per second."""
    queue = mp.Queue(4)
    source = mp.Process(target=camera, args=(queue,))
    began = time.perf_counter()
    source.start()
    with mp.Pool(WORKERS) as pool:
        frames = (queue.get() for _ in range(FRAMES))
        positions = [position for position, _ in pool.imap(find_bar, frames)]
        rate = FRAMES / (time.perf_counter() - began)
    source.join()
    return positions, rate


if __name__ == "__main__":
    for module in (multiprocessing, msgxfer.multiprocessing):
        positions, rate = run(module)
        print(f"{module.__name__}: {rate:,.0f} frames a second")
        if positions != list(range(0, 30 * FRAMES, 30)):
            sys.exit("the bar is in the wrong place")
    print("Both found the bar in every frame.")
