"""Listening for connections, and running a handler for each in a thread of its own."""

import inspect
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Self, TypeAlias, Unpack

from msgxfer.connection.address import AddressLike
from msgxfer.connection.background import Background, check_has_real_threads, forever
from msgxfer.connection.binding import listen_error
from msgxfer.connection.listening import (
    Listening,
    check_drain,
    draining,
    log_failure,
    logging_loss,
    until_closed,
)
from msgxfer.errors import ConnectionLost, EndpointClosed, describe_os_error
from msgxfer.options import ListenArguments
from msgxfer.sync.calls import deadline_of
from msgxfer.sync.endpoint import Endpoint
from msgxfer.sync.waiting import wait_elsewhere
from msgxfer.system.bells import ThreadBell
from msgxfer.system.deadlines import seconds_until

Handler: TypeAlias = Callable[[Endpoint], object]

_NOT_PLAIN = "the handler must be a plain function: for an async one, use msgxfer.listen"


def listen(
    address: AddressLike, handler: Handler | None = None, **options: Unpack[ListenArguments]
) -> "Listener":
    """Bind `address`, and return a Listener that is taking connections. It works with `with`.

    `handler(endpoint)` runs in one thread per connection. The endpoint is closed when the handler
    returns or lets EndpointClosed out. Any other exception is logged, and aborts the endpoint.
    """
    if inspect.iscoroutinefunction(handler):
        raise TypeError(_NOT_PLAIN)
    return Listener(address, handler, options)


class Listener(Listening[Endpoint]):
    """A bound address that takes connections. Made by `listen`. Any thread may use it."""

    def __init__(
        self, address: AddressLike, handler: Handler | None, options: ListenArguments
    ) -> None:
        check_has_real_threads()
        super().__init__(address, handler, options)
        self._handled: dict[threading.Thread, Endpoint] = {}
        self._is_closing = False
        self._lock, self._changed = threading.RLock(), ThreadBell()
        try:
            self._accepting = Background(f"msgxfer listener on {self.address}", self._accept_all)
        except OSError as error:
            self._binding.close()
            cause = describe_os_error(error)
            raise listen_error(self._binding.address, error.errno, cause) from error

    def accept(self, *, timeout: float | None = None) -> Endpoint:
        """Return the next connection, which is the caller's to close."""
        self._check_may_accept()
        deadline = deadline_of(timeout)
        while wait_elsewhere(partial(self._wait_for, self._can_accept), deadline):
            with self._lock:
                if self._can_accept():  # Another thread may have been quicker.
                    return self._accept_now()._hand_to_program()
        raise self._timed_out("accept", timeout)

    def serve_forever(self, *, timeout: float | None = None) -> None:
        """Return once the listener has stopped. A timeout or Ctrl-C closes the listener."""
        self._check_process()
        try:
            self._wait("serve_forever", self._has_finished, timeout)
        except (TimeoutError, KeyboardInterrupt):
            self.close()
            raise

    def stop(self) -> None:
        """Stop accepting. Connections that a handler or `accept` has are left alone."""
        if self._is_inherited:
            return
        self._accepting.finish()
        with self._lock:
            self._finish_stopping()

    def close(self, drain: float = 0, *, timeout: float | None = None) -> None:
        """Stop, abort the handlers' endpoints, and wait for the handlers to return.

        First their calls in progress get up to `drain` seconds to finish. Others get Unavailable.
        """
        check_drain(drain)
        if self._is_inherited:
            return
        with self._holding_serve_forever():
            self.stop()
            self._is_closing = True
            handled = self._handled.copy()
            is_handler = handled.pop(threading.current_thread(), None) is not None
            try:
                for seconds in draining(handled.values(), drain):
                    time.sleep(seconds)
            finally:
                for endpoint in handled.values():
                    endpoint._abort()
        # Two handlers that both closed the listener would wait for each other.
        if not is_handler:
            self._wait("close", lambda: not self._handled, timeout)
            for thread in handled:
                thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Endpoint:
        try:
            return self.accept()
        except EndpointClosed:
            raise StopIteration from None

    def _wait(self, call: str, condition: Callable[[], bool], timeout: float | None) -> None:
        if not self._wait_for(condition, seconds_until(deadline_of(timeout))):
            raise self._timed_out(call, timeout)

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                rings = self._changed.rings()
                if condition():
                    return True
            if time.monotonic() >= deadline:
                return False
            self._changed.wait(rings, seconds_until(deadline))

    def _timed_out(self, call: str, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"{call} on {self.address} timed out after {timeout} s")

    async def _accept_all(self) -> None:
        acceptor = self._new_acceptor(Endpoint)
        try:
            await forever()
        finally:
            await acceptor.close()

    def _notify(self) -> None:
        with self._lock:
            self._changed.ring()

    def _start_handler(self, endpoint: Endpoint) -> None:
        name = f"msgxfer handler for {endpoint.peer_address}"
        thread = threading.Thread(None, self._handle, name, (self._handler, endpoint), daemon=True)
        self._handled[thread] = endpoint
        try:
            thread.start()
        except RuntimeError as error:  # The system has no more threads.
            del self._handled[thread]
            log_failure(endpoint, error)
            endpoint.abort()

    def _handle(self, handler: Handler, endpoint: Endpoint) -> None:
        try:
            with until_closed():
                if inspect.iscoroutine(result := handler(endpoint._hand_to_program())):
                    result.close()
                    raise TypeError(_NOT_PLAIN)
        except Exception as error:
            if not (self._is_closing and isinstance(error, ConnectionLost)):
                log_failure(endpoint, error)
        else:
            with logging_loss():
                endpoint.close()
        finally:
            endpoint._abort()
            with self._lock:
                del self._handled[threading.current_thread()]
                self._changed.ring()
