"""An answer is the value at the moment that its function returned it."""

import asyncio
import contextvars
import sys
import threading

import numpy as np
import pytest

from msgxfer import sync
from msgxfer.system import intrinsics
from tests.support.data import CLOG, KiB, MiB
from tests.support.fixtures import only
from tests.support.memory import PeakMemory


def torch():
    """Imported late, since each child process imports this file."""
    return pytest.importorskip("torch")


def ones_tensor(nbytes):
    return torch().ones(nbytes, dtype=torch().uint8)


# What a function returns, given the array that it has just refilled.
FORMS = {
    "itself": lambda buffer: buffer,
    "view": lambda buffer: buffer[1:],
    "strided": lambda buffer: buffer[::2],
    "tensor": lambda buffer: torch().from_numpy(buffer),
    "memoryview": memoryview,
    "among fresh ones": lambda buffer: {"fresh": buffer.copy(), "kept": buffer, "n": 1},
}


def values_in(answer):
    arrays = [answer["fresh"], answer["kept"]] if isinstance(answer, dict) else [answer]
    return {int(extreme) for array in arrays for extreme in (array.min(), array.max())}


def refiller(nbytes, form="itself"):
    buffer = np.empty(nbytes, np.uint8)

    def refill(number):
        buffer[:] = number
        return FORMS[form](buffer)

    return refill


async def assert_each_gets_its_own(clients):
    calls = [client.request(number) for number, client in enumerate(clients)]
    assert [values_in(each) for each in await asyncio.gather(*calls)] == [
        {number} for number in range(len(clients))
    ]


@pytest.mark.parametrize("nbytes", [300 * KiB, 4 * MiB])
async def test_one_buffer_for_requests_at_once(pair, serving, nbytes):
    await serving(pair[1], refiller(nbytes))
    await assert_each_gets_its_own([pair[0]] * 8)


@only("shm", "tcp")
@pytest.mark.asyncio_only
@pytest.mark.parametrize("form", FORMS)
async def test_in_any_form_from_an_async_function_to_two_clients(link, serving, form):
    if form == "tensor":
        torch()
    refill = refiller(4 * MiB, form)

    async def function(number):
        await asyncio.sleep(0)
        return refill(number)

    pairs = [await link.pair() for _ in range(2)]
    for _, server in pairs:
        await serving(server, function, concurrency=1)
    await assert_each_gets_its_own([client for client, _ in pairs] * 4)


@only("shm")
@pytest.mark.asyncio_only
@pytest.mark.parametrize("detach", [lambda w: w, lambda w: w.detach(), lambda w: w.numpy()])
async def test_weights_that_are_updated_in_place(pair, serving, detach):
    weights = torch().zeros(CLOG // 8)
    await serving(pair[1], lambda _: detach(weights.add_(1)))
    answers = await asyncio.gather(*[pair[0].request(None) for _ in range(3)])
    assert [values_in(answer) for answer in answers] == [{1}, {2}, {3}]


@pytest.mark.skipif(
    "t" in sys.abiflags, reason="only a GIL keeps the next thread out once the lock is released"
)
@pytest.mark.parametrize("scheme", ["shm", "tcp"])
def test_threads_that_take_turns_at_one_buffer(scheme):
    refill, turn, wrong = refiller(MiB), threading.Lock(), []

    def function(number):
        with turn:
            return refill(number)

    def ask(number):
        with sync.connect(listener.address) as ep:
            wrong.extend(n for n in range(30) if values_in(ep.request(number)) != {number})

    with sync.listen(f"{scheme}://127.0.0.1:0", lambda ep: ep.serve(function)) as listener:
        clients = [threading.Thread(target=ask, args=(number,)) for number in range(2)]
        for client in clients:
            client.start()
        for client in clients:
            client.join()
    assert wrong == []


async def ones_later(request):
    await asyncio.sleep(0)
    return np.ones(CLOG, np.uint8)


FRESH = {
    "async": ones_later,
    "array": lambda request: np.ones(CLOG, np.uint8),
    "views of one": lambda request: tuple(np.ones((2, CLOG // 2), np.uint8)),
    "tensor": lambda request: {"x": ones_tensor(CLOG)},
    "bytes": lambda request: b"x" * CLOG,
    "the request": lambda request: request,
}


async def serve_and_measure(ep, parent, kind):
    if kind == "tensor":
        ones_tensor(2 * MiB)  # for the import, and for its threads to start
    memory = PeakMemory()
    await ep.serve(FRESH[kind])
    return memory.growth


@only("shm")
@pytest.mark.parametrize("kind", FRESH)
async def test_what_only_the_answer_refers_to_is_not_copied(link, kind):
    if kind == "async" and link.transport.blocking_sides:
        pytest.skip("a blocking serve takes plain functions")
    if kind != "bytes" and "t" in sys.abiflags and intrinsics.__file__.endswith(".py"):
        pytest.skip("without a GIL, only compiled code can count an object's references")
    if kind == "tensor":
        torch()
    ep, child = await link.peer(serve_and_measure, kind)
    await ep.request(np.ones(CLOG, np.uint8) if kind == "the request" else None)
    await ep.close()
    assert await child.hear() < 1.4 * CLOG


@only("shm")
async def test_each_request_has_its_own_context(pair, serving):
    user = contextvars.ContextVar("user", default="nobody")

    def log_in(name):
        before = user.get()
        user.set(name)
        return before

    await serving(pair[1], log_in)
    assert [await pair[0].request(name) for name in "ab"] == ["nobody"] * 2


@only("shm")
@pytest.mark.asyncio_only
async def test_an_async_function_keeps_the_context_of_its_plain_start(pair, serving):
    user = contextvars.ContextVar("user")

    async def look():
        return user.get()

    await serving(pair[1], lambda name: (user.set(name), look())[1])
    assert await pair[0].request("a") == "a"
    with pytest.raises(LookupError):
        user.get()
