"""Any order of calls, cancellations and byte splits keeps the promises. See `model`.

MSGXFER_MODEL_RUNS=100 searches a hundred times as long.
"""

import math
import os
import random

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.protocol.model import ANY, Connection

RUNS = int(os.environ.get("MSGXFER_MODEL_RUNS", 1))

TAGS = [None, 7, "b"]
SIZES = [8, 0, 8, 100, 100, 3000, 3000, 12_000]
OUT_SIZES = [0, 0, 0, 8, 100, 3000]
SPLITS = [math.inf, 0, 1, 7, 19, 20, 21, 45, 60, 1000, 9000, math.inf, math.inf]
WINDOWS = [(first, second) for first in (0, 2500, 9000, 2**26) for second in (0, 5000, 50_000)]
CAPACITIES = [9000, 2**15, math.inf]
# The first is shorter than a header.
CHUNK_SIZES = [20, 700, 2**20, 2**20]
SETUPS = WINDOWS, CAPACITIES, CHUNK_SIZES
# The last goes as a large request where chunks allow, and is too large to nest.
CALL_SIZES = [8, 8, 100, 3000, 12_000, 1_200_000]
BOTH = [False, True]
INDICES = range(4)

# For each thing that a side can do: how often it does, and the choices for its arguments.
STEPS = {
    "send": (60, TAGS, SIZES, [False, False, True], [False, False, True]),
    "receive": (50, [*TAGS, ANY], OUT_SIZES),
    "take_next": (80, [*TAGS, ANY], OUT_SIZES, [0.0, 1e-6], [False, False, True]),
    "probe": (10, TAGS),
    "cancel_send": (20, INDICES),
    "cancel_receive": (25, INDICES),
    "cancel_probe": (4, INDICES),
    "request": (30, CALL_SIZES, BOTH),
    "yield_item": (70, INDICES, CALL_SIZES),
    "cancel_wait_for_item": (10, INDICES),
    "serve": (20,),
    "answer": (25, INDICES, CALL_SIZES),
    "cancel_request": (8, INDICES),
    "run_requests": (50,),
    "write": (200, SPLITS),
    "deliver": (150, SPLITS),
    "read": (200,),
    "run_a_caller": (100, INDICES),
    "ready_a_source": (25,),
    "overdraw": (15,),
    "finish_closing": (10,),
    "close": (0.7,),
    "abort": (0.15,),
}


def _steps(*names):
    def calls(name):
        arguments = st.tuples(*map(st.sampled_from, STEPS[name][1:]))
        return st.tuples(st.integers(0, 1), st.just(name), arguments)

    return st.one_of(*map(calls, names))


@seed(1)
class TwoSessions(RuleBasedStateMachine):
    @initialize(setup=st.tuples(*map(st.sampled_from, SETUPS)))
    def connect(self, setup):
        self.connection = Connection(*setup)

    @rule(step=_steps("send"))
    def send(self, step):
        self._do(*step)

    @rule(step=_steps("receive", "take_next", "probe"))
    def receive(self, step):
        self._do(*step)

    @rule(step=_steps("cancel_send", "cancel_receive", "cancel_probe"))
    def cancel(self, step):
        self._do(*step)

    @rule(step=_steps("request", "serve", "answer", "cancel_request", "run_requests"))
    def exchange(self, step):
        self._do(*step)

    @rule(step=_steps("yield_item", "cancel_wait_for_item"))
    def stream(self, step):
        self._do(*step)

    @rule(step=_steps("run_a_caller", "ready_a_source", "overdraw", "finish_closing"))
    def turn_the_loop(self, step):
        self._do(*step)

    @rule(side=st.integers(0, 1), written=st.sampled_from(SPLITS), arrived=st.integers(0, 4000))
    def move_bytes(self, side, written, arrived):
        self._do(side, "write", [written])
        self._do(1 - side, "deliver", [arrived])
        self._do(1 - side, "read", [])

    @rule(overdraw=st.booleans())
    def settle(self, overdraw):
        self.connection.settle(overdraw)

    @rule(step=_steps("close", "abort"), dice=st.integers(0, 7))
    def end(self, step, dice):
        if dice == 7:
            self._do(*step)

    @invariant()
    def memory_is_bounded(self):
        self.connection.check()

    def teardown(self):
        if hasattr(self, "connection"):
            self.connection.drain()

    def _do(self, side, name, arguments):
        getattr(self.connection.sides[side], name)(*arguments)


TestTwoSessions = TwoSessions.TestCase
TestTwoSessions.settings = settings(
    max_examples=60 * RUNS,
    stateful_step_count=80,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def walk(number):
    dice = random.Random(number)
    connection = Connection(*map(dice.choice, SETUPS))
    # Each walk has habits of its own: some hardly read, some cancel all the time.
    habits = [(side, name) for side in connection.sides for name in STEPS]
    weights = [STEPS[name][0] * dice.choice([0.1, 1, 1, 1, 3]) for _, name in habits]
    for side, name in dice.choices(habits, weights, k=400):
        getattr(side, name)(*map(dice.choice, STEPS[name][1:]))
        connection.check()
        if dice.random() < 0.01:
            connection.settle(dice.choice(BOTH))
    connection.drain()


@pytest.mark.parametrize("batch", range(4 * RUNS))
def test_long_random_walks(batch):
    """These reach deeper states in a second than Hypothesis does, but don't shrink."""
    for number in range(100 * batch, 100 * (batch + 1)):
        try:
            walk(number)
        except Exception as error:
            error.add_note(f"to repeat it: walk({number})")
            raise
