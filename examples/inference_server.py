"""A model server that batches its clients' requests, and clients that meet timeouts and errors.

python examples/inference_server.py

The server runs on asyncio. The clients are plain threads in another process.
"""

import asyncio
import logging
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import msgxfer
from msgxfer import sync

FEATURES = 256
WEIGHTS = np.random.default_rng(0).standard_normal((FEATURES, 10))
LARGEST_BATCH = 16
SECONDS_PER_BATCH = 0.005
CLIENTS = 8
REQUESTS = 50


class Batcher:
    """Whatever comes while the model is busy makes up its next batch."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        # No more than `serve`'s concurrency for each connection can be in here.
        self._queue: asyncio.Queue[tuple[np.ndarray, asyncio.Future]] = asyncio.Queue()

    async def predict(self, request: dict) -> np.ndarray:
        # Checked here, so that one bad request can't fail a whole batch.
        if request["x"].shape != (FEATURES,):
            raise ValueError(f"x must have {FEATURES} features, not {request['x'].shape}")
        answer = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((request["x"], answer))
        return await answer

    async def run(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < LARGEST_BATCH and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            self.sizes.append(len(batch))
            await asyncio.sleep(SECONDS_PER_BATCH)  # As if a GPU were at work.
            logits = np.stack([x for x, _ in batch]) @ WEIGHTS
            for (_, answer), row in zip(batch, logits, strict=True):
                if not answer.cancelled():  # Its connection has ended.
                    answer.set_result(row)


def client(address: str, seed: int) -> Counter:
    outcomes: Counter = Counter()
    with sync.connect(address) as ep:
        for number, x in enumerate(np.random.default_rng(seed).random((REQUESTS, FEATURES))):
            is_hasty, is_malformed = number % 10 == 3, number == 7
            try:
                logits = ep.request(
                    {"x": x[1:] if is_malformed else x}, timeout=0.001 if is_hasty else 30
                )
            except TimeoutError:
                outcomes["timed out"] += 1  # Its late answer is dropped, and holds nothing.
            except msgxfer.RemoteError as error:
                outcomes[f"got {error.type_name}"] += 1
            else:
                outcomes["right" if np.allclose(logits, x @ WEIGHTS) else "WRONG"] += 1
    return outcomes


def run_clients(address: str) -> None:
    with ThreadPoolExecutor(CLIENTS) as threads:
        outcomes = sum(threads.map(client, [address] * CLIENTS, range(CLIENTS)), Counter())
    print(", ".join(f"{count} {what}" for what, count in sorted(outcomes.items())), flush=True)
    sys.exit("WRONG" in outcomes)


async def main() -> int | None:
    # Otherwise the server would log the traceback of each malformed request.
    logging.getLogger("msgxfer").setLevel(logging.CRITICAL)
    batcher = Batcher()
    batching = asyncio.create_task(batcher.run())
    async with msgxfer.listen("127.0.0.1:0", lambda ep: ep.serve(batcher.predict)) as listener:
        context = multiprocessing.get_context("spawn")
        clients = context.Process(target=run_clients, args=(listener.address,))
        clients.start()
        await asyncio.to_thread(clients.join)
    batching.cancel()
    print(f"{len(batcher.sizes)} batches, of {np.mean(batcher.sizes):.1f} requests on average")
    return clients.exitcode


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
