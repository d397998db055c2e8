"""Ctrl-C ends a program promptly, and its peer sees whole messages and then a loss."""

import asyncio
import contextlib
import inspect
import itertools
import os
import random
import signal
import sys

import pytest

import msgxfer
from tests.support.data import MiB, assert_same, pattern
from tests.support.processes import ChildFailed
from tests.support.tasks import until

SIZES = [8, 3000, 70_000, 2 * MiB]


def numbered(number):
    return pattern(SIZES[number % len(SIZES)], number)


async def wait(ep, parent):
    parent.tell()
    await ep.recv()


async def send_forever(ep, parent):
    parent.tell()
    for number in itertools.count():
        await ep.send(numbered(number))


async def send_forever_unprotected(ep, parent):
    """KeyboardInterrupt is raised between any two lines, as under `run_until_complete`."""

    def interrupt(number, frame):
        # Inside asyncio it can lose a task's wake-up, whatever the task is running.
        if frame.f_globals["__name__"].partition(".")[0] in ("asyncio", "selectors"):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
        else:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGALRM, interrupt)
    await send_forever(ep, parent)


async def assert_whole_messages_then_a_loss(ep, child):
    with pytest.raises(msgxfer.ConnectionLost):
        for number in itertools.count():
            assert_same(await ep.recv(), numbered(number))
    with pytest.raises(ChildFailed, match=r"\nKeyboardInterrupt\n$"):
        await child.hear()


@pytest.mark.parametrize("program", [wait, send_forever, *[send_forever_unprotected] * 3])
async def test_ctrl_c_in_a_client(link, program):
    ep, child = await link.peer(program)
    await child.hear()
    asyncio.get_running_loop().call_later(
        random.uniform(0.01, 0.03), os.kill, child.pid, signal.SIGINT
    )
    await assert_whole_messages_then_a_loss(ep, child)


async def serve(parent, transport):
    async def handler(ep):
        await send_forever(ep, parent)

    listener = msgxfer.listen(transport.new_address(), handler, **transport.listen_options)
    parent.tell(listener.address)
    await listener.serve_forever()


async def test_ctrl_c_in_serve_forever(link, transport):
    child = link.child(serve, transport)
    address = await child.hear()
    ep = await link.connect(address)
    await child.hear()
    await until(lambda: ep.stats.messages_received)
    os.kill(child.pid, signal.SIGINT)
    await assert_whole_messages_then_a_loss(ep, child)
    assert not os.path.exists(address.removeprefix("unix://"))


class Interrupt(BaseException):
    """Like KeyboardInterrupt, except that the event loop runs on after it."""


@contextlib.contextmanager
def interrupt_at_call(number, modules):
    """Raise on entry to one function of these modules, which is where a signal's handler runs."""
    calls = itertools.count()
    raised = []

    def trace(frame, event, argument):
        # What a generator raises as it is being freed reaches nobody.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        if frame.f_globals.get("__name__", "").startswith(modules) and next(calls) == number:
            raised.append(frame.f_code.co_qualname)
            raise Interrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield raised
    finally:
        sys.settrace(before)


async def test_an_interrupted_write_leaves_no_send_behind(link):
    # What a program must do about an interrupt that reaches its loop.
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: ep.abort())
    writing = (
        *("msgxfer.protocol.outbox", "msgxfer.protocol.outgoing", "msgxfer.protocol.writer"),
        *("msgxfer.payload", "msgxfer.arrays.strided", "msgxfer.transports"),
    )
    # A strided array goes in pieces, which takes uncompiled code on every transport.
    message = [pattern(5000, 1), pattern(540_000, 2)[::2]]
    for number in itertools.count():
        ep, peer = await link.pair()
        with interrupt_at_call(number, writing) as raised:
            sends = [asyncio.create_task(ep.send(message)) for _ in range(2)]
            _, left_behind = await asyncio.wait(sends, timeout=10)
        assert not left_behind, raised
        for send in sends:
            assert isinstance(send.exception(), Interrupt | msgxfer.ConnectionLost | None), raised
        ep.abort()
        peer.abort()
        if not raised:
            break
    assert number, "nothing was interrupted"
