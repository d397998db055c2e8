"""The front and the worker as processes, with an HTTP client. No model is downloaded."""

import contextlib
import itertools
import json
import re
import signal
import socket
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.commands import PATIENCE, server, without_modules

EXAMPLE = Path(__file__).parents[2] / "examples/inference_server.py"


class Service:
    def __init__(self, cleanup, env):
        self._cleanup, self._env = cleanup, env
        # Held, so that no other test is given the port between two workers.
        holder = cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._address = f"127.0.0.1:{holder.getsockname()[1]}"

    def start_worker(self, *options):
        running = server(EXAMPLE, "worker", "--worker", self._address, *options, **self._env)
        self.worker, self._address = self._cleanup.enter_context(running)

    def start_front(self, *options):
        running = server(EXAMPLE, "front", "--worker", self._address, "--port", 0, *options)
        _, url = self._cleanup.enter_context(running)
        client = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self._client = self._cleanup.enter_context(client)

    def ask(self, prompt, tokens):
        query = {"prompt": prompt, "tokens": tokens}
        with self._client.stream("GET", "/generate", params=query) as response:
            yield from map(json.loads, response.raise_for_status().iter_lines())


@pytest.fixture
def service(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Service(cleanup, without_modules(tmp_path, "transformers"))


def answer_to(letter, count):
    first = string.ascii_lowercase.index(letter) + 1
    letters = itertools.islice(itertools.cycle(string.ascii_lowercase), first, first + count)
    return [*({"text": each} for each in letters), {"done": True}]


def test_answers_are_batched_and_end_when_their_clients_hang_up(service):
    service.start_worker()
    service.start_front()
    lines = service.ask("a", 1000)
    assert next(lines) == {"text": "b"}
    lines.close()
    made = re.fullmatch(r"ended after (\d+) of 1000 tokens\n", service.worker.stdout.readline())
    assert int(made[1]) < 1000

    [refusal] = service.ask("a", 5000)
    assert "at most 1024 tokens" in refusal["error"]

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda letter: list(service.ask(letter, 100)), "abcdefgh"))
    assert answers == [answer_to(letter, 100) for letter in "abcdefgh"]
    service.worker.terminate()
    totals = re.search(r"made (\d+) tokens in (\d+) steps", service.worker.stdout.read())
    assert int(totals[1]) - int(totals[2]) > 400


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "restarted"])
def test_an_answer_goes_on_with_the_next_worker(service, ending):
    service.start_worker("--drain", 0.05)
    service.start_front()
    lines = service.ask("a", 200)
    first = next(lines)
    service.worker.send_signal(ending)
    assert "200 of 200" not in service.worker.stdout.read()
    service.worker.wait()
    service.start_worker()
    assert [first, *lines] == answer_to("a", 200)


def test_a_worker_that_ends_finishes_its_answers_and_the_front_tells_of_the_rest(service):
    service.start_worker()
    service.start_front("--patience", 0.1)
    lines = service.ask("a", 100)
    first = next(lines)
    service.worker.terminate()
    assert [first, *lines] == answer_to("a", 100)
    assert service.worker.wait() == 0
    [failure] = service.ask("a", 1)
    assert "refused" in failure["error"].lower()
