"""The blocking face of a connection."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar, overload

from msgxfer.codec.targets import target_in
from msgxfer.connection.background import has_other_threads
from msgxfer.errors import EndpointClosed, call_name
from msgxfer.protocol.inbox import MessageInfo
from msgxfer.runtime.calls import ANY_TAG
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.face import Container, Face, Stats, abort_and_forget
from msgxfer.runtime.server import NOT_PLAIN, Server
from msgxfer.runtime.thread_reactor import ThreadReactor
from msgxfer.sync.calls import BlockingCalls, Outlook, deadline_of
from msgxfer.sync.items import AnswerStream
from msgxfer.system.reactor import Reactor
from msgxfer.system.waker import Waker
from msgxfer.tags import Tag, encode_tag

_Out = TypeVar("_Out")


class _BlockingServer(Server):
    def is_alone(self) -> bool:
        # Other threads run while this one waits for the lock, or writes.
        return not has_other_threads()

    def is_blocking(self) -> bool:
        return True


class Endpoint(Face):
    """One end of a connection, made by `connect` or by a `Listener`.

    Any number of threads may use it at once. A call that waits raises TimeoutError after `timeout`
    seconds, and `timeout=0` takes what is already there.
    """

    stays_on_loop = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        parts = self._driver, self._sender, self._receiver, self._requester
        self._calls = BlockingCalls(self._reactor, *parts, self._options.allow_pickle)

    @property
    def closed(self) -> bool:
        """Whether sending is impossible. Messages may still be left to read."""
        with contextlib.suppress(RuntimeError):  # This thread is within a call, or a forked child.
            return self._calls.do(self._is_closed_by_now)
        return super().closed

    @property
    def stats(self) -> Stats:
        return self._look(lambda: super(Endpoint, self).stats)

    def send(
        self, obj: object, tag: Tag = None, *, move: bool = False, timeout: float | None = None
    ) -> None:
        """Send a message, and return when all of it has left this process.

        Once the call returns or raises, `obj` is never read again. After a TimeoutError the peer
        gets none of the message, and after Ctrl-C all of it or none.

        With `move=True` on shared memory, arrays from `shared_empty` are handed over without a
        copy, and the sender must not touch them afterwards.
        """
        self._calls.send(obj, tag, move, timeout)

    def recv(
        self, tag: Tag = None, *, device: str | None = None, timeout: float | None = None
    ) -> Any:
        """Return the next message with this tag. A timeout loses nothing."""
        return self._calls.receive(tag, None, device, timeout).committed

    def recv_any(
        self, *, device: str | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """Return `(tag, message)` for the message of any tag that first began to arrive."""
        return self._calls.receive(ANY_TAG, None, device, timeout).committed  # type: ignore[no-any-return]

    @overload
    def recv_into(
        self, out: Container, tag: Tag = None, *, timeout: float | None = None
    ) -> Any: ...
    @overload
    def recv_into(self, out: _Out, tag: Tag = None, *, timeout: float | None = None) -> _Out: ...
    def recv_into(self, out: Any, tag: Tag = None, *, timeout: float | None = None) -> Any:
        """Fill `out` with the next message with this tag, and return it.

        `out` may also be dicts, lists and tuples of arrays. Each is then filled from the array at
        the same path, and the message is returned with those arrays in it.

        After a timeout the message passes to the next receive. `out` is then as it
        was. If a sender stalls while `out` is being filled, the call raises BufferTorn instead.
        """
        return self._calls.receive(tag, target_in(out), None, timeout).committed

    def probe(self, tag: Tag = None, *, timeout: float | None = None) -> MessageInfo:
        """Wait for a message with this tag and describe it, without reserving it."""
        probe = partial(self._receiver.probe, encode_tag(tag))
        return self._calls.run(call_name("probe", tag), probe, timeout)

    def request(
        self,
        obj: object,
        tag: Tag = None,
        *,
        device: str | None = None,
        into: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Send `obj` to the peer's `serve` for this tag, and return the answer.

        A timeout cancels the peer's function, if that is async. `into` is filled as by
        `recv_into`. Raises RemoteError if the function fails.
        """
        return self._calls.request(obj, tag, device, into, timeout)

    def stream(
        self,
        obj: object,
        tag: Tag = None,
        *,
        device: str | None = None,
        timeout: float | None = None,
    ) -> AnswerStream:
        """Send `obj` to the peer's generator for this tag, and iterate over what that yields.

        `obj` is sent as it is now. `timeout` is for each item. Leaving the loop closes the
        generator.
        """
        deadline_of(timeout)
        return AnswerStream(self._begin_stream(obj, tag, device), tag, timeout, self._calls, self)

    def serve(
        self,
        function: Callable[[Any], Any],
        tag: Tag = None,
        *,
        device: str | None = None,
        tracebacks: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Answer calls with `function(obj)`, one at a time, until the connection is closed.

        A generator answers `stream`. Those take turns with each other and with new calls.
        """
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(NOT_PLAIN)
        server = self._new_server(_BlockingServer, function, tag, device, 1, tracebacks)
        with contextlib.suppress(EndpointClosed):
            why = "the connection to {} is still open"
            self._calls.run(server.answerer.name, server.run, timeout, why)

    def discard(self, tag: Tag = None) -> None:
        """Throw away the next message with this tag, whether it has come or is yet to come."""
        self._calls.do(partial(super().discard, tag))

    def pending(self) -> list[MessageInfo]:
        """Describe the whole messages that no receive has taken, oldest first.

        It never waits for a message to begin. It takes one in for 50 ms, while its sender keeps up.
        """
        began = monotonic()
        whole = self._calls.do(super().pending)
        return self._calls.do(self._session.inbox.pending) if self._keep_up(began) else whole

    def close(self, *, timeout: float | None = None) -> None:
        """Finish the sends that have started, and end the connection.

        Returns once the peer's kernel or ring holds every byte. A timeout or Ctrl-C aborts.
        """
        if not self._driver.is_inherited:
            self._calls.run("close", self._close, timeout)

    def abort(self) -> None:
        """End the connection at once. Both ends get ConnectionLost."""
        self._abort(delivers=False)

    def wait_closed(self, *, timeout: float | None = None) -> None:
        """Wait until the connection has ended, in whatever way."""
        if not self._driver.is_inherited:
            self._calls.run("wait_closed", self._wait_closed, timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._calls.receive(None, None, None, None).committed
        except EndpointClosed:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    def _abort(self, delivers: bool = True) -> None:
        if not self._driver.is_inherited:
            self._calls.do(partial(self._driver.abort, delivers))
        self._has_closed = True

    def __repr__(self) -> str:
        return self._look(super().__repr__)

    def _is_closed_by_now(self) -> bool:
        if not super().closed:
            self._reactor.take_turn()
        return super().closed

    def _locked(self, work: Callable[[], _Out]) -> _Out:
        return self._calls.do(work)

    def _look(self, describe: Callable[[], _Out]) -> _Out:
        try:
            return self._calls.do(describe)
        except RuntimeError:  # This thread is within a call, or in a forked child.
            return describe()

    @staticmethod
    def _new_reactor() -> Reactor:
        return ThreadReactor()

    def _forget(self) -> None:
        self._reactor.call_last(partial(_release, self._driver, self._reactor))

    def _hand_to_program(self) -> Self:
        """From now on, waiting calls on other endpoints move it."""
        self._reactor.join_neighbours(self._session.is_sending)
        return self

    def _observe(self, waker: Waker, has_events: bool) -> Outlook:
        return self._calls.observe(waker, has_events)

    def _keep_up(self, deadline: float) -> bool:
        return self._calls.keep_up(deadline)

    def _ignore(self, waker: Waker) -> None:
        self._calls.ignore(waker)


def _release(driver: Driver, reactor: ThreadReactor) -> None:
    abort_and_forget(driver)
    reactor.release_descriptors()
