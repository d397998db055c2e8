"""Worker processes fit one linear model together, each with its own share of the data.

python examples/parameter_server.py

The server sends a dict of arrays, and each worker answers with a registered dataclass. The fit is
checked against the model that made the data.
"""

import asyncio
import dataclasses
import multiprocessing
import sys

import numpy as np

import msgxfer

WORKERS = 3
ROUNDS = 60
FEATURES = 32
OUTPUTS = 4
LEARNING_RATE = 0.5

Parameters = dict[str, np.ndarray]


@msgxfer.register
@dataclasses.dataclass
class Update:
    gradients: Parameters
    samples: int


def true_parameters() -> Parameters:
    rng = np.random.default_rng(0)
    return {"weight": rng.normal(size=(FEATURES, OUTPUTS)), "bias": rng.normal(size=OUTPUTS)}


def predict(parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
    return inputs @ parameters["weight"] + parameters["bias"]


async def work(address: str, rank: int) -> None:
    inputs = np.random.default_rng(1 + rank).normal(size=(200 * (1 + rank), FEATURES))
    targets = predict(true_parameters(), inputs)
    async with msgxfer.connect(address) as server:
        async for parameters in server:  # Ends when the server closes.
            errors = predict(parameters, inputs) - targets
            gradients = {"weight": inputs.T @ errors, "bias": errors.sum(axis=0)}
            await server.send(Update(gradients, len(inputs)))


def worker_process(address: str, rank: int) -> None:
    asyncio.run(work(address, rank))


async def ask(worker: msgxfer.Endpoint, parameters: Parameters) -> Update:
    await worker.send(parameters)
    return await worker.recv()


async def train(listener: msgxfer.Listener) -> Parameters:
    parameters = {"weight": np.zeros((FEATURES, OUTPUTS)), "bias": np.zeros(OUTPUTS)}
    workers = [await listener.accept() for _ in range(WORKERS)]
    for _ in range(ROUNDS):
        updates = await asyncio.gather(*(ask(worker, parameters) for worker in workers))
        samples = sum(update.samples for update in updates)
        for name, values in parameters.items():
            values -= LEARNING_RATE * sum(update.gradients[name] for update in updates) / samples
    for worker in workers:
        await worker.close()
    return parameters


async def main() -> None:
    workers = []
    async with msgxfer.listen("127.0.0.1:0") as listener:
        for rank in range(WORKERS):
            worker = multiprocessing.get_context("spawn").Process(
                target=worker_process, args=(listener.address, rank), daemon=True
            )
            worker.start()
            workers.append(worker)
        fitted = await train(listener)
    await asyncio.gather(*(asyncio.to_thread(worker.join) for worker in workers))

    error = max(np.abs(fitted[name] - true).max() for name, true in true_parameters().items())
    if any(worker.exitcode for worker in workers) or not error < 1e-6:
        sys.exit(f"A worker failed, or the fit is off (by {error:.1e}).")
    print(f"After {ROUNDS} rounds, {WORKERS} workers match the true model to {error:.1e}.")


if __name__ == "__main__":
    asyncio.run(main())
