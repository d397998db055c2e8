"""What goes wrong in one endpoint's part of a shared turn costs the others nothing."""

import asyncio
import sys

import pytest

import msgxfer
from msgxfer.runtime.asyncio_reactor import AsyncioReactor, running_reactor
from msgxfer.runtime.scheduler import Scheduler
from msgxfer.transports import tcp
from tests.conformance.programs import stay_busy
from tests.support.fixtures import only
from tests.support.tasks import start


def test_the_other_endpoints_get_their_turn_when_the_loop_runs_again():
    turns = []

    def interrupted_once():
        turns.append("first")
        if len(turns) == 1:
            raise KeyboardInterrupt

    loop = asyncio.new_event_loop()
    try:
        scheduler = Scheduler(AsyncioReactor(loop))
        scheduler.at_next_turn(interrupted_once)
        scheduler.at_next_turn(lambda: turns.append("second"))
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
        loop.run_until_complete(asyncio.sleep(0))
    finally:
        loop.close()
    assert turns == ["first", "first", "second"]


async def test_a_callback_that_raises_runs_once_and_drops_no_other():
    turns, reported = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context))

    def faulty():
        turns.append("faulty")
        raise ValueError

    scheduler = Scheduler(running_reactor())
    scheduler.at_next_turn(faulty)
    scheduler.at_next_turn(lambda: turns.append("second"))
    await asyncio.sleep(0.01)
    assert turns == ["faulty", "second"]
    assert [type(context["exception"]) for context in reported] == [ValueError]


@only("tcp")
async def test_a_fault_in_the_turn_fails_that_connection_alone(link, monkeypatch, caplog):
    def unsupported(sock):
        if doomed.local_address.endswith(f":{sock.getsockname()[1]}"):
            raise OSError("the kernel lacks this")
        return 0

    (doomed, _), (client, server) = await link.peer(stay_busy), await link.pair()
    monkeypatch.setattr(tcp, "unacknowledged", unsupported)  # A close asks for this in its turn.
    async with asyncio.timeout(10):
        closing = asyncio.create_task(doomed.close())
        receiving = await start(server.recv())
        with pytest.raises(msgxfer.ConnectionLost, match="the kernel lacks this"):
            await closing
        await client.send("unharmed")
        assert await receiving == "unharmed"
    assert "failed" in caplog.text


def test_a_call_that_sleeps_replaces_a_turn_that_the_loop_has_dropped():
    turns, loop = [], asyncio.new_event_loop()
    try:
        scheduler = Scheduler(AsyncioReactor(loop))
        scheduler.at_next_turn(lambda: turns.append("before"))
        scheduler.leave()
        assert len(loop._ready) == 1
        loop._ready.popleft()  # As when Ctrl-C comes between taking a callback and running it.
        loop.call_soon(turns.append, "other")
        scheduler.at_next_turn(lambda: turns.append("after"))
        scheduler.leave()
        loop.run_until_complete(asyncio.sleep(0))
    finally:
        loop.close()
    assert turns == ["other", "before", "after"]


async def test_a_call_goes_to_sleep_while_a_timer_is_due_and_a_thread_adds_a_callback(pair):
    def as_if_by_a_thread(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__eq__":
            loop.call_soon_threadsafe(int)

    (client, server), loop = pair, asyncio.get_running_loop()
    await asyncio.sleep(0.01)
    loop.call_later(0.02, asyncio.ensure_future, client.send("late"))
    loop.call_later(0, int)
    await asyncio.sleep(0)
    sys.setprofile(as_if_by_a_thread)
    try:
        assert await server.recv() == "late"
    finally:
        sys.setprofile(None)
