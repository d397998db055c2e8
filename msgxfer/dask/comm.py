"""Dask's `Comm` over an endpoint."""

import asyncio
import errno
import functools
import importlib.util
import logging
import sys
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import dask.config
from dask.utils import parse_bytes
from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError
from distributed.comm.utils import from_frames, to_frames

import msgxfer
from msgxfer.dask import frames
from msgxfer.dask.settings import Scheme

logger = logging.getLogger("distributed.comm.msgxfer")

_ENDED = (msgxfer.EndpointClosed, msgxfer.ConnectionLost, msgxfer.ProtocolError)
_GPU_LIBRARIES = ("rmm", "numba.cuda")
# Dask's default, with "cuda" in front. The others would copy a GPU array to the host.
_DEVICE_SERIALIZERS = ("cuda", "dask", "pickle")


def connect_failure(error: msgxfer.ConnectError) -> CommClosedError:
    """Dask tries again for 30 seconds, unless the error is a fatal one."""
    if isinstance(error, msgxfer.AuthenticationError) or error.errno == errno.EPROTONOSUPPORT:
        return FatalCommClosedError(str(error))
    return CommClosedError(str(error))


def _sends_device_frames() -> bool:
    """Other libraries' frames are sent through CuPy, which needn't have been imported yet."""
    modules = sys.modules
    if "cupy" in modules:
        return modules["cupy"] is not None
    return any(map(modules.__contains__, _GPU_LIBRARIES)) and _is_cupy_installed()


@functools.cache
def _is_cupy_installed() -> bool:
    return importlib.util.find_spec("cupy") is not None


class MsgxferComm(Comm):
    """Needs `attach` or `attach_later` before it can be used."""

    max_shard_size: ClassVar[int] = parse_bytes(dask.config.get("distributed.comm.shard"))

    def __init__(
        self, scheme: Scheme, local_address: str, peer_address: str, deserialize: bool
    ) -> None:
        super().__init__(deserialize=deserialize)
        # What `Endpoint.transport` says, once there is an endpoint.
        self.transport: str | None = None
        self._scheme = scheme
        # Dask's `connect` reads these two.
        self._local_addr = scheme.dask_address(local_address)
        self._peer_addr = scheme.dask_address(peer_address)
        self._loop = asyncio.get_running_loop()
        self._endpoint: msgxfer.Endpoint | None = None
        self._opening: asyncio.Task[msgxfer.Endpoint] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._has_failed_write = False
        self._extra_info: dict[str, Any] = {}

    def attach(self, endpoint: msgxfer.Endpoint) -> None:
        self._endpoint = endpoint
        self.transport = endpoint.transport
        self._local_addr = self._scheme.dask_address(endpoint.local_address)
        if endpoint.transport == "tls":
            self._extra_info.update(peercert=endpoint.peer_certificate, cipher=endpoint.cipher)
        self._finalizer = weakref.finalize(self, _abort_dangling, self._loop, endpoint, repr(self))
        self._finalizer.atexit = False

    def attach_later(self, opening: "asyncio.Task[msgxfer.Endpoint]") -> None:
        """Have the first read or write wait for a connection that is still being made."""
        self._opening = opening

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        return self._extra_info

    async def read(self, deserializers: Any = None) -> Any:
        endpoint = self._endpoint or await self._opened()
        try:
            try:
                with frames.in_rmm_memory():
                    message = await endpoint.recv()
            except msgxfer.DeviceError:
                # A scheduler without a GPU can still pass the frames on.
                message = await endpoint.recv(device="cpu")
        except _ENDED as error:
            self.abort()
            raise CommClosedError(f"in {self}: {error}") from error
        except BaseException:
            # Cancelling too, as on tcp://: the reply would go to whoever reads next.
            self.abort()
            raise
        try:
            return await from_frames(  # type: ignore[no-untyped-call]
                frames.unpack(message, self.deserialize),
                deserialize=self.deserialize,
                deserializers=deserializers,
                allow_offload=self.allow_offload,
            )
        except EOFError as error:
            self.abort()
            raise CommClosedError("aborted stream on truncated data") from error

    async def write(
        self, msg: Any, serializers: Sequence[str] | None = None, on_error: Any = "message"
    ) -> int:
        endpoint = self._endpoint or await self._opened()
        if serializers is None and _sends_device_frames():
            serializers = _DEVICE_SERIALIZERS
        serialized = await to_frames(  # type: ignore[no-untyped-call]
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            frame_split_size=self.max_shard_size,
        )
        message, nbytes = frames.pack(serialized, self.max_shard_size)
        try:
            await endpoint.send(message)
        except _ENDED as error:
            # The peer's last messages stay readable. One of them may say why it left.
            self._has_failed_write = True
            raise CommClosedError(f"in {self}: {error}") from error
        except msgxfer.Error:  # Nothing was sent.
            raise
        except BaseException:
            # Nobody can tell whether the message went, and so whether a reply will come.
            self.abort()
            raise
        return nbytes

    def close(self) -> "asyncio.Future[Any]":  # type: ignore[override]
        """Flush and close. Like tcp://'s, this goes ahead even if nobody awaits it."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self.abort()
        elif (endpoint := self._drop()) is not None:
            self._closing = loop.create_task(_close(endpoint), name=f"closing {self}")
            # Here, since a task that is cancelled before it starts runs none of its code.
            self._closing.add_done_callback(lambda _: endpoint.abort())
        if self._closing is not None and loop is self._loop:
            return asyncio.shield(self._closing)
        done = loop.create_future()
        done.set_result(None)
        return done

    def abort(self) -> None:
        if (endpoint := self._drop()) is not None:
            endpoint.abort()

    def closed(self) -> bool:
        endpoint = self._endpoint
        if endpoint is None:
            return self._opening is None
        # Dask's servers stop reading once this is true, so it waits for the last message.
        return endpoint.closed and (self._has_failed_write or not endpoint.stats.bytes_buffered)

    async def _opened(self) -> msgxfer.Endpoint:
        if (opening := self._opening) is not None:
            try:
                await asyncio.wait([opening])
                if self._opening is opening:
                    self.attach(opening.result())
                    self._opening = None
            except BaseException as error:
                self.abort()
                if isinstance(error, msgxfer.ConnectError):
                    raise connect_failure(error) from error
                raise
        if self._endpoint is None:
            raise CommClosedError(f"{self} is closed")
        return self._endpoint

    def _drop(self) -> msgxfer.Endpoint | None:
        """Refuse further calls, and return the endpoint if nobody has seen to its end yet."""
        opening, self._opening = self._opening, None
        if opening is not None:
            give_up(opening)
        endpoint, self._endpoint = self._endpoint, None
        if endpoint is not None:
            self._finalizer.detach()
        return endpoint


def give_up(opening: "asyncio.Task[msgxfer.Endpoint]") -> None:
    """Stop a connection from being made, or end it if it has been."""
    if not opening.done():
        opening.cancel()
        opening.add_done_callback(give_up)
    elif not opening.cancelled() and opening.exception() is None:
        opening.result().abort()


async def _close(endpoint: msgxfer.Endpoint) -> None:
    try:
        await endpoint.close()
    except msgxfer.CloseTimeout as error:
        logger.warning("%s", error)
    except msgxfer.Error as error:  # The peer went first, which is usual at shutdown.
        logger.debug("%s", error)


def _abort_dangling(loop: asyncio.AbstractEventLoop, endpoint: msgxfer.Endpoint, name: str) -> None:
    if not endpoint.closed:
        logger.warning("Closing dangling stream in %s", name)
    try:
        # A collection can happen in any thread, and in the middle of the loop's own work.
        loop.call_soon_threadsafe(endpoint.abort)
    except RuntimeError:  # The loop has closed.
        endpoint.abort()
