"""What to run, and for how long."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")


@dataclass(frozen=True)
class Settings:
    paths: Sequence[str]
    sizes: Sequence[int]
    rounds: int
    seconds: float  # Of timing, for each figure in each round.
    peers: Sequence[str]

    def interleave(
        self, trials: Mapping[Key, Callable[[], Sequence[float]]]
    ) -> dict[Key, list[float]]:
        """Run the trials in turn, `rounds` times, and return the median of each of their figures.

        Taking turns spreads the machine's slow spells over all contenders.
        """
        rounds = [{key: trial() for key, trial in trials.items()} for _ in range(self.rounds)]
        return {
            key: list(map(statistics.median, zip(*(each[key] for each in rounds), strict=True)))
            for key in trials
        }
