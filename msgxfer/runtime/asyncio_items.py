"""The asyncio face of a streamed answer."""

import asyncio
import opcode
import sys
from collections.abc import Callable
from typing import Any, Self

from msgxfer.errors import Error, name_call
from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.items import Items
from msgxfer.tags import Tag

_YIELD = opcode.opmap["YIELD_VALUE"]


class AnswerStream:
    """The items of one call, from `Endpoint.stream`. Closing or dropping it ends the call.

    Cancelling the wait for an item loses nothing.
    """

    def __init__(self, items: Items, tag: Tag, soon: Callable[[Callable[[], None]], None]) -> None:
        self._items = items
        self._tag = tag
        # The endpoint's own method, so the endpoint lasts for as long as this does.
        self._soon = soon
        self._reader: tuple[int, int] | None = None

    def __aiter__(self) -> Self:
        self._reader = _calling_code()
        return self

    async def __anext__(self) -> Any:
        items = self._items
        try:
            item = items.unpack(items.take_now(NEVER) or await items.take(NEVER))
        except BaseException as error:
            if isinstance(error, Error):
                name_call(error, "stream", self._tag)
            del self  # Whoever keeps the traceback would keep the call going.
            raise
        if item is None:
            raise StopAsyncIteration
        return item.committed

    async def close(self) -> None:
        """Drop the items that are unread, and have the peer close its generator."""
        self._items.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        self._items.close()

    def __del__(self) -> None:
        if self._items.is_closed:
            return
        if self._reader is not None and self._reader == _calling_code():
            self._items.close()  # The loop was left, and its task may go on to compute.
        else:
            # A collection can happen in any thread, and in the middle of the loop's own work.
            self._soon(self._items.close)


def _calling_code() -> tuple[int, int] | None:
    """Identifies the task and the function that our caller was called from."""
    loop = asyncio._get_running_loop()
    if loop is None or (task := asyncio.current_task(loop)) is None:
        return None
    frame = sys._getframe(2)
    # It is also on top while a cancellation passes through the compiled call that it awaits.
    is_awaiting = frame.f_code.co_code[frame.f_lasti] == _YIELD
    return None if is_awaiting else (id(task), id(frame.f_code))
