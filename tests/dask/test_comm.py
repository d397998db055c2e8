"""What Dask expects of a comm. A test that also runs on tcp:// shows that it does expect it."""

import asyncio
import gc
import inspect
import threading
import weakref

import pytest
import pytest_asyncio
from distributed.batched import BatchedSend
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import Serialized, deserialize, to_serialize
from distributed.protocol.serialize import ToPickle, families

import msgxfer
from tests.dask.support import carry, connected
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.tasks import assert_waiting, cancel, start, until


@pytest_asyncio.fixture(params=["msgxfer", "tcp"])
async def any_comms(request):
    async with connected(request.param) as pair:
        yield pair


class Traced:
    """Arrives as the names of the threads that serialized and deserialized it."""

    def __init__(self, nbytes):
        self.padding = pattern(nbytes)

    def __sizeof__(self):
        return self.padding.nbytes

    def __reduce__(self):
        return add_thread, (threading.current_thread().name, self.padding)


def add_thread(sender_thread, padding):
    return sender_thread, threading.current_thread().name


class Failing:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        return fail, (self.error,)


def fail(error):
    raise error


async def test_messages_and_byte_counts(any_comms):
    client, server = any_comms
    for message in [None, 0, "text", {"op": "ping", "keys": ("a", 1)}, b"", b"x" * MiB]:
        assert await carry(client, server, message) == message
    assert 1000 < await server.write(b"x" * 1000) < 1100
    assert MiB < (await asyncio.gather(client.write(bytes(MiB)), server.read()))[0] < MiB + 100


async def test_the_handshake_and_the_addresses(any_comms):
    client, server = any_comms
    assert (client.local_address, client.peer_address) == (
        server.peer_address,
        server.local_address,
    )
    assert client.remote_info["address"] == client.peer_address
    assert client.handshake_options == server.handshake_options != {}
    assert client.same_host
    assert client.extra_info == {}
    assert inspect.iscoroutinefunction(client.write)


async def test_without_deserializing_a_message_can_be_forwarded():
    array = pattern(MiB).view("f8")
    async with connected(listen_args={"deserialize": False}) as (client, server):
        held = await carry(client, server, {"x": to_serialize(array), "p": ToPickle({1j})})
        assert type(held["x"]) is Serialized
        assert held["p"] == {1j}
        assert_same(deserialize(held["x"].header, held["x"].frames), array)
        assert_same(await carry(server, client, held["x"]), array)


async def test_serializers_and_their_context(any_comms, monkeypatch):
    def dumps(value, context):
        return {"context": context}, []

    monkeypatch.setitem(families, "context", (dumps, lambda header, _: header["context"], True))
    client, server = any_comms
    context = await carry(client, server, to_serialize(1), serializers=["context"])
    assert context["sender"]["address"] == client.local_address
    assert context["recipient"]["address"] == client.peer_address
    assert context["pickle-protocol"] == 5


async def test_errors_of_serializing_leave_the_comm_usable(any_comms):
    client, server = any_comms
    with pytest.raises(TypeError, match="Could not serialize"):
        await client.write(to_serialize(threading.Lock()), on_error="raise")
    with pytest.raises(TypeError, match="Could not serialize"):
        await carry(client, server, to_serialize(threading.Lock()))
    await client.write(to_serialize(1j))
    with pytest.raises(TypeError, match="only able to deserialize"):
        await server.read(deserializers=["msgpack"])
    with pytest.raises(ZeroDivisionError):
        await carry(client, server, to_serialize(Failing(ZeroDivisionError())))
    assert await carry(client, server, "fine") == "fine"


async def test_truncated_data_aborts(any_comms):
    client, server = any_comms
    with pytest.raises(CommClosedError, match="truncated"):
        await carry(client, server, to_serialize(Failing(EOFError())))
    assert server.closed()


@pytest.mark.parametrize(
    ("nbytes", "allowed", "offloaded"),
    [(MiB, True, False), (11 * MiB, True, True), (11 * MiB, False, False)],
)
async def test_offloading(any_comms, nbytes, allowed, offloaded):
    client, server = any_comms
    client.allow_offload = server.allow_offload = allowed
    threads = await carry(client, server, to_serialize(Traced(nbytes)))
    assert ["Offload" in name for name in threads] == [offloaded] * 2


async def test_a_listener_passes_on_allow_offload():
    async with connected(listen_args={"allow_offload": False}) as (client, server):
        assert (client.allow_offload, server.allow_offload) == (True, False)


async def test_writing_during_a_read(any_comms):
    client, server = any_comms
    reading = await start(client.read())
    assert await carry(client, server, "question") == "question"
    await server.write("answer")
    assert await reading == "answer"


async def test_both_sides_write_a_lot_before_they_read(comms):
    array = pattern(100 * MiB)

    async def write_then_read(comm):
        await comm.write(to_serialize(array))
        assert_same(await comm.read(), array)

    await asyncio.gather(*map(write_then_read, comms))


async def test_cancelling_a_read_aborts(any_comms):
    client, server = any_comms
    assert await cancel(await start(client.read()))
    assert client.closed()
    with pytest.raises(CommClosedError):
        await server.read()


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_ending_wakes_readers_on_both_sides(any_comms, how):
    client, _ = any_comms
    readers = [await start(comm.read()) for comm in any_comms]
    for _ in range(2):
        if inspect.isawaitable(ending := getattr(client, how)()):
            await ending
    for comm, reader in zip(any_comms, readers, strict=True):
        for call in (reader, comm.read(), comm.write("late")):
            with pytest.raises(CommClosedError):
                await call
        assert comm.closed()


async def test_close_takes_effect_without_being_awaited(any_comms):
    client, server = any_comms
    await client.write("last")
    client.close()
    assert client.closed()
    assert await server.read() == "last"
    await until(server.closed)


async def test_close_finishes_a_write_even_if_its_caller_is_cancelled(comms):
    client, server = comms
    client.allow_offload = False
    writing = await start(client.write(to_serialize(pattern(CLOG))))
    assert await cancel(client.close())
    assert_same(await server.read(), pattern(CLOG))
    await writing
    await client.close()


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_a_comm_is_open_until_its_last_message_is_read(comms, how):
    client, server = comms
    for number in range(3):
        await client.write(number)
    await client.close() if how == "close" else client.abort()
    await asyncio.sleep(0.05)
    for number in range(3):
        assert not server.closed()
        assert await server.read() == number
    await until(server.closed)


async def test_a_failed_batch_does_not_lose_the_peers_farewell(comms):
    worker, scheduler = comms
    await worker.write([{"op": "close-stream"}])
    await worker.close()
    await asyncio.sleep(0.05)
    stream = BatchedSend(interval="1ms")
    stream.start(scheduler)
    stream.send({"op": "free-keys"})
    await stream.stopped.wait()
    assert scheduler.closed()
    assert await scheduler.read() == ({"op": "close-stream"},)


async def test_batches_keep_their_order_while_a_write_waits_for_credit(configure):
    configure({"max-buffered": "64KiB"})
    async with connected() as (client, server):
        stream = BatchedSend(interval="1ms")
        stream.start(client)
        for number in range(40):
            stream.send((number, bytes(100_000)))
            await asyncio.sleep(0.002)
        closing = stream.close()
        await assert_waiting(closing)
        numbers = []
        while len(numbers) < 40:
            numbers += [number for number, _ in await server.read()]
        await closing
        assert numbers == list(range(40))


async def test_the_handshake_needs_no_credit(configure):
    configure({"max-buffered": 0})
    async with connected() as (client, server):
        assert await carry(client, server, "ping") == "ping"


@pytest.mark.parametrize("interruption", ["cancel", "peer closes", "peer aborts"])
async def test_a_write_that_waits_for_credit(configure, interruption):
    configure({"max-buffered": "1KiB"})
    async with connected() as (client, server):
        await client.write(bytes(MiB))
        writing = await start(client.write(bytes(MiB)))
        await assert_waiting(writing)
        if interruption == "cancel":
            assert await cancel(writing)
        else:
            await server.close() if interruption == "peer closes" else server.abort()
            with pytest.raises(CommClosedError):
                await writing
        assert client.closed()


async def test_a_message_over_the_configured_limit_is_refused(configure):
    configure({"max-message-size": "1MiB"})
    async with connected() as (client, server):
        with pytest.raises(msgxfer.MessageTooLarge):
            await client.write(bytes(2 * MiB))
        assert await carry(client, server, "fine") == "fine"


async def test_a_leaked_comm_is_closed_with_a_warning(caplog):
    accepted = asyncio.Queue()
    async with listen("msgxfer://127.0.0.1:0", accepted.put) as listener:
        leaked = weakref.ref(await connect(listener.contact_address))
        server = await accepted.get()
    await asyncio.sleep(0)
    gc.collect()
    assert leaked() is None
    with pytest.raises(CommClosedError):
        await server.read()
    assert "Closing dangling stream" in caplog.text
