"""`Listener.close(drain=...)`, on both faces."""

import asyncio
import threading

import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import CLOG, assert_same, pattern
from tests.support.tasks import assert_all_raise, assert_waiting, start, until

each_path = pytest.mark.parametrize("scheme", ["shm", "tcp"])


class Service:
    """Its calls wait for a gate, one at a time."""

    def __init__(self, face, scheme):
        self.begun, self.gate = [], threading.Event()
        self._face, address = face, f"{scheme}://127.0.0.1:0"
        if face == "asyncio":
            self.listener = msgxfer.listen(address, lambda ep: ep.serve(self._async, concurrency=1))
        else:
            self.listener = sync.listen(address, lambda ep: ep.serve(self._plain))

    async def _async(self, nbytes):
        self.begun.append(nbytes)
        await until(self.gate.is_set)
        return pattern(nbytes)

    def _plain(self, nbytes):
        self.begun.append(nbytes)
        self.gate.wait(20)
        return pattern(nbytes)

    def serve_forever(self):
        call = self.listener.serve_forever
        return call() if self._face == "asyncio" else asyncio.to_thread(call)

    def close(self, drain):
        if self._face == "asyncio":
            return self.listener.close(drain=drain)
        return asyncio.to_thread(self.listener.close, drain=drain)


@each_path
@pytest.mark.parametrize("face", ["asyncio", "blocking"])
async def test_calls_in_progress_finish_and_others_are_refused(face, scheme, caplog):
    service = Service(face, scheme)
    async with msgxfer.connect(service.listener.address) as ep:
        running, waiting = await start(ep.request(CLOG)), await start(ep.request(1))
        await until(lambda: service.begun)
        serving = await start(service.serve_forever())
        closing = await start(service.close(600))
        await assert_all_raise(msgxfer.Unavailable, waiting, ep.request(2), ep.request(3, "other"))
        await assert_waiting(running, closing, serving)
        service.gate.set()
        assert_same(await running, pattern(CLOG))
        await asyncio.gather(closing, serving)
        await ep.wait_closed()
    assert service.begun == [CLOG] and not caplog.text


@each_path
@pytest.mark.parametrize("drain", [0, 0.05])
@pytest.mark.parametrize("face", ["asyncio", "blocking"])
async def test_a_call_that_outlasts_it_is_unavailable(face, scheme, drain):
    service = Service(face, scheme)
    async with msgxfer.connect(service.listener.address) as ep:
        running = await start(ep.request(1))
        await until(lambda: service.begun)
        closing = await start(service.close(drain))
        with pytest.raises(ConnectionError) as caught:
            await running
        assert type(caught.value) is msgxfer.Unavailable
        service.gate.set()
        await closing
        await ep.wait_closed()


@each_path
async def test_a_stream_is_delivered_to_its_end(scheme):
    listener = msgxfer.listen(f"{scheme}://127.0.0.1:0", lambda ep: ep.serve(iter))
    async with msgxfer.connect(listener.address) as ep:
        items = ep.stream(list(range(1000)))
        assert await anext(items) == 0
        closing = await start(listener.close(drain=600))
        assert [item async for item in items] == list(range(1, 1000))
        await closing
        await ep.wait_closed()


@pytest.mark.parametrize(("drain", "error"), [("5", TypeError), (-1, ValueError)])
async def test_a_bad_drain_leaves_it_open(drain, error):
    async with msgxfer.listen("127.0.0.1:0") as listener:
        with pytest.raises(error, match="drain"):
            await listener.close(drain=drain)
        assert "open" in repr(listener)
