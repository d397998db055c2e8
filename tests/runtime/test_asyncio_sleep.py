"""To any kind of task, a sleep behaves as a future does."""

import asyncio
import contextvars

import pytest

from msgxfer.runtime.asyncio_reactor import AsyncioReactor
from tests.support.transports import LOOPS


@pytest.fixture(params=LOOPS)
def loop(request):
    loop = LOOPS[request.param]()
    yield loop
    loop.close()


@pytest.fixture(params=[asyncio.Task, asyncio.tasks._PyTask], ids=["C", "Python"])
def asleep(request, loop):
    """Start a task that calls a function once it is woken. Returns it, and what wakes it."""
    reactor = AsyncioReactor(loop)

    def start(function, before=lambda: None):
        sleep = wake = reactor.sleep()

        async def work():
            before()
            await sleep
            return function()

        task = request.param(work(), loop=loop)
        loop.run_until_complete(asyncio.sleep(0))
        assert not task.done()
        return task, wake

    return start


def test_tasks_resume_once_in_order_and_in_their_own_contexts(loop, asleep):
    name, seen = contextvars.ContextVar("name"), []
    started = [asleep(lambda: seen.append(name.get()), lambda n=n: name.set(n)) for n in range(3)]
    for index in (2, 0, 2, 1):
        started[index][1]()
    loop.run_until_complete(asyncio.gather(*(task for task, _ in started)))
    assert seen == [2, 0, 1]


@pytest.mark.parametrize("is_woken_first", [False, True])
def test_a_cancellation_arrives_with_its_message(loop, asleep, is_woken_first):
    task, wake = asleep(list)
    if is_woken_first:
        wake()
    task.cancel("enough")
    wake()
    with pytest.raises(asyncio.CancelledError, match="enough"):
        loop.run_until_complete(task)


def test_ctrl_c_in_one_task_leaves_the_others_to_run(loop, asleep):
    def interrupt():
        raise KeyboardInterrupt

    (first, wake_first), (second, wake_second) = asleep(interrupt), asleep(lambda: "ran")
    wake_first()
    wake_second()
    with pytest.raises(KeyboardInterrupt):
        # Not `second`, whose end would make uvloop 0.21 stop the next run early.
        loop.run_until_complete(loop.create_future())
    assert isinstance(first.exception(), KeyboardInterrupt)
    assert loop.run_until_complete(asyncio.wait_for(second, 10)) == "ran"


def test_a_sleep_that_has_been_woken_already_does_not_wait(loop):
    sleep = wake = AsyncioReactor(loop).sleep()
    wake()
    assert list(sleep.__await__()) == []


@pytest.mark.parametrize("loop", ["asyncio"], indirect=True)  # Only its queue can be reached.
@pytest.mark.parametrize("is_callback_kept", [False, True])
def test_a_callback_that_ctrl_c_made_the_loop_drop_is_made_up_for(loop, asleep, is_callback_kept):
    (first, wake_first), (second, wake_second) = asleep(lambda: 1), asleep(lambda: 2)
    wake_first()
    dropped = [loop._ready.pop()]
    if is_callback_kept:
        second.cancel()
    else:
        dropped.clear()
        wake_second()
    done, _ = loop.run_until_complete(asyncio.wait([first, second], timeout=10))
    assert done == {first, second}
    assert first.result() == 1
