"""`msgxfer.sync` behind the asyncio API, so that the conformance suite can run on it.

Each call runs in a thread of its own, and cancelling it interrupts that as Ctrl-C would the main
thread. Calls have no timeout, or a distant one if `with_timeouts` says so. Between calls, a thread
sits in `wait_closed` for as long as the event loop turns.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref

import msgxfer
from msgxfer import sync

_DISTANT = 1e4
_reactors = weakref.WeakKeyDictionary()


class _Cancelled(BaseException):
    pass


@contextlib.contextmanager
def paused():
    """Hold up this process's blocking calls, as a loop that doesn't turn holds up its tasks."""
    with contextlib.ExitStack() as held:
        for reactor in list(_reactors.values()):
            reactor.enter()
            held.callback(reactor.leave)
        yield


@contextlib.contextmanager
def kept_in_mid_message(receiver):
    """Two blocking ends have threads, which could finish a message before the loop cancels it."""
    with contextlib.ExitStack() as held:
        if isinstance(receiver, Endpoint):
            receiver._endpoint._reactor.enter()
            held.callback(receiver._endpoint._reactor.leave)
        yield


class _Call:
    def __init__(self, function, *args, **kwargs):
        self.result = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=self._run, args=(self.result, function, args, kwargs), daemon=True
        )
        self._thread.start()
        self.thread_id = self._thread.ident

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
    def __init__(self, endpoint, with_timeouts):
        self._endpoint = endpoint
        self._timeout = _DISTANT if with_timeouts else None
        self._under_way = []
        _reactors[endpoint] = endpoint._reactor
        self._pump = asyncio.create_task(_pump(weakref.ref(endpoint)))

    def __getattr__(self, name):
        if name in ("send", "recv", "recv_any", "recv_into", "probe", "request", "serve", "close"):
            return lambda *args, **kwargs: self._call(name, *args, **kwargs)
        return getattr(self._endpoint, name)

    async def wait_closed(self):
        await asyncio.shield(self._pump)

    def stream(self, *args, **kwargs):
        return _AnswerStream(self, self._endpoint.stream(*args, timeout=self._timeout, **kwargs))

    async def _call(self, name, *args, **kwargs):
        call = _Call(getattr(self._endpoint, name), *args, timeout=self._timeout, **kwargs)
        del args
        return await self._finish(call)

    async def _finish(self, call):
        self._under_way.append(call)
        try:
            await self._see_through(call)
            # Threads return in any order, so let the earlier calls go first that are over too.
            while self._is_overtaking(call):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
            return call.take()
        finally:
            self._under_way.remove(call)

    def _is_overtaking(self, call):
        earlier = self._under_way[: self._under_way.index(call)]
        if not earlier:
            return False
        with self._sleepers() as sleepers:
            asleep = {thread for thread, sleeper in sleepers.items() if not sleeper.is_woken}
        return any(
            each.result is None or each.result.done() or each.thread_id not in asleep
            for each in earlier
        )

    async def _see_through(self, call):
        try:
            # A call has its place once it first waits.
            for _ in range(100):
                if call.has_ended(0.0002):
                    return
                with self._sleepers() as sleepers:
                    if call.thread_id in sleepers:
                        break
            await call.end()
        except asyncio.CancelledError:
            is_interrupted = False
            while not call.has_ended(0.0002):
                with self._sleepers() as sleepers:
                    if not is_interrupted and (sleeper := sleepers.get(call.thread_id)):
                        self._endpoint._reactor.interrupt(sleeper, _Cancelled())
                        is_interrupted = True
                if (
                    is_interrupted
                ):  # It may be filling the rest of `out`, from a sender in this loop.
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.sleep(0)
            if type(call.result.exception()) is _Cancelled:
                call.result = None
                raise

    @contextlib.contextmanager
    def _sleepers(self):
        """Yield those of the calls that wait, by thread."""
        reactor = self._endpoint._reactor
        reactor.enter()
        try:
            yield {sleeper.thread: sleeper for sleeper in reactor.sleepers}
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


class _AnswerStream:
    def __init__(self, endpoint, items):
        self._endpoint, self._items = endpoint, items

    def __aiter__(self):
        return self

    async def __anext__(self):
        item = await self._endpoint._finish(_Call(next, self._items, self))
        if item is self:
            raise StopAsyncIteration
        return item

    async def close(self):
        self._items.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *details):
        self._items.close()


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
    def __init__(self, listener, with_timeouts):
        self._listener, self._with_timeouts = listener, with_timeouts
        self.address, self.port = listener.address, listener.port

    async def accept(self):
        while True:
            with contextlib.suppress(TimeoutError):
                return Endpoint(self._listener.accept(timeout=0), self._with_timeouts)
            await asyncio.sleep(0.001)

    async def close(self):
        self._listener.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *details):
        await self.close()


async def listen(address, handler=None, *, with_timeouts=False, **options):
    if handler is not None:  # It is async. tests/sync has the tests of blocking handlers.
        return await msgxfer.listen(address, handler, **options)
    return Listener(sync.listen(address, **options), with_timeouts)


async def connect(address, *, with_timeouts=False, **options):
    return Endpoint(await _in_thread(sync.connect, address, **options), with_timeouts)
