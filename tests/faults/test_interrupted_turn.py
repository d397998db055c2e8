"""Ctrl-C can land between the endpoints that share one turn of a loop."""

import asyncio

import pytest

from msgxfer.pacing import pacer_of


def test_the_other_endpoints_get_their_turn_when_the_loop_runs_again():
    turns = []

    def interrupted_once():
        turns.append("first")
        if len(turns) == 1:
            raise KeyboardInterrupt

    loop = asyncio.new_event_loop()
    try:
        pacer = pacer_of(loop)
        pacer.at_next_turn(interrupted_once)
        pacer.at_next_turn(lambda: turns.append("second"))
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
        loop.run_until_complete(asyncio.sleep(0))
    finally:
        loop.close()
    assert turns == ["first", "first", "second"]
