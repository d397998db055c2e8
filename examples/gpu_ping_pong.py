"""Two processes bounce GPU arrays back and forth. Needs CuPy and a GPU.

python examples/gpu_ping_pong.py                        both sides
python examples/gpu_ping_pong.py server 127.0.0.1:7000  one side in each terminal
python examples/gpu_ping_pong.py client 127.0.0.1:7000

Between two hosts, set the same secret MSGXFER_TOKEN on both. Give the server the address '*:7000',
and give the client the server's host name, as in node1:7000.

Each side adds 1 with a kernel and sends at once. Neither synchronizes: `send` comes after the
work on the current stream, and what `recv` and `recv_into` return is complete.
"""

import argparse
import asyncio
import os
import sys
import time

import numpy as np

import msgxfer

try:
    import cupy

    cupy.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError) as error:
    sys.exit(f"error: this example needs a GPU and CuPy ({error})")

ADDRESS = "127.0.0.1:7000"
TOKEN = os.environ.get("MSGXFER_TOKEN") or None
LENGTHS = [1, 2**14, 2**18, 2**22]


async def add_one(endpoint: msgxfer.Endpoint) -> None:
    async for array in endpoint:  # a CuPy array, on this process's current GPU
        array += 1
        await endpoint.send(array)


async def serve(address: str) -> None:
    async with msgxfer.listen(address, add_one, token=TOKEN) as listener:
        print("Listening on", listener.address, flush=True)
        await listener.serve_forever()


async def bounce(address: str, trips: int) -> None:
    async with msgxfer.connect(address, token=TOKEN) as endpoint:
        print(f"Over {endpoint.transport}:\n{'bytes':>12} {'one way, us':>12}")
        for length in LENGTHS:
            start = np.arange(length, dtype=np.int32)
            array = cupy.asarray(start)
            seconds = []
            for _ in range(trips):
                began = time.perf_counter()
                array += 1
                await endpoint.send(array)
                await endpoint.recv_into(array)
                seconds.append(time.perf_counter() - began)
            if not np.array_equal(array.get(), start + 2 * trips):
                raise RuntimeError(f"the array of {length} items came back wrong")
            print(f"{array.nbytes:>12,} {np.median(seconds) / 2 * 1e6:>12,.0f}")
    print("Every array came back with each side's additions.")


async def serve_and_bounce(trips: int) -> None:
    command = sys.executable, __file__, "server", "127.0.0.1:0"
    server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    assert server.stdout is not None
    try:
        words = (await server.stdout.readline()).split()
        if not words:
            raise RuntimeError("the server didn't start")
        await bounce(words[-1].decode(), trips)
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("side", nargs="?", choices=["server", "client"], help="default: both")
    parser.add_argument("address", nargs="?", default=ADDRESS, help=f"default: {ADDRESS}")
    parser.add_argument("--trips", type=int, default=50, help="per array; default: %(default)s")
    args = parser.parse_intermixed_args()
    if args.trips < 1:
        parser.error("--trips must be at least 1")
    try:
        if args.side == "server":
            asyncio.run(serve(args.address))
        elif args.side == "client":
            asyncio.run(bounce(args.address, args.trips))
        else:
            asyncio.run(serve_and_bounce(args.trips))
    except (msgxfer.Error, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
