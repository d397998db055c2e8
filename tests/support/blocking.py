"""`msgxfer.sync` behind the asyncio API, so that the conformance suite can run on it.

Each call runs in a thread of its own, with a distant timeout. Cancelling it brings that forward.
Between calls, a thread sits in `wait_closed` for as long as the event loop turns.
"""

import asyncio
import concurrent.futures
import contextlib
import importlib
import itertools
import threading
import time
import weakref

import msgxfer

# Each call's timeout is another multiple of this, which tells its operation from the others.
_SPACING = 1e4
_numbers = itertools.count(1)
_reactors = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def paused():
    """Hold up this process's blocking calls, as a loop that doesn't turn holds up its tasks."""
    with contextlib.ExitStack() as held:
        for reactor in list(_reactors.values()):
            reactor.enter()
            held.callback(reactor.leave)
        yield


class _Call:
    def __init__(self, function, *args, **kwargs):
        self.result = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=self._run, args=(self.result, function, args, kwargs), daemon=True
        )
        self._thread.start()

    @staticmethod
    def _run(result, function, args, kwargs):
        try:
            result.set_result(function(*args, **kwargs))
        except BaseException as error:
            result.set_exception(error)
        del result

    def has_ended(self, seconds):
        self._thread.join(seconds)
        return not self._thread.is_alive()

    async def end(self):
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def tell(_):
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(ended.set)

        self.result.add_done_callback(tell)
        await ended.wait()
        self._thread.join()

    def take(self):
        try:
            return self.result.result()
        finally:
            self.result = None


async def _in_thread(function, *args, **kwargs):
    call = _Call(function, *args, **kwargs)
    await call.end()
    return call.take()


class Endpoint:
    def __init__(self, endpoint):
        self._endpoint = endpoint
        self._under_way = []
        _reactors[endpoint] = endpoint._reactor
        self._pump = asyncio.create_task(_pump(weakref.ref(endpoint)))

    def __getattr__(self, name):
        if name in ("send", "recv", "recv_any", "recv_into", "probe", "request", "serve", "close"):
            return lambda *args, **kwargs: self._call(name, *args, **kwargs)
        return getattr(self._endpoint, name)

    async def wait_closed(self):
        await asyncio.shield(self._pump)

    async def _call(self, name, *args, **kwargs):
        number = next(_numbers)
        timeout = number * _SPACING
        self._under_way.append(number)
        try:
            call = _Call(getattr(self._endpoint, name), *args, timeout=timeout, **kwargs)
            del args
            await self._see_through(call, number)
            # Threads return in any order, so let the earlier calls go first that are over too.
            while self._is_overtaking(number):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
            return call.take()
        finally:
            self._under_way.remove(number)

    def _is_overtaking(self, number):
        earlier = self._under_way[: self._under_way.index(number)]
        if not earlier:
            return False
        with self._waiting() as waiting:
            # One that has been woken keeps its alarm until its thread gets the lock.
            return any(each not in waiting or waiting[each].woken for each in earlier)

    async def _see_through(self, call, number):
        try:
            # A call has its place once it first waits.
            for _ in range(100):
                if call.has_ended(0.0002):
                    return
                with self._waiting() as waiting:
                    if number in waiting:
                        break
            await call.end()
        except asyncio.CancelledError:
            while not call.has_ended(0.0002):
                with self._waiting() as waiting:
                    if operation := waiting.get(number):
                        operation.deadline, operation.late_turns = 0, 1000
                        operation.wake()
            if type(call.result.exception()) is TimeoutError:
                call.result = None
                raise

    @contextlib.contextmanager
    def _waiting(self):
        """Yield the operations of the calls that are asleep, by number."""
        reactor, now = self._endpoint._reactor, time.monotonic()
        reactor.enter()
        try:
            numbered = [(round((due - now) / _SPACING), it) for it, due in reactor.alarms.items()]
            yield {number: alarm.callback.__self__ for number, alarm in numbered if number}
        finally:
            reactor.leave()

    def __repr__(self):
        return repr(self._endpoint)

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            return await self.recv()
        except msgxfer.EndpointClosed:
            raise StopAsyncIteration from None

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, *details):
        if kind is None:
            await self.close()
        else:
            self.abort()
        await self.wait_closed()


async def _pump(reference):
    # Not at once: a child takes in nothing before its program's first `await`.
    await asyncio.sleep(0.002)
    while (endpoint := reference()) is not None:
        call = _Call(endpoint.wait_closed, timeout=0.01)
        del endpoint
        await call.end()
        with contextlib.suppress(TimeoutError):
            return call.take()


class Listener:
    def __init__(self, listener):
        self._listener = listener
        self.address, self.port = listener.address, listener.port

    async def accept(self):
        while True:
            with contextlib.suppress(TimeoutError):
                return Endpoint(self._listener.accept(timeout=0))
            await asyncio.sleep(0.001)

    async def close(self):
        self._listener.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *details):
        await self.close()


def _sync():
    # Not at the top: earlier releases run this support code too.
    return importlib.import_module("msgxfer.sync")


async def listen(address, handler=None, **options):
    if handler is not None:  # It is async. tests/sync has the tests of blocking handlers.
        return await msgxfer.listen(address, handler, **options)
    return Listener(_sync().listen(address, **options))


async def connect(address, **options):
    return Endpoint(await _in_thread(_sync().connect, address, **options))
