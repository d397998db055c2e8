"""`request` and `serve`."""

import asyncio
import pickle
import time
import traceback

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.memory import PeakMemory
from tests.support.tasks import assert_all_raise, assert_waiting, cancel, start, until, until_steady

asyncio_only = pytest.mark.asyncio_only


async def test_each_tag_has_its_function_and_requests_can_come_first(pair, serving):
    client, server = pair
    early = await start(client.request(20, ("double", 1)))
    await assert_waiting(early)
    await serving(server, lambda x: x)
    await serving(server, lambda x: 2 * x, ("double", 1))
    assert await early == 40
    for message in (None, ("a", "b"), {"x": pattern(5 * KiB)}, pattern(3 * MiB), pattern(CLOG)):
        assert_same(await client.request(message), message)
    longest = "t" * 256
    await serving(server, str, longest)
    assert await client.request(1, longest) == "1"


async def test_they_never_match_a_receive(pair, serving):
    client, server = pair
    others = [await start(call) for ep in pair for call in (ep.recv(), ep.recv_any(), ep.probe())]
    asking = await start(client.request("request"))
    await assert_waiting(asking, *others)
    assert server.pending() == []
    await serving(server, str.upper)
    assert await asking == "REQUEST"
    await assert_waiting(*others)
    for task in others:
        await cancel(task)


@asyncio_only
async def test_they_finish_in_any_order_within_the_concurrency(pair, serving):
    client, server = pair
    gates = {}

    async def function(number):
        await gates.setdefault(number, asyncio.Event()).wait()
        return -number

    await serving(server, function, concurrency=3)
    calls = [await start(client.request(number)) for number in range(5)]
    await until(lambda: len(gates) == 3)
    await assert_waiting(*calls)
    assert list(gates) == [0, 1, 2]
    for number in (2, 3, 4, 0, 1):
        await until(lambda number=number: number in gates)
        gates[number].set()
        assert await calls[number] == -number


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Unbuildable:
    pass


msgxfer.register(Unbuildable, encode=lambda _: 0, decode=lambda zero: 1 / zero)


def misbehave(how):
    if how == "raise":
        raise KeyError("secret\x1b[2J" * 1000)
    if how == "unprintable":
        raise Unprintable
    return {"unsendable": object(), "unbuildable": Unbuildable(), "large": pattern(MiB)}.get(
        how, how
    )


async def test_whatever_fails_is_a_remote_error_and_serving_goes_on(link, serving, caplog):
    client, server = await link.pair(max_message_size=MiB // 2)
    await serving(server, misbehave, "t")
    cases = [
        ("raise", "KeyError", "secret"),
        ("unprintable", "Unprintable", "Unprintable"),
        ("unsendable", "SerializationError", "not registered"),
        ("unbuildable", "SerializationError", "division by zero"),
        ("large", "MessageTooLarge", "max_message_size"),
        (Unbuildable(), "SerializationError", "division by zero"),
        (object(), "SerializationError", "not registered"),
        (pattern(MiB), "MessageTooLarge", "max_message_size"),
    ]
    for request, type_name, words in cases:
        with pytest.raises(msgxfer.RemoteError, match=words) as caught:
            await client.request(request, "t")
        text = str(caught.value)
        assert text.endswith("(in request with tag 't')") and text.isprintable()
        assert "misbehave" not in text
        assert pickle.loads(pickle.dumps(caught.value)).type_name == type_name
        assert await client.request("fine", "t") == "fine"
    assert "in misbehave" in caplog.text
    with pytest.raises(msgxfer.SerializationError):
        await client.request(object(), "t")


async def test_bad_arguments_cost_nothing(pair, serving):
    client, server = pair
    asking = await start(client.request(1))
    with pytest.raises(TypeError, match="function"):
        await server.serve("predict")
    with pytest.raises(msgxfer.SerializationError, match="tag"):
        await server.serve(str, 1.5)
    for call in (server.serve(str, device="tpu"), client.request(2, device="tpu")):
        with pytest.raises(ValueError, match="device"):
            await call
    seen = []
    await serving(server, seen.append)
    assert (await asking, await client.request(3), seen) == (None, None, [1, 3])


@asyncio_only
@only("shm")
async def test_concurrency_is_checked(pair):
    for value, error in [(0, ValueError), (1.5, TypeError), (None, TypeError)]:
        with pytest.raises(error, match="concurrency"):
            await pair[0].serve(str, concurrency=value)


@pytest.mark.parametrize("closer", [0, 1])
async def test_a_close_ends_serve_and_the_requests_that_wait(pair, serving, closer):
    client, server = pair
    task = await serving(server, str)
    asking = await start(client.request(1, "unserved"))
    await pair[closer].close()
    assert await task is None
    await assert_all_raise(msgxfer.EndpointClosed, asking, client.request(1))


@asyncio_only
@pytest.mark.parametrize("ending", ["cancel", "close", "abort"])
async def test_however_serve_ends_it_cancels_its_calls(pair, serving, ending, caplog):
    client, server = pair
    started, cancelled = [], []

    async def function(number):
        started.append(number)
        try:
            await asyncio.Future()
        finally:
            cancelled.append(number)

    task = await serving(server, function, concurrency=2)
    calls = [await start(client.request(number)) for number in range(2)]
    await until(lambda: len(started) == 2)
    if ending == "cancel":
        assert await cancel(task)
        await assert_all_raise(msgxfer.Unavailable, *calls)
        await serving(server, str)
        assert await client.request(5) == "5"
    elif ending == "close":
        await client.close()
        await task
        await assert_all_raise(msgxfer.EndpointClosed, *calls)
    else:
        client.abort()
        await assert_all_raise(msgxfer.ConnectionLost, task, *calls)
    assert cancelled == [0, 1] and not caplog.records


@asyncio_only
async def test_serve_can_be_cancelled_in_any_turn(pair):
    client, server = pair

    async def function(size):
        return pattern(size)

    for turns in range(12):
        size = [8, 9 * MiB][turns % 2]
        asking = await start(client.request(size))
        await until(lambda: server.stats.bytes_buffered)
        task = await start(server.serve(function if turns % 4 < 2 else pattern))
        for _ in range(turns // 4):
            await asyncio.sleep(0)
        await cancel(task)
        [outcome] = await asyncio.gather(asking, return_exceptions=True)
        if not isinstance(outcome, msgxfer.RemoteError):
            assert_same(outcome, pattern(size))
    assert client.stats.bytes_buffered == server.stats.sends_waiting == 0


@asyncio_only
async def test_a_shielded_function_outlasts_its_cancelled_request(pair, serving):
    client, server = pair
    gate, log = asyncio.Event(), []

    async def function(name):
        log.append(name)
        await gate.wait()
        log.append(f"{name} done")
        return name

    await serving(server, lambda name: asyncio.shield(function(name)), concurrency=1)
    running, queued = await start(client.request("a")), await start(client.request("b"))
    await until(lambda: log and server.stats.bytes_buffered)
    assert await cancel(queued)
    await until(lambda: not server.stats.bytes_buffered)
    assert await cancel(running)
    await until(lambda: not server._session.requests.running)
    gate.set()
    assert await client.request("c") == "c"
    assert log == ["a", "a done", "c", "c done"]


async def test_requests_that_nobody_serves_give_their_credit_back(link):
    client, server = await link.pair(max_buffered=4 * MiB)
    for _ in range(12):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.request(pattern(MiB)), 0.005)
    await client.send("room")
    assert await server.recv() == "room"
    await until(lambda: not server.stats.bytes_buffered)


async def answer_late(ep, parent):
    async def function(request):
        await asyncio.sleep(0.001)
        return np.ones(request["answer"], np.uint8)

    peak = PeakMemory()
    await ep.serve(function)
    return peak.growth


async def time_out_many(ep, parent, count):
    async def caller(first):
        for number in range(first, count, 32):
            size = [8, 2 * MiB][number % 50 == 0]
            request = {"data": data[: size if number % 100 else 8], "answer": size}
            try:
                async with asyncio.timeout(number % 5 * 0.0004):
                    await ep.request(request)
            except TimeoutError:
                timeouts[0] += 1

    data, timeouts, peak = pattern(2 * MiB), [0], PeakMemory()
    await asyncio.gather(*map(caller, range(32)))
    assert len(await ep.request({"answer": 5})) == 5
    stats = ep.stats
    assert (stats.bytes_buffered, stats.sends_waiting, stats.receives_waiting) == (0, 0, 0)
    return timeouts[0], peak.growth


@asyncio_only
async def test_timeouts_leave_nothing_behind_at_the_server(link):
    ep, child = await link.peer(answer_late)
    assert (await time_out_many(ep, None, 10_000))[0] > 2000
    await ep.close()
    assert await child.hear() < 64 * MiB  # The large ones come to 600 MiB.


@asyncio_only
async def test_nor_at_the_client(link):
    ep, child = await link.peer(time_out_many, 10_000)
    await answer_late(ep, None)
    timeouts, growth = await child.hear()
    assert timeouts > 2000 and growth < 64 * MiB


@asyncio_only
@pytest.mark.parametrize("nbytes", [100, 200 * KiB, 2 * MiB])
async def test_a_flood_waits_within_the_limit(link, serving, nbytes):
    client, server = await link.pair(max_buffered=100 * KiB)
    gate = asyncio.Event()

    async def function(array):
        await gate.wait()
        return len(array)

    await serving(server, function, concurrency=2)
    await serving(server, str, "other")
    array = pattern(nbytes)
    calls = [asyncio.create_task(client.request(array)) for _ in range(300 if nbytes < KiB else 20)]
    # One beyond the credit, and one that was asked for as the last place was being filled.
    assert await until_steady(lambda: server.stats.bytes_buffered) < 100 * KiB + 2.1 * (
        nbytes + 2 * KiB
    )
    assert client.stats.sends_waiting > 10
    assert await client.request(1, "other") == "1"
    gate.set()
    assert set(await asyncio.gather(*calls)) == {nbytes}


@asyncio_only
@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_both_ways_and_from_inside_a_function(link, serving, max_buffered):
    pair = await link.pair(max_buffered=max_buffered)
    for ep in pair:
        await serving(ep, lambda array, ep=ep: ep.request(array, "inner"), concurrency=4)
        await serving(ep, lambda array: array[::-1], "inner", concurrency=1)
    arrays = [pattern([8, 300 * KiB, 2 * MiB][n % 3], n) for n in range(24)]
    got = await asyncio.gather(*(ep.request(array) for array in arrays for ep in pair))
    assert_same(got, [array[::-1] for array in arrays for _ in pair])


async def serve_slowly(ep, parent):
    calls = []
    await ep.serve(lambda request: (calls.append(request), time.sleep(0.01))[0])
    return len(calls)


@only("shm", "tcp")
@asyncio_only
async def test_a_slow_function_skips_a_backlog_that_was_given_up(link):
    ep, child = await link.peer(serve_slowly)
    await ep.request(0)
    calls = [asyncio.create_task(ep.request(number)) for number in range(1000)]
    await calls[1]
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    await ep.request(0)
    await ep.close()
    assert await child.hear() < 150


@asyncio_only
async def test_a_cancelled_request_cancels_its_function_and_frees_its_place(pair, serving, caplog):
    client, server = pair
    jobs = asyncio.Queue()
    await serving(server, lambda _: jobs.get(), concurrency=1)
    for _ in range(3):
        asking = await start(client.request(None))
        await until(lambda: server._session.requests.running)
        await cancel(asking)
        await until(lambda: not server._session.requests.running)
    jobs.put_nowait("job")
    assert await client.request(None) == "job"
    assert not caplog.text


@pytest.mark.parametrize("tracebacks", [False, True])
async def test_a_traceback_is_given_if_the_server_says_so(pair, serving, tracebacks):
    client, server = pair
    await serving(server, misbehave, tracebacks=tracebacks)
    with pytest.raises(msgxfer.RemoteError) as caught:
        await client.request("raise")
    printed = "".join(traceback.format_exception(caught.value))
    assert ("in misbehave" in printed) == tracebacks
    assert ("tracebacks=True" in str(caught.value)) != tracebacks
    assert "\x1b" not in printed


@pytest.mark.parametrize("nbytes", [100, 3 * MiB])
async def test_an_answer_fills_into(pair, serving, nbytes):
    client, server = pair
    await serving(server, lambda seed: {"w": pattern(nbytes, seed + 0), "seed": seed})
    await serving(server, lambda seed: pattern(nbytes, seed + 0), "bare")
    out = np.zeros(nbytes, np.uint8)
    assert await client.request(1, "bare", into=out) is out
    assert_same(out, pattern(nbytes, 1))
    answer = await client.request(2, into={"w": out})
    assert answer["w"] is out and answer["seed"] == 2
    for tag, into in (("bare", out), (None, {"w": out})):
        with pytest.raises(msgxfer.RemoteError, match="TypeError"):
            await client.request("no seed", tag, into=into)
    with pytest.raises(msgxfer.BufferMismatch, match="shape") as caught:
        await client.request(3, "bare", into=out[1:])
    assert "queued" not in str(caught.value)
    assert_same(caught.value.answer, pattern(nbytes, 3))
    assert_same(out, pattern(nbytes, 2))
    with pytest.raises(TypeError, match="not both"):
        await client.request(1, into=out, device="cpu")
