"""The far side of `msgxfer bench`.

The client opens with `{"bench": DEVICE}`. The server answers `{"device": DEVICE}`, where it will
keep its arrays, or `{"error": TEXT}`. From then on it sends every message back.

A client that wants to stream adds `"stream": True`, and so does the answer of a server that can.
Runs of messages then follow, as `stream.py` describes.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import signal
import tempfile
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgxfer
from msgxfer.cli import stream
from msgxfer.cli.devices import array_module, parse_device
from msgxfer.cli.errors import CommandError, describe
from msgxfer.cli.tls import TlsSettings

_GREETING_TIME_LIMIT = 60  # Starting CUDA can take many seconds.


def loopback_address(transport: str, folder: str) -> str:
    if transport == "unix":
        return f"unix://{folder}/socket"
    return "127.0.0.1:0" if transport == "auto" else f"{transport}://127.0.0.1:0"


def device_to_ask_for(own: str, other: str) -> str | None:
    """The `device` to receive with. Between hosts' arrays it is left out, as programs leave it."""
    return None if own == other == "cpu" else own


async def greet(endpoint: msgxfer.Endpoint, device: str, *, streaming: bool) -> str:
    """Introduce a client, and return the server's device."""
    await endpoint.send({"bench": device, "stream": streaming})
    answer = None
    with contextlib.suppress(TimeoutError, msgxfer.EndpointClosed):
        answer = await asyncio.wait_for(endpoint.recv(), _GREETING_TIME_LIMIT)
    match answer:
        case {"device": str(server_device)} if server_device.isprintable():
            return server_device
        case {"error": str(reason)}:
            raise CommandError(f"the server can't take part: {reason!r}")
    raise CommandError(
        f"{endpoint.peer_address} is not a benchmark server; start `msgxfer bench --listen` there"
    )


async def _serve_client(endpoint: msgxfer.Endpoint, device: str | None) -> None:
    greeting = await endpoint.recv()
    try:
        if not isinstance(greeting, dict) or "bench" not in greeting:
            raise CommandError("this server is for `msgxfer bench --connect`")
        client_device = parse_device(str(greeting["bench"]))
        device = device or client_device
        array_module(device)
    except (CommandError, argparse.ArgumentTypeError) as error:
        await endpoint.send({"error": describe(error)})
        return
    streaming = greeting.get("stream") is True
    await endpoint.send({"device": device})
    asked_for = device_to_ask_for(device, client_device)
    try:
        while True:
            if streaming:
                await stream.receive_run(endpoint, asked_for)
            else:
                await endpoint.send(await endpoint.recv(device=asked_for))
    except msgxfer.ConnectionLost:
        endpoint.abort()  # An interrupted client is nothing to log.


async def serve(address: str, device: str | None, options: dict[str, Any]) -> None:
    async with msgxfer.listen(
        address, partial(_serve_client, device=device), **options
    ) as listener:
        print(f"Listening on {listener.address}; stop with Ctrl-C", flush=True)
        await listener.serve_forever()


@contextlib.contextmanager
def in_second_process(transport: str, options: dict[str, Any], tls: TlsSettings) -> Iterator[str]:
    """Run a server on this host, and yield its address."""
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        address = loopback_address(transport, folder)
        child = context.Process(target=_run_child, args=(address, options, tls, child_pipe))
        child.start()
        child_pipe.close()
        try:
            yield _await_address(pipe)
        finally:
            pipe.close()
            child.join(5)
            child.kill()


def _await_address(pipe: Connection) -> str:
    try:
        outcome = pipe.recv()
    except EOFError:
        raise CommandError("the server process ended before it listened") from None
    if isinstance(outcome, CommandError):
        raise outcome
    return str(outcome)


def _run_child(address: str, options: dict[str, Any], tls: TlsSettings, pipe: Connection) -> None:
    async def serve_until_pipe_closes() -> None:
        closed = asyncio.Event()
        asyncio.get_running_loop().add_reader(pipe, closed.set)
        handler = partial(_serve_client, device=None)
        async with msgxfer.listen(address, handler, **options, **tls.server_options()) as listener:
            pipe.send(listener.address)
            await closed.wait()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    logging.getLogger("msgxfer").setLevel(logging.ERROR)  # Its warnings would repeat the parent's.
    with contextlib.suppress(BrokenPipeError):
        try:
            asyncio.run(serve_until_pipe_closes())
        except (CommandError, msgxfer.Error) as error:
            pipe.send(CommandError(describe(error)))
