"""ucx-py's `Endpoint`."""

import asyncio
import contextlib
import errno
import itertools
import re
import reprlib
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Any, TypeAlias

import msgxfer
from msgxfer.ucp import _tags
from msgxfer.ucp._buffers import flat_bytes
from msgxfer.ucp._context import Allocator, Context, current, logger
from msgxfer.ucp._descriptions import describe_endpoint, has_gpu
from msgxfer.ucp._lifetime import Keeper
from msgxfer.ucp._tags import Tag
from msgxfer.ucp._ucx_only import RAW_HANDLE, TiedToUcx, tied_to_ucx
from msgxfer.ucp.exceptions import (
    UCXCanceled,
    UCXCloseError,
    UCXConnectionReset,
    UCXError,
    UCXMsgTruncated,
    UCXNotConnected,
    UCXUnreachable,
)

_ENDED = (msgxfer.EndpointClosed, msgxfer.ConnectionLost, msgxfer.ProtocolError)
_uids = itertools.count(1)

# A call's name in ucx-py's errors, and then the program's own tag if the call takes one.
_Call: TypeAlias = tuple[str] | tuple[str, Hashable]
_INNER_CALL = re.compile(r" \(in (send|recv|recv_into|probe)( with tag .*)?\)$")


class _ClosedByPeer(UCXCloseError, UCXCanceled):
    """Both, since it is a race whether the peer's close comes before a call or during it."""


class Endpoint:
    """A connection, made by `create_endpoint` or by a listener. Dropping it closes it."""

    def __init__(self, endpoint: msgxfer.Endpoint, context: Context) -> None:
        self._endpoint = endpoint
        self._context = context
        self._uid = next(_uids)
        self._is_closed_here = False
        self._receive_count = 0
        self._receive_limit: int | None = None
        self._sends: set[asyncio.Future[None]] = set()
        self._turns: weakref.WeakValueDictionary[Tag, asyncio.Lock] = weakref.WeakValueDictionary()
        self._keeper = Keeper(endpoint)
        weakref.finalize(self, self._keeper.release).atexit = False
        context.users.add(self)

    @property
    def uid(self) -> int:
        """Unique among the endpoints of this process."""
        return self._uid

    async def send(self, buffer: Any, tag: Hashable = None, force_tag: bool = False) -> None:
        """Send the bytes of a contiguous buffer, on the host or a GPU."""
        await self._send(buffer, _tag(tag, force_tag), ("Send", tag))

    async def recv(self, buffer: Any, tag: Hashable = None, force_tag: bool = False) -> None:
        """Fill a buffer of exactly the message's size. Cancelling the call loses nothing."""
        key, flat = _tag(tag, force_tag), flat_bytes(buffer, writable=True)
        async with self._receiving(key, 1, ("Recv", tag)):
            await self._fill(flat, key)

    async def send_obj(self, obj: Any, tag: Hashable = None) -> None:
        """Send a buffer to a peer that doesn't know its size, and so calls `recv_obj`."""
        await self._send(obj, _tags.convert(tag), ("Send", tag))

    async def recv_obj(self, tag: Hashable = None, allocator: Allocator = bytearray) -> Any:
        """Return the next message in what `allocator(nbytes)` returns."""
        key = _tags.convert(tag)
        # ucx-py receives the size first, so `close_after_n_recv` counts two.
        async with self._receiving(key, 2, ("Recv", tag)):
            buffer = allocator((await self._endpoint.probe(key)).nbytes)
            await self._fill(flat_bytes(buffer, writable=True), key)
        return buffer

    async def am_send(self, buffer: Any) -> None:
        """Send a buffer to the peer's `am_recv`, apart from all tagged messages."""
        await self._send(buffer, _tags.ACTIVE_MESSAGES, ("am_send",))

    async def am_recv(self) -> Any:
        """Return the next active message, in memory from the registered allocator."""
        key, allocators = _tags.ACTIVE_MESSAGES, self._context.allocators
        async with self._receiving(key, 1, ("am_recv",)):
            info = await self._endpoint.probe(key)
            memory = "cuda" if str(info.device).startswith("cuda") else "host"
            buffer = allocators.get(memory, allocators["host"])(info.nbytes)
            await self._fill(flat_bytes(buffer, writable=True), key)
        return buffer

    async def flush(self) -> None:
        """Wait for the sends that have started."""
        if self._sends:
            await asyncio.wait(self._sends)

    async def close(self) -> None:
        """Finish the sends that have started, and end the connection."""
        self._is_closed_here = True
        try:
            await self._endpoint.close()
        except msgxfer.Error as error:
            logger.warning("%s", error)
        finally:
            self._keeper.end()

    def abort(self) -> None:
        """End the connection at once."""
        self._is_closed_here = True
        self._keeper.end()

    def closed(self) -> bool:
        """After the peer has closed, what it sent can still be received."""
        return self._is_closed_here or self._endpoint.closed

    def close_after_n_recv(self, n: int, count_from_ep_creation: bool = False) -> None:
        """Close once `n` more messages have been received, or `n` in all."""
        limit = n if count_from_ep_creation else n + self._receive_count
        if self._receive_limit is not None:
            raise UCXError(f"close_after_n_recv has already been set to: {self._receive_limit}")
        if limit < self._receive_count:
            raise UCXError(
                f"`n` cannot be less than current recv_count: {limit} < {self._receive_count}"
            )
        self._receive_limit = limit
        self._count_received(0)

    def set_close_callback(self, callback_func: Callable[[], object] | None) -> None:
        """Have a function called once, when the connection ends in whatever way."""
        self._keeper.set_callback(callback_func)

    def ucx_info(self) -> str:
        """Describe the connection, for people to read: addresses, transport and traffic."""
        return describe_endpoint(self._endpoint, self.closed())

    @staticmethod
    def cuda_support() -> bool:
        """Whether GPU buffers can be used, which takes cuda-bindings and a GPU."""
        return has_gpu()

    get_ucp_worker = tied_to_ucx("get_ucp_worker", RAW_HANDLE)
    get_ucp_endpoint = tied_to_ucx("get_ucp_endpoint", RAW_HANDLE)

    def __repr__(self) -> str:
        return f"<ucp.Endpoint {self._uid} over {self._endpoint!r}>"

    async def _send(self, buffer: Any, tag: Tag, call: _Call) -> None:
        self._check_open()
        flat, was_open = flat_bytes(buffer), not self._endpoint.closed
        sent = self._keeper.loop.create_future()
        self._sends.add(sent)
        try:
            await self._endpoint.send(flat, tag)
        except msgxfer.Error as error:
            raise _translate(error, call, was_open and self._is_closed_here) from error
        finally:
            self._sends.discard(sent)
            sent.set_result(None)

    @contextlib.asynccontextmanager
    async def _receiving(self, tag: Tag, count: int, call: _Call) -> AsyncIterator[None]:
        """Receives of one tag take turns, since each may need two looks at its message."""
        self._check_open()
        was_open = not self._endpoint.closed
        turn = self._turns.get(tag)
        if turn is None:
            turn = self._turns[tag] = asyncio.Lock()
        try:
            async with turn:
                yield
        except msgxfer.Error as error:
            raise _translate(error, call, was_open) from error
        self._count_received(count)

    async def _fill(self, flat: Any, tag: Tag) -> None:
        try:
            await self._endpoint.recv_into(flat, tag)
        except msgxfer.BufferMismatch:
            nbytes = (await self._endpoint.probe(tag)).nbytes
            if nbytes == flat.nbytes:  # The fault is of another kind.
                raise
            await self._endpoint.recv(tag, device="cpu")
            raise UCXMsgTruncated(
                f"length mismatch: {nbytes} (got) != {flat.nbytes} (expected)"
            ) from None

    def _count_received(self, count: int) -> None:
        self._receive_count += count
        if self._receive_limit is not None and self._receive_count >= self._receive_limit:
            self._is_closed_here = True
            self._keeper.release()

    def _check_open(self) -> None:
        if self._is_closed_here:
            raise UCXCloseError("Endpoint closed")


def _tag(tag: Hashable, force_tag: bool) -> Tag:
    if force_tag:
        raise TiedToUcx(
            "force_tag=True, which matches across all endpoints,",
            "leave it out on both sides, and receive on the sender's endpoint",
        )
    return _tags.convert(tag)


def _translate(error: msgxfer.Error, call: _Call, end_cancels: bool) -> Exception:
    """ucx-py's error for it, which names the program's call in place of the one made here."""
    name = call[0] if len(call) == 1 else f"{call[0]} with tag {reprlib.repr(call[1])}"
    text = f"{_INNER_CALL.sub('', str(error))} (in {name})"
    if not isinstance(error, _ENDED):
        return UCXError(text)
    if end_cancels:
        return UCXCanceled(text)
    if isinstance(error, msgxfer.EndpointClosed):
        return _ClosedByPeer(f"Endpoint closed: {text}")
    return UCXConnectionReset(text)


async def create_endpoint(
    ip_address: str, port: int, endpoint_error_handling: bool = True
) -> Endpoint:
    """Connect to a listener. A peer's failure is always noticed, whatever the last argument."""
    context = current()
    try:
        endpoint = await msgxfer.connect(context.address(ip_address, port), **context.options)
    except msgxfer.AddressError as error:
        raise UCXError(str(error)) from error
    except msgxfer.ConnectError as error:
        has_no_route = error.errno not in (None, errno.ECONNREFUSED, errno.ECONNRESET)
        raise (UCXUnreachable if has_no_route else UCXNotConnected)(str(error)) from error
    return Endpoint(endpoint, context)


async def flush() -> None:
    """Wait for the sends that have started, on all endpoints of the running loop."""
    loop = asyncio.get_running_loop()
    endpoints = [user for user in current().users if isinstance(user, Endpoint)]
    if sends := [sent for ep in endpoints for sent in ep._sends if sent.get_loop() is loop]:
        await asyncio.wait(sends)


def fence() -> None:
    """Nothing to do: the messages of a tag always arrive in the order in which they were sent."""
