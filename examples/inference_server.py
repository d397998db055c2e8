"""A language model in a worker process, behind a FastAPI front that streams its tokens.

pip install fastapi uvicorn torch transformers
python examples/inference_server.py worker
python examples/inference_server.py front
curl -N '127.0.0.1:8000/generate?prompt=The+harbour+was&tokens=200'

Hang up, and the worker stops. Restart or kill the worker, and the answer goes on where it was.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import signal
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import msgxfer

LARGEST_BATCH = 16
LONGEST_TEXT = 1024  # In tokens, with the prompt.
ATTEMPTS = 3  # A request may be what kills the worker.


class Transformer:
    """To stay short, it decodes greedily and keeps no key-value cache."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        self.encode, self.decode = tokenizer.encode, tokenizer.decode
        self._model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)

    def next_tokens(self, texts: list[list[int]]) -> list[int]:
        import torch

        # A causal model never looks at the padding on its right.
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
        states = self._model.base_model(padded).last_hidden_state
        last = states[range(len(texts)), [len(text) - 1 for text in texts]]
        return self._model.get_output_embeddings()(last).argmax(-1).tolist()


class TinyModel:
    """It knows the alphabet."""

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, tokens: list[int]) -> str:
        return "".join(map(chr, tokens))

    def next_tokens(self, texts: list[list[int]]) -> list[int]:
        time.sleep(0.005)  # As if a GPU were at work.
        return [ord("a") + (text[-1] + 1 - ord("a")) % 26 for text in texts]


class Batcher:
    """Each step of the model adds a token to all the answers that wait for one."""

    def __init__(self, model: Transformer | TinyModel) -> None:
        self._model = model
        self._queue: asyncio.Queue[tuple[list[int], asyncio.Future[int]]] = asyncio.Queue()
        self.steps = self.tokens = 0

    async def generate(self, request: dict) -> AsyncIterator[dict]:
        prompt, made = self._model.encode(request["prompt"]), request["made"]
        # Checked here, so that one bad request can't fail a whole batch.
        if not 0 < len(prompt) <= LONGEST_TEXT - request["tokens"]:
            raise ValueError(f"give a prompt, and ask for at most {LONGEST_TEXT} tokens with it")
        try:
            while len(made) < request["tokens"]:
                token = asyncio.get_running_loop().create_future()
                self._queue.put_nowait((prompt + made, token))
                shown = self._text_of(made)
                made.append(await token)
                yield {"token": made[-1], "text": self._text_of(made)[len(shown) :]}
        finally:
            print(f"ended after {len(made)} of {request['tokens']} tokens", flush=True)

    async def run(self) -> None:
        while True:
            batch = [await self._queue.get()]
            await asyncio.sleep(0.001)  # For the others to join.
            while len(batch) < LARGEST_BATCH and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            tokens = await asyncio.to_thread(self._model.next_tokens, [text for text, _ in batch])
            self.steps, self.tokens = self.steps + 1, self.tokens + len(batch)
            for (_, future), token in zip(batch, tokens, strict=True):
                if not future.cancelled():  # Its reader has left.
                    future.set_result(token)

    def _text_of(self, tokens: list[int]) -> str:
        return self._model.decode(tokens).rstrip("\ufffd")  # A character can take several tokens.


async def run_worker(args: argparse.Namespace) -> None:
    has_transformers = importlib.util.find_spec("transformers") is not None
    batcher = Batcher(Transformer(args.model) if has_transformers else TinyModel())
    name = args.model if has_transformers else "a tiny built-in model, as transformers is missing"
    should_end = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, should_end.set)
    listener = msgxfer.listen(args.worker, lambda ep: ep.serve(batcher.generate))
    async with listener, asyncio.TaskGroup() as tasks:
        batching = tasks.create_task(batcher.run())
        print(f"Listening on {listener.address}; running {name}", flush=True)
        await should_end.wait()
        await listener.close(drain=args.drain)
        batching.cancel()
    print(f"made {batcher.tokens} tokens in {batcher.steps} steps")


class Worker:
    """The front's side of it. All HTTP requests share one connection."""

    def __init__(self, address: str, patience: float) -> None:
        self._connect = lambda: asyncio.ensure_future(msgxfer.connect(address, retry_for=patience))
        self._connection: asyncio.Future[msgxfer.Endpoint] | None = None

    async def answer(self, prompt: str, tokens: int) -> AsyncIterator[str]:
        """Lines of JSON. The last always says whether the answer is whole."""
        request = {"prompt": prompt, "tokens": tokens, "made": []}
        for _ in range(ATTEMPTS):
            connection = self._connection = self._connection or self._connect()
            try:
                ep = await asyncio.shield(connection)
                async for item in ep.stream(request):
                    request["made"].append(item["token"])
                    yield json.dumps({"text": item["text"]}) + "\n"
                last = {"done": True}
                break
            except (ConnectionError, TimeoutError) as error:  # A crash or a restart.
                last = {"error": str(error)}
                if self._connection is connection:
                    self._connection = None
            except msgxfer.RemoteError as error:
                last = {"error": error.message}
                break
        yield json.dumps(last) + "\n"


async def run_front(args: argparse.Namespace) -> None:
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app, worker = FastAPI(), Worker(args.worker, args.patience)

    class Lines(StreamingResponse):
        async def stream_response(self, send: Any) -> None:
            # After a disconnect, Starlette may leave the generator to the garbage collector.
            async with contextlib.aclosing(self.body_iterator):
                await super().stream_response(send)

    @app.get("/generate")
    async def generate(prompt: str, tokens: int = 50) -> StreamingResponse:
        return Lines(worker.answer(prompt, tokens), media_type="application/x-ndjson")

    with socket.create_server(("127.0.0.1", args.port)) as listening:
        print(f"Listening on http://127.0.0.1:{listening.getsockname()[1]}", flush=True)
        await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listening])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("role", choices=["worker", "front"])
    add("--worker", default="127.0.0.1:5000", help="the worker's address")
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    add("--drain", type=float, default=10, help="seconds for answers to finish as the worker ends")
    add("--port", type=int, default=8000, help="the front's HTTP port")
    add("--patience", type=float, default=20, help="seconds for each attempt to reach the worker")
    args = parser.parse_args()
    asyncio.run(run_worker(args) if args.role == "worker" else run_front(args))
