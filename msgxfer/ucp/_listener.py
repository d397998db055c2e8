"""ucx-py's `Listener`."""

import asyncio
import inspect
import os
import traceback
import weakref
from collections.abc import Callable
from typing import TypeAlias

import msgxfer
from msgxfer.ucp._context import Context, current, logger, spawn
from msgxfer.ucp._endpoint import Endpoint
from msgxfer.ucp._interfaces import INTERFACE_VARIABLE, get_address
from msgxfer.ucp.exceptions import UCXError

Callback: TypeAlias = Callable[[Endpoint], object]


class Listener:
    """Made by `create_listener`. It listens until it is closed or dropped."""

    def __init__(self, callback: Callback, port: int, context: Context) -> None:
        # Before the loop runs, this is the one that the program is going to run.
        loop = asyncio.get_event_loop()
        try:
            self._ip = get_address() if os.environ.get(INTERFACE_VARIABLE) else "0.0.0.0"
            address = context.address(self._ip, port)
            listener = msgxfer.listen(address, allow_anyone=context.allow_anyone, **context.options)
        except (OSError, msgxfer.AddressError) as error:
            raise UCXError(str(error)) from error
        assert listener.port is not None
        self._port = listener.port
        self._listener = listener
        self._loop = loop
        self._accepting = spawn(
            loop, _accept(listener, callback, context), f"accepting on {self._port}"
        )
        self._accepting.add_done_callback(lambda _: listener.stop())
        self._stop_soon = weakref.finalize(self, _stop_soon, loop, listener)
        self._stop_soon.atexit = False
        context.users.add(self)

    @property
    def ip(self) -> str:
        return self._ip

    @property
    def port(self) -> int:
        return self._port

    def closed(self) -> bool:
        return self._accepting.done() or not self._stop_soon.alive

    def close(self) -> None:
        """Stop accepting. Endpoints and running callbacks are left alone."""
        if asyncio._get_running_loop() is self._loop:
            self._listener.stop()
        self._stop_soon()

    def __repr__(self) -> str:
        return f"<ucp.Listener over {self._listener!r}>"


def create_listener(
    callback_func: Callback, port: int | None = None, endpoint_error_handling: bool = True
) -> Listener:
    """Listen on all interfaces, or on the one that `UCXPY_IFNAME` names.

    `callback_func(endpoint)` is a plain or an async function, called for each connection.
    """
    if not callable(callback_func):
        raise TypeError(f"callback_func must be a function of an endpoint, not {callback_func!r}")
    return Listener(callback_func, port or 0, current())


def _stop_soon(loop: asyncio.AbstractEventLoop, listener: msgxfer.Listener) -> None:
    # A collection can happen in any thread, and in the middle of the loop's own work.
    if loop.is_running():
        loop.call_soon_threadsafe(listener.stop)
    else:
        listener.stop()


async def _accept(listener: msgxfer.Listener, callback: Callback, context: Context) -> None:
    loop = asyncio.get_running_loop()
    async for accepted in listener:
        peer = accepted.peer_address
        spawn(loop, _call(callback, Endpoint(accepted, context), peer), f"serving {peer}")


async def _call(callback: Callback, endpoint: Endpoint, peer: str) -> None:
    try:
        result = callback(endpoint)
        del endpoint  # It is the callback's to keep or drop.
        if inspect.isawaitable(result):
            await result
    except Exception:
        # As text: a log record that kept the traceback would keep the endpoint open.
        logger.error("the listener's callback for %s failed\n%s", peer, traceback.format_exc())
