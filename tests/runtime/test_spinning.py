"""When to spin. The waits have made-up times, so nothing here depends on the machine."""

import asyncio
import time

import pytest

from msgxfer.runtime.asyncio_reactor import AsyncioReactor
from msgxfer.runtime.scheduler import Scheduler
from msgxfer.runtime.spinning import SpinPolicy

SPIN = 50e-6
WAITS = 20_000


@pytest.fixture
def policy():
    loop = asyncio.new_event_loop()
    yield SpinPolicy(SPIN, Scheduler(AsyncioReactor(loop)))
    loop.close()


def budgets(policy, answer_time):
    # The policy's own clock then takes every answer for a late one, which is the harder case.
    start = time.monotonic() - 1
    result = []
    for index in range(WAITS):
        budget = policy.budget(start + index * 1e-6, False)
        is_found = budget >= answer_time
        if budget:
            policy.learn(is_found)
        result.append(budget)
    return result


def test_a_peer_that_is_slow_to_wake_is_spun_for_long_enough(policy):
    assert max(budgets(policy, 8 * SPIN)[:10]) >= 8 * SPIN


def test_a_peer_that_stays_slow_is_rarely_spun_for(policy):
    assert sum(map(bool, budgets(policy, 8 * SPIN))) < WAITS / 10


def test_a_peer_that_never_answers_in_time_costs_little(policy):
    assert sum(budgets(policy, 1)) < WAITS * SPIN / 20


def test_a_quick_peer_is_spun_for_no_longer_than_asked(policy):
    assert set(budgets(policy, SPIN / 2)[100:]) == {SPIN}
