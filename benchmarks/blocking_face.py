"""msgxfer.sync in the ping-pong, and loops for anything with a blocking `send` and `recv`."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgxfer import sync

from .contenders import ADDRESSES, Contender
from .echo import batch_lengths, finish_batch, prepare_batch
from .processes import Side


@dataclass(frozen=True)
class DirectLink:
    """Only the announcements between batches go through the coroutines."""

    put: Callable[[Any], None]
    get: Callable[[], Any]

    async def send(self, message: Any) -> None:
        self.put(message)

    async def recv(self) -> Any:
        return self.get()


async def echo_directly(link: DirectLink) -> None:
    put, get = link.put, link.get
    async for count in batch_lengths(link):
        for _ in range(count):
            put(get())


async def time_directly(link: DirectLink, messages: Sequence[Any], count: int) -> Any:
    put, get, clock = link.put, link.get, time.perf_counter
    batch = await prepare_batch(link, messages, count)
    marks = [clock()]
    for message in batch:
        put(message)
        reply = get()
        marks.append(clock())
    return finish_batch(marks, reply, message)


@asynccontextmanager
async def _open(side: Side, path: str) -> AsyncIterator[DirectLink]:
    if side.is_server:
        with sync.listen(ADDRESSES[path]) as listener:
            await side.swap(listener.address)
            endpoint = listener.accept()
    else:
        endpoint = sync.connect(await side.swap())
    with endpoint:
        yield DirectLink(endpoint.send, endpoint.recv)


def ours_blocking(path: str) -> Contender:
    return Contender(f"sync {path}", partial(_open, path=path))
