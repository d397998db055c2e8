"""A trainer pushes its weights to three workers, which load them in place. It needs PyTorch.

python examples/weight_sync.py

No worker holds a second copy of the model, and the tied embedding travels once. Each worker has a
heartbeat on the same connection, which the weights don't hold up.
"""

import asyncio
import multiprocessing
import sys
import time

import torch
from torch import nn

import msgxfer

WORKERS = 3
STEPS = 5
PROMPT = torch.arange(8)


def make_model() -> nn.Module:
    torch.set_num_threads(1)
    embedding, head = nn.Embedding(20_000, 256), nn.Linear(256, 20_000)
    head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Linear(256, 256), nn.GELU(), head)


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    """Take a step, and return what the model then makes of the prompt."""
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(PROMPT), PROMPT + 1).backward()
    optimizer.step()
    return model(PROMPT).detach()


async def work(address: str) -> None:
    model = make_model().requires_grad_(False)
    async with msgxfer.connect(address) as trainer:
        heartbeat = asyncio.create_task(trainer.serve(lambda _: "alive", "heartbeat"))
        for _ in range(STEPS):
            update = await trainer.recv_into({"weights": model.state_dict()})
            await trainer.send({"step": update["step"], "output": model(PROMPT)})
        await heartbeat


def run_worker(address: str) -> None:
    asyncio.run(work(address))


async def check_pulse(worker: msgxfer.Endpoint, delays: list[float]) -> None:
    while True:
        began = time.perf_counter()
        async with asyncio.timeout(30):
            await worker.request(None, "heartbeat")
        delays.append(time.perf_counter() - began)
        await asyncio.sleep(0.005)


async def main() -> None:
    model, delays = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    context = multiprocessing.get_context("spawn")
    async with msgxfer.listen("127.0.0.1:0") as listener:
        for _ in range(WORKERS):
            context.Process(target=run_worker, args=(listener.address,)).start()
        workers = [await listener.accept() for _ in range(WORKERS)]
    async with asyncio.TaskGroup() as group:
        pulses = [group.create_task(check_pulse(worker, delays)) for worker in workers]
        for step in range(STEPS):
            expected = await asyncio.to_thread(train, model, optimizer)
            update = {"step": step, "weights": model.state_dict()}
            await asyncio.gather(*(worker.send(update) for worker in workers))
            for worker in workers:
                reply = await worker.recv()
                if reply["step"] != step or not torch.allclose(
                    reply["output"], expected, atol=1e-5
                ):
                    sys.exit(f"a worker's output differs at step {step}")
        for pulse in pulses:
            pulse.cancel()
    for worker in workers:
        await worker.close()
    print(f"{WORKERS} workers gave the trainer's outputs after each of {STEPS} steps.")
    print(f"The slowest of {len(delays)} heartbeats took {1000 * max(delays):.0f} ms.")


if __name__ == "__main__":
    asyncio.run(main())
    processes = multiprocessing.active_children()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
