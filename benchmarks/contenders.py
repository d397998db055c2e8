"""Each library behind the same two calls, `send(array)` and `recv()`, at its best settings."""

import asyncio
import functools
import math
import os
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

import msgxfer

from .processes import Side, run_pair

Link = Any  # A msgxfer endpoint, or a peer's stand-in with `send` and `recv`.
Work = Callable[[Link], Awaitable[Any]]

PATHS = ("host", "tcp")
ADDRESSES = {"host": "127.0.0.1:0", "tcp": "tcp://127.0.0.1:0", "ucx": "ucx://127.0.0.1:0"}


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[Side], AbstractAsyncContextManager[Link]]
    env: Mapping[str, str] = field(default_factory=dict)
    largest_size: float = math.inf
    launch: Callable[..., tuple[Any, Any]] = run_pair

    def run(self, server: Work, client: Work, **options: Any) -> tuple[Any, Any]:
        """Connect two fresh processes, and return what `server` and `client` return."""
        program = partial(_work_on_link, self.open, server, client)
        return self.launch(program, env=self.env, **options)


async def _work_on_link(
    open_link: Callable[[Side], AbstractAsyncContextManager[Link]],
    server: Work,
    client: Work,
    side: Side,
) -> Any:
    async with open_link(side) as link:
        await side.swap()
        result = await (server if side.is_server else client)(link)
        await side.swap()  # Some peers drop what is in flight when they close.
        return result


def ours(path: str, **options: Any) -> Contender:
    name = " ".join(["msgxfer", path, *(f"{key}={value}" for key, value in options.items())])
    return Contender(name, partial(_open_one_endpoint, path=path, **options))


def ours_fanned_in(path: str, count: int) -> Contender:
    """Its link is a list of `count` endpoints, all connected to one listener."""
    return Contender(f"msgxfer {path} x{count}", partial(_open_endpoints, path=path, count=count))


def ours_at_a_path() -> Contender:
    return Contender("msgxfer shm:///path", _open_at_a_path, largest_size=1 << 20)


@asynccontextmanager
async def _open_at_a_path(side: Side) -> AsyncIterator[Link]:
    with TemporaryDirectory() as folder:
        async with _open_one_endpoint(side, path="host", at=f"shm://{folder}/socket") as endpoint:
            yield endpoint


@asynccontextmanager
async def _open_endpoints(
    side: Side, path: str, count: int, at: str | None = None, **options: Any
) -> AsyncIterator[list[Link]]:
    """Make `count` msgxfer connections to one listener."""
    if side.is_server:
        async with msgxfer.listen(at or ADDRESSES[path], **options) as listener:
            await side.swap(listener.address)
            endpoints = [await listener.accept() for _ in range(count)]
    else:
        address = await side.swap()
        endpoints = [await msgxfer.connect(address, **options) for _ in range(count)]
    try:
        if path == "host" and endpoints[0].transport != "shm":
            raise RuntimeError("shared memory is unavailable; `msgxfer info` says why")
        yield endpoints
    finally:
        for endpoint in endpoints:
            await endpoint.close()


@asynccontextmanager
async def _open_one_endpoint(side: Side, **options: Any) -> AsyncIterator[Link]:
    async with _open_endpoints(side, count=1, **options) as [endpoint]:
        yield endpoint


# ucxx and pyzmq move bare bytes, so they get the cheapest description of an array that works:
# a cached header of fixed size, then the payload from and into its own buffer.
_HEADER_SIZE = 64


@functools.cache
def _pack_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return pickle.dumps((dtype.str, shape)).ljust(_HEADER_SIZE)


@functools.cache
def _unpack_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    dtype, shape = pickle.loads(header)
    return shape, np.dtype(dtype)


def _ucxx_tagged(endpoint: Any) -> Link:
    header = bytearray(_HEADER_SIZE)

    async def send(array: Any) -> None:
        await endpoint.send(_pack_header(array.dtype, array.shape))
        await endpoint.send(array)

    async def recv() -> Any:
        await endpoint.recv(header)
        array = np.empty(*_unpack_header(bytes(header)))
        await endpoint.recv(array)
        return array

    return SimpleNamespace(send=send, recv=recv)


def _ucxx_active(endpoint: Any) -> Link:
    async def send(array: Any) -> None:
        await endpoint.am_send(_pack_header(array.dtype, array.shape) + array.tobytes())

    async def recv() -> Any:
        data = await endpoint.am_recv()
        return np.ndarray(*_unpack_header(bytes(data[:_HEADER_SIZE])), data, _HEADER_SIZE)

    return SimpleNamespace(send=send, recv=recv)


@asynccontextmanager
async def _open_ucxx(side: Side, wrap: Callable[[Any], Link]) -> AsyncIterator[Link]:
    import ucxx

    ucxx.init(progress_mode="polling")  # Faster than "blocking" and "thread" at every size.
    # By worker address, because a ucxx listener would bind every interface.
    peer = ucxx.get_ucx_address_from_buffer(await side.swap(bytes(ucxx.get_worker_address())))
    endpoint = await ucxx.create_endpoint_from_worker_address(peer, endpoint_error_handling=False)
    # The tags that `create_endpoint` would have agreed on, which spare hashing one per call.
    endpoint._tags = {"msg_send": int(side.is_server), "msg_recv": int(not side.is_server)}
    yield wrap(endpoint)


def ucxx_peers(path: str) -> list[Contender]:
    env = {
        "UCX_NET_DEVICES": "lo",
        "UCX_MM_ERROR_HANDLING": "y",
        "UCX_RNDV_FRAG_MEM_TYPE": "host",
        "UCX_TCP_TX_SEG_SIZE": "64K",  # Several times faster than the default on large arrays.
        "UCX_TLS": "tcp" if path == "tcp" else "all",
        "UCX_WARN_UNUSED_ENV_VARS": "n",
    }
    return [
        Contender(f"ucxx {path}", partial(_open_ucxx, wrap=_ucxx_tagged), env),
        # Header and payload in one active message: quicker, until its copy starts to count.
        Contender(f"ucxx AM {path}", partial(_open_ucxx, wrap=_ucxx_active), env, 64 << 10),
    ]


def _zmq_arrays(socket: Any) -> Link:
    async def send(array: Any) -> None:
        header = _pack_header(array.dtype, array.shape)
        if array.nbytes < socket.copy_threshold:
            await socket.send(header + array.tobytes())  # One frame is quicker than two.
        else:
            await socket.send_multipart([header, array], copy=False)

    async def recv() -> Any:
        data = await socket.recv()
        shape, dtype = _unpack_header(data[:_HEADER_SIZE])
        if len(data) > _HEADER_SIZE or 0 in shape:
            return np.ndarray(shape, dtype, data, _HEADER_SIZE)
        return np.ndarray(shape, dtype, (await socket.recv(copy=False)).buffer)

    return SimpleNamespace(send=send, recv=recv)


def _zmq_pickles(socket: Any) -> Link:
    # In band: for small arrays, a frame each is slower.
    async def send(message: Any) -> None:
        await socket.send(pickle.dumps(message, protocol=5), copy=False)

    async def recv() -> Any:
        return pickle.loads(await socket.recv())

    return SimpleNamespace(send=send, recv=recv)


@asynccontextmanager
async def _open_zmq(side: Side, scheme: str, wrap: Callable[[Any], Link]) -> AsyncIterator[Link]:
    import zmq
    import zmq.asyncio

    with (
        TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        socket.linger = 0
        if side.is_server:
            place = os.path.join(folder, "socket") if scheme == "ipc" else "127.0.0.1:0"
            socket.bind(f"{scheme}://{place}")
            await side.swap(socket.get_string(zmq.LAST_ENDPOINT))
        else:
            socket.connect(await side.swap())
        yield wrap(socket)


def zmq_peers(path: str, *, pickled: bool = False) -> list[Contender]:
    name, wrap = ("pickle pyzmq", _zmq_pickles) if pickled else ("pyzmq", _zmq_arrays)
    return [
        Contender(f"{name} {scheme}", partial(_open_zmq, scheme=scheme, wrap=wrap))
        for scheme in (("ipc", "tcp") if path == "host" else ("tcp",))
    ]


@asynccontextmanager
async def _open_dask(side: Side) -> AsyncIterator[Link]:

    from distributed.comm import connect, listen
    from distributed.protocol import to_serialize

    if side.is_server:
        accepted: asyncio.Queue[Any] = asyncio.Queue()
        listener = await listen("tcp://127.0.0.1:0", accepted.put)
        await side.swap(listener.contact_address)
        comm = await accepted.get()
        listener.stop()
    else:
        comm = await connect(await side.swap())
    comm.allow_offload = False  # A thread only adds to the time when nothing is compressed.

    async def recv() -> Any:
        return (await comm.read())["array"]

    try:
        yield SimpleNamespace(send=lambda x: comm.write({"array": to_serialize(x)}), recv=recv)
    finally:
        comm.abort()


DASK_PEER = Contender("Dask tcp", _open_dask)
