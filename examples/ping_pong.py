"""Two processes bounce arrays, dicts and tuples back and forth, checked and timed.

python examples/ping_pong.py                        both sides, over shared memory and TCP
python examples/ping_pong.py --file image.npy       the same, with your own array
python examples/ping_pong.py server 127.0.0.1:7000  one side in each terminal
python examples/ping_pong.py client 127.0.0.1:7000

Between two hosts, set the same secret MSGXFER_TOKEN on both. Give the server the address '*:7000',
and give the client the server's host name, as in node1:7000.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
import tokenize
from typing import Any

import numpy as np

import msgxfer

ADDRESS = "127.0.0.1:7000"
TOKEN = os.environ.get("MSGXFER_TOKEN") or None
SECONDS_PER_MESSAGE = 0.3
FEWEST_TRIPS = 5
ROW = "{:>32} {:>12} {:>12} {:>10}"


async def echo(endpoint: msgxfer.Endpoint) -> None:
    """The server's side. It is never told what type, dtype or shape to expect."""
    async for message in endpoint:
        await endpoint.send(message)


async def run_server(address: str) -> None:
    async with msgxfer.listen(address, echo, token=TOKEN) as listener:
        print("Listening on", listener.address, flush=True)
        await listener.serve_forever()


async def bounce(endpoint: msgxfer.Endpoint, name: str, message: Any) -> float:
    """The client's side. Returns the median one-way time, in seconds."""
    await endpoint.send(message)
    first_reply = await endpoint.recv()

    times: list[float] = []
    deadline = time.perf_counter() + SECONDS_PER_MESSAGE
    while (start := time.perf_counter()) < deadline or len(times) < FEWEST_TRIPS:
        await endpoint.send(message)
        reply = await endpoint.recv()
        times.append(time.perf_counter() - start)
    if not (is_same(first_reply, message) and is_same(reply, message)):
        raise RuntimeError(f"the message came back changed: {name}")
    return statistics.median(times) / 2


def is_same(reply: Any, sent: Any) -> bool:
    if type(reply) is not type(sent):
        return False
    if isinstance(sent, dict):
        return is_same(tuple(reply.items()), tuple(sent.items()))
    if isinstance(sent, tuple):
        return len(reply) == len(sent) and all(map(is_same, reply, sent))
    if isinstance(sent, np.ndarray):
        same_kind = (reply.dtype, reply.shape) == (sent.dtype, sent.shape)
        if fields := sent.dtype.names:  # One by one, since the padding between them doesn't travel.
            return same_kind and all(is_same(reply[name], sent[name]) for name in fields)
        return same_kind and reply.tobytes("A") == sent.tobytes("A")  # As bytes, since NaN != NaN.
    return reply == sent


async def run_client(address: str, messages: dict[str, Any]) -> None:
    async with msgxfer.connect(address, token=TOKEN) as endpoint:
        print(f"Over {endpoint.transport}:")
        print(ROW.format("message", "one way, us", "bytes", "MB/s"))
        for name, message in messages.items():
            seconds = await bounce(endpoint, name, message)
            volume = "-", "-"
            if isinstance(message, np.ndarray):
                volume = f"{message.nbytes:,}", f"{message.nbytes / seconds / 1e6:,.1f}"
            print(ROW.format(name, f"{seconds * 1e6:,.1f}", *volume))
    print("Every message came back with the same types, dtypes, shapes and values.\n", flush=True)


async def run_both(messages: dict[str, Any]) -> None:
    server = await asyncio.create_subprocess_exec(
        sys.executable, __file__, "server", "127.0.0.1:0", stdout=asyncio.subprocess.PIPE
    )
    try:
        assert server.stdout is not None
        if not (greeting := await server.stdout.readline()):
            raise RuntimeError("the server didn't start")
        address = greeting.decode().split()[-1]
        # A bare address would pick the best path by itself. A scheme insists on one.
        try:
            await run_client(f"shm://{address}", messages)
        except msgxfer.ConnectError as error:
            print(f"Shared memory is unavailable: {error}\n")
        await run_client(f"tcp://{address}", messages)
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()


def by_description(*arrays: np.ndarray) -> dict[str, Any]:
    names = [f"{array.dtype} {array.shape}" for array in arrays]
    short = [name if len(name) <= 32 else "..." + name[-29:] for name in names]
    return dict(zip(short, arrays, strict=True))


def sample_messages() -> dict[str, Any]:
    rng = np.random.default_rng()
    return {
        "dict of scalars": {"step": 1200, "loss": 0.25, "done": False, "phase": "train"},
        "dict of a frame and its time": {"frame": rng.random(64, np.float32), "t": time.time()},
        "tuple of an environment step": (rng.random(17), np.float32(1), False, True, {"lives": 3}),
    } | by_description(
        rng.random(1),
        rng.integers(-1000, 1000, (2, 1024), np.int16),
        rng.random((128, 128), np.float32),
        rng.integers(0, 256, (512, 512, 4), np.uint8),
        rng.random((4096, 4096), np.float32),
    )


def load_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            # NumPy's default limit on a header is passed by a table of a few hundred columns.
            return np.lib.format.read_array(file, allow_pickle=False, max_header_size=2**22)
    except OSError as error:
        sys.exit(f"error: can't read {path}: {error.strerror or error}")
    except (ValueError, MemoryError, tokenize.TokenError) as error:
        sys.exit(
            f"error: {path} is not a usable .npy file ({error}). "
            "Write one array, without Python objects in it, with numpy.save."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("side", nargs="?", choices=["server", "client"], help="default: both")
    parser.add_argument("address", nargs="?", default=ADDRESS, help=f"default: {ADDRESS}")
    parser.add_argument("--file", help="a .npy file to bounce instead of the samples")
    args = parser.parse_intermixed_args()

    if args.side == "server":
        if args.file is not None:
            parser.error("--file is for the client")
        program = run_server(args.address)
    else:
        messages = sample_messages() if args.file is None else by_description(load_array(args.file))
        program = run_client(args.address, messages) if args.side else run_both(messages)
    try:
        asyncio.run(program)
    except (msgxfer.Error, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
