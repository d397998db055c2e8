"""request and serve: one caller, and 64 at once beside gRPC and ZeroMQ."""

import asyncio
import itertools
import pickle
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from . import message_kinds as kinds
from .contenders import Link, ours
from .echo import check_equal
from .processes import Side, run_pair
from .report import Row
from .settings import Settings

CALLERS = 64
BLOCK = 500
MESSAGES = [kinds.scalars(index) for index in range(200)]
GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.optimization_target", "throughput"),
]

Call = Callable[[Any], Awaitable[Any]]


async def _echo(request: Any) -> Any:
    return request


async def _serve_and_echo(link: Link) -> None:
    """Blocks of each kind take turns, and only one waits at a time."""
    while await link.recv():
        for _ in range(BLOCK):
            await link.send(await link.recv())
        serving = asyncio.create_task(link.serve(lambda request: request))
        await link.recv("done")
        serving.cancel()
        await asyncio.wait([serving])


async def _one_caller(link: Link, seconds: float) -> list[float]:
    bare, calls, clock = [], [], time.perf_counter
    block, end = list(itertools.islice(itertools.cycle(MESSAGES), BLOCK)), clock() + 2 * seconds
    while clock() < end:
        await link.send(True)
        for message in block:
            began = clock()
            await link.send(message)
            reply = await link.recv()
            bare.append(clock() - began)
        check_equal(reply, message)
        for message in block:
            began = clock()
            reply = await link.request(message)
            calls.append(clock() - began)
        check_equal(reply, message)
        await link.send(None, "done")
    await link.send(False)
    return [np.median(calls) * 1e6, np.median(bare) * 1e6]


@asynccontextmanager
async def served(side: Side, path: str, function: Any, call: str) -> AsyncIterator[Any]:
    """Serve `function` with msgxfer, and give the endpoint's method of that name."""
    async with ours(path).open(side) as link:
        serving = asyncio.create_task(link.serve(function))
        yield getattr(link, call)
    await serving


_open_ours = partial(served, function=_echo, call="request")


@asynccontextmanager
async def _meeting(path: str, local: str, tcp: str) -> AsyncIterator[str]:
    with TemporaryDirectory() as folder:
        yield f"{local}{folder}/socket" if path == "host" else tcp


@asynccontextmanager
async def grpc_channel(side: Side, path: str, kind: str, function: Any) -> AsyncIterator[Any]:
    """Serve `function` as a method of this kind, such as unary_unary. The client gets its stub."""
    import grpc

    if side.is_server:
        method = getattr(grpc, f"{kind}_rpc_method_handler")(function, pickle.loads, pickle.dumps)
        handlers = [grpc.method_handlers_generic_handler("s", {"m": method})]
        server = grpc.aio.server(handlers=handlers, options=GRPC_OPTIONS)
        async with _meeting(path, "unix:", "127.0.0.1:0") as address:
            port = server.add_insecure_port(address)
            await server.start()
            await side.swap(address if path == "host" else f"127.0.0.1:{port}")
            yield None
            await server.stop(1)
    else:
        async with grpc.aio.insecure_channel(await side.swap(), GRPC_OPTIONS) as channel:
            yield getattr(channel, kind)("/s/m", pickle.dumps, pickle.loads)


def _open_grpc(side: Side, path: str) -> AbstractAsyncContextManager[Call]:
    async def echo(request: Any, context: Any) -> Any:
        return request

    return grpc_channel(side, path, "unary_unary", echo)


@asynccontextmanager
async def _open_zmq(side: Side, path: str) -> AsyncIterator[Call]:
    import zmq.asyncio

    waiting: dict[int, asyncio.Future[Any]] = {}
    numbers, loop = itertools.count(), asyncio.get_running_loop()

    async def route() -> None:
        # One call at a time, which for a function that never waits is quicker than tasks.
        while True:
            peer, data = await sock.recv_multipart()
            number, request = pickle.loads(data)
            await sock.send_multipart([peer, pickle.dumps((number, await _echo(request)))])

    async def deal() -> None:
        while True:
            number, answer = pickle.loads(await sock.recv())
            waiting.pop(number).set_result(answer)

    async def call(request: Any) -> Any:
        answer = waiting[number := next(numbers)] = loop.create_future()
        await sock.send(pickle.dumps((number, request)))
        return await answer

    kind = zmq.ROUTER if side.is_server else zmq.DEALER
    with zmq.asyncio.Context() as context, context.socket(kind) as sock:
        sock.linger = 0
        async with _meeting(path, "ipc://", "tcp://127.0.0.1:*") as address:
            if side.is_server:
                sock.bind(address)
                await side.swap(sock.last_endpoint.decode())
            else:
                sock.connect(await side.swap())
            pump = asyncio.create_task(route() if side.is_server else deal())
            yield call
            pump.cancel()


async def _many_callers(side: Side, open_calls: Any, path: str, seconds: float) -> list[float]:
    async def caller(call: Call, end: float) -> int:
        for count, message in enumerate(itertools.cycle(MESSAGES), 1):
            reply = await call(message)
            if time.perf_counter() > end:
                check_equal(reply, message)
                return count
        raise AssertionError

    rate = 0.0
    async with open_calls(side, path) as call:
        for length in () if side.is_server else (seconds / 2, 2 * seconds):
            began = time.perf_counter()
            counts = await asyncio.gather(*(caller(call, began + length) for _ in range(CALLERS)))
            rate = sum(counts) / (time.perf_counter() - began)
        await side.swap()
    return [rate]


def client_of(program: Callable[..., Any], **arguments: Any) -> Any:
    return run_pair(partial(program, **arguments), env={"GRPC_VERBOSITY": "ERROR"})[1]


def run(settings: Settings) -> Iterator[Row]:
    seconds = settings.seconds
    for path in settings.paths:
        trial = partial(ours(path).run, _serve_and_echo, partial(_one_caller, seconds=seconds))
        call, bare = settings.interleave({"": lambda trial=trial: trial()[1]})[""]
        yield Row(f"one caller, {path}", "us", call, "a bare round trip", bare, "at most", 1.5)
        openers = {"msgxfer": _open_ours, "grpc.aio": _open_grpc, "pyzmq": _open_zmq}
        measure = partial(client_of, _many_callers, path=path, seconds=seconds)
        rates = settings.interleave({n: partial(measure, open_calls=o) for n, o in openers.items()})
        [own] = rates.pop("msgxfer")
        [best], name = max((rate, name) for name, rate in rates.items())
        yield Row(f"{CALLERS} callers, {path}", "calls/s", own, name, best, "at least", 3)
