"""A learner publishes its weights, and three actors load them in place. It needs PyTorch.

python examples/weight_sync.py

The learner copies the model once for each step, however many actors there are. One actor is slow.
It skips to the newest weights each time, and holds up neither the learner nor the other actors.
"""

import multiprocessing
import sys
import time

import torch
from torch import nn

from msgxfer import sync

PAUSES = (0.0, 0.0, 0.5)
STEPS = 20
PROMPT = torch.arange(8)


def make_model() -> nn.Module:
    torch.set_num_threads(1)
    embedding, head = nn.Embedding(20_000, 256), nn.Linear(256, 20_000)
    head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Linear(256, 256), nn.GELU(), head)


def act(address: str, pause: float, ready) -> None:
    model, step = make_model().requires_grad_(False), 0
    with sync.Subscriber(address) as weights:
        ready.wait()
        while step < STEPS:
            update = weights.recv_into({"weights": model.state_dict()})
            step = update["step"]
            if not torch.allclose(model(PROMPT), update["output"], atol=1e-5):
                sys.exit(f"an actor's output differs at step {step}")
            time.sleep(pause)
        print(f"An actor that pauses for {pause} s skipped {weights.skipped} of {step} steps.")


def main() -> None:
    model, context = make_model(), multiprocessing.get_context("spawn")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ready = context.Barrier(len(PAUSES) + 1, timeout=60)
    with sync.Publisher("127.0.0.1:0") as weights:
        actors = [context.Process(target=act, args=(weights.address, p, ready)) for p in PAUSES]
        for actor in actors:
            actor.start()
        ready.wait()
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(PROMPT), PROMPT + 1).backward()
            optimizer.step()
            output = model(PROMPT).detach()
            weights.publish({"step": step, "weights": model.state_dict(), "output": output})
    for actor in actors:
        actor.join()
    if any(actor.exitcode for actor in actors):
        sys.exit("An actor failed.")
    print(f"{len(actors)} actors gave the learner's outputs, up to step {STEPS}.")


if __name__ == "__main__":
    main()
