"""Kill the producers and consumers of queues at random, and check every item.

    python scripts/kill_queues.py [--kills 1000] [--seed 0]

The run fails if a survivor is wedged, an item is torn or comes twice, more are lost than consumers
were killed, or a queue keeps its memory at the end. It needs the test requirements.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.multiprocessing.kills import Round, queues
from tests.multiprocessing.support import eventually, held_by


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, all_queues = random.Random(arguments.seed), queues()
    kills = items = losses = 0
    while kills < arguments.kills:
        killed, got, lost = Round(chance.choice(all_queues), chance).play()
        kills, items, losses = kills + killed, items + got, losses + lost
    eventually(lambda: all(held_by(each._reader) < 2**18 for each in all_queues))
    print(f"{kills} kills: {items} items came whole, and {losses} went with their consumers.")


if __name__ == "__main__":
    main()
