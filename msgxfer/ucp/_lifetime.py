"""Ends a connection whose `ucp.Endpoint` is dropped, and runs its close callback."""

import asyncio
import contextlib
from collections.abc import Callable

import msgxfer
from msgxfer.ucp._context import logger, spawn


class Keeper:
    """Holds msgxfer's endpoint, and no reference to the `ucp.Endpoint` around it."""

    def __init__(self, endpoint: msgxfer.Endpoint) -> None:
        self._endpoint = endpoint
        self._callback: Callable[[], object] | None = None
        self._is_released = False
        self._has_ended = False
        self.loop = asyncio.get_running_loop()
        self._task = spawn(self.loop, self._keep(), f"keeping {endpoint.peer_address}")

    def set_callback(self, callback: Callable[[], object] | None) -> None:
        self._callback = callback
        if self._has_ended:
            self.end()

    def release(self) -> None:
        """Close gracefully in the background. Safe in any thread, and in a collection."""
        if not (self._is_released or self._has_ended):
            self._is_released = True
            try:
                self.loop.call_soon_threadsafe(self._task.cancel)
            except RuntimeError:  # The loop has closed.
                self.end()

    def end(self) -> None:
        self._endpoint.abort()
        self._has_ended = True
        callback, self._callback = self._callback, None
        if callback is not None:
            try:
                callback()
            except Exception:
                logger.exception("the close callback for %s failed", self._endpoint.peer_address)

    async def _keep(self) -> None:
        try:
            await self._endpoint.wait_closed()
        except asyncio.CancelledError:
            # By `release`, or at the end of `asyncio.run`. What was sent must still arrive.
            try:
                with contextlib.suppress(msgxfer.Error):
                    await self._endpoint.close()
            except asyncio.CancelledError:
                self.end()
                raise
        self.end()
