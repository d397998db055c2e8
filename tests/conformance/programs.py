"""What the peer process runs in tests of more than one topic."""

import asyncio

from tests.support.data import CLOG, pattern
from tests.support.tasks import start, turns


async def echo(ep, parent=None):
    async for message in ep:
        await ep.send(message)


async def stay_busy(ep, parent):
    """Never turn the loop again, as in a long computation."""
    parent.tell()
    parent.block()


async def stall_mid_message(ep, parent):
    """Send "whole", then part of `pattern(CLOG)`, and the rest only when told. See `stalled`."""
    parent.block()
    await ep.send("whole", tag="earlier")
    sending = await start(ep.send(pattern(CLOG)))
    await turns(3)
    parent.tell(sending.done())
    parent.block()
    await sending
    await ep.send("next")
    await ep.wait_closed()


async def stalled(child):
    """Return once the part that `stall_mid_message` sends has had time to arrive."""
    assert child.tell_and_block() is False, "the message should be too large to leave unread"
    await asyncio.sleep(0.05)
    await turns(100)
