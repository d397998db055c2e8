"""A subscriber's own thread: it connects, takes in slots or copies of values, and reconnects."""

import asyncio
import contextlib
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from msgxfer.connection.address import Address
from msgxfer.connection.connector import dial
from msgxfer.endpoint import Endpoint
from msgxfer.errors import (
    AuthenticationError,
    BufferMismatch,
    ConnectError,
    ConnectionLost,
    EndpointClosed,
    ProtocolError,
    SerializationError,
)
from msgxfer.options import Options
from msgxfer.publishing.memory import Page, Value, segment_behind
from msgxfer.publishing.messages import HELLO, SLOT, VALUE, WELCOME, checked, pieces_of
from msgxfer.publishing.newest import Newest

_PAUSE_SECONDS = 0.05


class Follower:
    def __init__(self, address: Address, options: Options, newest: Newest) -> None:
        self._address = address
        self._options = options
        self._newest = newest
        self._shares = False
        # Whether the publisher has told of a value that isn't here.
        self._is_behind = False
        self._spare: Any = None

    async def run(self) -> None:
        try:
            await self._follow_each_publisher()
        except Exception as error:
            self._newest.end(error.with_traceback(None), keeps_value=True)
        except asyncio.CancelledError:  # If the task kept this, its frames would keep a value.
            self._newest.end(EndpointClosed("the subscriber is closed"), keeps_value=False)
        finally:
            self._spare = None

    async def _follow_each_publisher(self) -> None:
        endpoint = await self._join()
        while True:
            ending = await self._follow(endpoint)
            if not self._options.retry_for:
                raise ending
            try:
                endpoint = await self._join()
            except AuthenticationError:
                raise
            except ConnectError as error:
                raise type(ending)(f"{ending}, and no publisher came back: {error}") from None

    async def _join(self) -> Endpoint:
        """A publisher that is on its way out may still take a connection, so this tries again."""
        retry_for = self._options.retry_for
        deadline = monotonic() + retry_for
        while True:
            endpoint = await dial(
                self._address, replace(self._options, retry_for=retry_for), Endpoint
            )
            try:
                await self._greet(endpoint)
                return endpoint
            except (ConnectionLost, EndpointClosed) as error:
                endpoint.abort()
                retry_for = deadline - monotonic()
                if retry_for <= 0:
                    raise ConnectError(f"can't subscribe to {self._address}: {error}") from None
            except BaseException:
                endpoint.abort()
                raise
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _greet(self, endpoint: Endpoint) -> None:
        failure, seconds = f"can't subscribe to {self._address}", self._options.connect_timeout
        try:
            async with asyncio.timeout(seconds):
                await endpoint.send((HELLO, self._options.max_message_size))
                welcome = await endpoint.recv()
            _, identity, version, handle = checked(welcome, endpoint.peer_address, WELCOME)
        except TimeoutError:
            raise ConnectError(
                f"{failure}: no answer came in {seconds:g} s (connect_timeout). Is it a Publisher?"
            ) from None
        except (ProtocolError, SerializationError) as error:
            raise ConnectError(f"{failure}: {error}") from None
        segment = segment_behind(handle, is_read_only=False)
        self._shares = segment is not None
        self._is_behind = version > 0 and not self._shares
        self._newest.connect(identity, version, None if segment is None else Page(segment))

    async def _follow(self, endpoint: Endpoint) -> Exception:
        """Return what ended the connection."""
        peer = endpoint.peer_address
        try:
            while True:
                # A publisher that has closed or died may have left more to read.
                with contextlib.suppress(EndpointClosed, ConnectionLost):
                    await endpoint.send(self._shares)
                try:
                    kind, *fields = checked(await endpoint.recv(), peer, SLOT, VALUE)
                except SerializationError:  # There was no descriptor to spare for a slot.
                    kind, fields = SLOT, [0, [], None]
                if kind == SLOT:
                    self._take_slot(*fields)
                else:
                    await self._take_copy(endpoint, *fields)
        except EndpointClosed:
            if self._newest.disconnect() and not self._is_behind:
                return EndpointClosed(f"the publisher at {self._address} has closed")
            return ConnectionLost(f"{self._address} closed before its last value could be taken")
        except ConnectionLost as error:
            return ConnectionLost(f"the publisher at {self._address} is gone: {error}")
        finally:
            self._newest.disconnect()
            endpoint.abort()

    def _take_slot(self, number: int, numbers: list[Any], handle: object) -> None:
        segment = segment_behind(handle, is_read_only=True)
        if segment is not None and self._shares:
            self._newest.add_slot(number, segment, numbers)
        else:
            self._shares, self._is_behind = False, True
            self._newest.stop_sharing()

    async def _take_copy(
        self, endpoint: Endpoint, version: int, header_size: int, size: int
    ) -> None:
        self._shares, self._is_behind = False, True
        self._newest.stop_sharing()
        data = None
        if size <= self._options.max_message_size:
            data = self._memory_for(size)
            for piece in pieces_of(data, self._options.max_message_size):
                try:
                    await endpoint.recv_into(piece)
                except BufferMismatch:
                    raise ProtocolError("a piece of a value doesn't fit it") from None
        self._spare = self._newest.hold(Value(version, header_size, size, data))
        self._is_behind = False

    def _memory_for(self, size: int) -> Any:
        """Fresh pages cost more than the copy that fills them."""
        spare, self._spare = self._spare, None
        if spare is not None and size <= len(spare.base) <= 2 * size:
            return spare.base[:size]
        return np.empty(size + size // 4, np.uint8)[:size]
