"""gymnasium's AsyncVectorEnv, with sync.Pipe in place of multiprocessing's."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from msgxfer import sync

from .processes import Side, run_pair
from .report import Row
from .settings import Settings

WARM_UP_STEPS = 100
PIPES = {"sync.Pipe": sync.Pipe, "Pipe": multiprocessing.Pipe}


def _cart_pole() -> Any:
    import gymnasium

    return gymnasium.make("CartPole-v1")


def _cart_pole_in_pictures() -> Any:
    """Its observations have the size of four stacked Atari frames."""
    import gymnasium

    shape = 84, 84, 4
    return gymnasium.wrappers.TransformObservation(
        _cart_pole(),
        lambda state: np.full(shape, int(state[0] * 1000) % 256, np.uint8),
        gymnasium.spaces.Box(0, 255, shape, np.uint8),
    )


# Each with its number of workers, whether observations go by shared memory, and its target.
CASES = {
    "CartPole, 1 worker": (_cart_pole, 1, True, 1.5),
    "CartPole, 8 workers": (_cart_pole, 8, True, 1),
    "84x84x4 by pipe, 8 workers": (_cart_pole_in_pictures, 8, False, 1.3),
}


def _time_steps(
    pipe: str, make: Callable[[], Any], workers: int, shares: bool, seconds: float
) -> Any:
    import gymnasium

    # gymnasium asks its context for each pipe.
    with mock.patch.object(multiprocessing.get_context("fork"), "Pipe", PIPES[pipe]):
        envs = gymnasium.vector.AsyncVectorEnv([make] * workers, shares, context="fork")
    envs.reset(seed=0)
    dice, marks = np.random.default_rng(0), []
    while len(marks) <= WARM_UP_STEPS + 1 or marks[-1] - marks[WARM_UP_STEPS] < seconds:
        for actions in dice.integers(0, 2, (WARM_UP_STEPS, workers)):
            envs.step(actions)
            marks.append(time.perf_counter())
    envs.close()
    return np.diff(marks[WARM_UP_STEPS:]).mean() * 1e6


async def _in_client(side: Side, pipe: str, seconds: float) -> list[float]:
    cases = [] if side.is_server else CASES.values()
    return [_time_steps(pipe, make, workers, shares, seconds) for make, workers, shares, _ in cases]


def _trial(pipe: str, seconds: float) -> Any:
    return run_pair(partial(_in_client, pipe=pipe, seconds=seconds))[1]


def run(settings: Settings) -> Iterator[Row]:
    times = settings.interleave(
        {each: partial(_trial, each, 4 * settings.seconds) for each in PIPES}
    )
    for (name, case), ours, theirs in zip(CASES.items(), *times.values(), strict=True):
        yield Row(f"a step: {name}", "us", ours, "Pipe", theirs, "faster", case[-1])
