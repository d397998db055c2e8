"""Two processes bounce arrays back and forth, checked and timed.

python examples/ping_pong.py                        both sides, over shared memory and TCP
python examples/ping_pong.py --file image.npy       the same, with your own array
python examples/ping_pong.py server 127.0.0.1:7000  one side in each terminal, or on each host
python examples/ping_pong.py client 127.0.0.1:7000
"""

import argparse
import asyncio
import statistics
import sys
import time
import tokenize

import numpy as np

import msgxfer

SECONDS_PER_ARRAY = 0.3
FEWEST_TRIPS = 5
ROW = "{:>28} {:>12} {:>12} {:>10}"


async def echo(endpoint: msgxfer.Endpoint) -> None:
    """The server's side. It is never told what dtype or shape to expect."""
    async for array in endpoint:
        await endpoint.send(array)


async def run_server(address: str) -> None:
    async with msgxfer.listen(address, echo) as listener:
        print("Listening on", listener.address, flush=True)
        await listener.serve_forever()


async def bounce(endpoint: msgxfer.Endpoint, array: np.ndarray) -> float:
    """The client's side. Returns the median one-way time, in seconds."""
    await endpoint.send(array)
    check(await endpoint.recv(), array)

    times: list[float] = []
    deadline = time.perf_counter() + SECONDS_PER_ARRAY
    while (start := time.perf_counter()) < deadline or len(times) < FEWEST_TRIPS:
        await endpoint.send(array)
        reply = await endpoint.recv()
        times.append(time.perf_counter() - start)
    check(reply, array)
    return statistics.median(times) / 2


def check(reply: np.ndarray, array: np.ndarray) -> None:
    same_kind = (reply.dtype, reply.shape) == (array.dtype, array.shape)
    if not same_kind or reply.tobytes("A") != array.tobytes("A"):  # As bytes, since NaN != NaN.
        raise RuntimeError(f"the {array.dtype} array of shape {array.shape} came back changed")


async def run_client(address: str, arrays: list[np.ndarray]) -> None:
    async with msgxfer.connect(address) as endpoint:
        print(f"Over {endpoint.transport}:")
        print(ROW.format("array", "bytes", "one way, us", "MB/s"))
        for array in arrays:
            seconds = await bounce(endpoint, array)
            figures = f"{seconds * 1e6:,.1f}", f"{array.nbytes / seconds / 1e6:,.1f}"
            print(ROW.format(f"{array.dtype} {array.shape}", f"{array.nbytes:,}", *figures))
    print("Every array came back with the same dtype, shape and values.\n", flush=True)


async def run_both(arrays: list[np.ndarray]) -> None:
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
            await run_client(f"shm://{address}", arrays)
        except msgxfer.ConnectError as error:
            print(f"Shared memory is unavailable: {error}\n")
        await run_client(f"tcp://{address}", arrays)
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()


def sample_arrays() -> list[np.ndarray]:
    rng = np.random.default_rng()
    return [
        rng.random(1),
        rng.integers(-1000, 1000, (2, 1024), np.int16),
        rng.random((128, 128), np.float32),
        rng.integers(0, 256, (512, 512, 4), np.uint8),
        rng.random((4096, 4096), np.float32),
    ]


def load_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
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
    parser.add_argument("address", nargs="?", default="127.0.0.1:7000", help="default: %(default)s")
    parser.add_argument("--file", help="a .npy file to bounce instead of the sample arrays")
    args = parser.parse_intermixed_args()

    if args.side == "server":
        if args.file is not None:
            parser.error("--file is for the client")
        program = run_server(args.address)
    else:
        arrays = sample_arrays() if args.file is None else [load_array(args.file)]
        program = run_client(args.address, arrays) if args.side else run_both(arrays)
    try:
        asyncio.run(program)
    except (msgxfer.Error, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
