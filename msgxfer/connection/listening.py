"""A listener, apart from how it waits and how it runs a handler, which each face adds."""

import contextlib
import errno
import logging
import numbers
from collections import deque
from collections.abc import Collection, Iterator
from time import monotonic
from typing import Any, Generic

from msgxfer.connection.acceptor import Acceptor
from msgxfer.connection.address import AddressLike, parse_address
from msgxfer.connection.binding import Binding, listen_error
from msgxfer.connection.establish import AnyFace, transports_for
from msgxfer.errors import ConnectError, ConnectionLost, EndpointClosed, Error
from msgxfer.options import ListenArguments, Options, parse_options
from msgxfer.runtime.face import Face
from msgxfer.system import forks

logger = logging.getLogger("msgxfer")

# Connections that `accept` hasn't taken yet. Further clients wait in the kernel's backlog.
_MAX_UNACCEPTED = 4096
_DRAIN_POLL_SECONDS = 0.005


class Listening(Generic[AnyFace]):
    def __init__(self, address: AddressLike, handler: Any, options: ListenArguments) -> None:
        if handler is not None and not callable(handler):
            raise TypeError(f"handler must be a function, not {type(handler).__name__}")
        parsed = parse_address(address)
        self._options = parse_options(options, is_listener=True)
        try:
            transports_for(parsed, self._options)
        except ConnectError as error:
            raise listen_error(parsed, error.errno, str(error)) from None
        binding = Binding(parsed)
        try:
            _check_exposure(binding, self._options)
        except BaseException:
            binding.close()
            raise
        self._binding = binding
        logger.debug("listening on %s", binding.address)
        self._handler = handler
        self._unaccepted: deque[AnyFace] = deque()
        self._is_stopped = self._is_inherited = False
        self._drains: list[None] = []
        forks.in_child(self, Listening._disown)

    @property
    def address(self) -> str:
        """What `connect` takes: the address as it was given, with the real port."""
        return str(self._binding.address)

    @property
    def port(self) -> int | None:
        """None for a Unix socket."""
        address = self._binding.address
        return None if address.is_path else address.port

    def __repr__(self) -> str:
        return f"<Listener {self.address}, {'stopped' if self._is_stopped else 'open'}>"

    def _notify(self) -> None:
        """Wake those who wait for a connection, or for the listener to stop."""
        raise NotImplementedError

    def _start_handler(self, endpoint: AnyFace) -> None:
        raise NotImplementedError

    def _new_acceptor(self, face: type[AnyFace]) -> Acceptor:
        """On the running event loop."""
        return Acceptor(self._binding, self._options, face, self._take, self._has_room)

    def _has_room(self) -> bool:
        return len(self._unaccepted) < _MAX_UNACCEPTED

    def _take(self, endpoint: AnyFace) -> None:
        if self._handler is None:
            self._unaccepted.append(endpoint)
            self._notify()
        else:
            self._start_handler(endpoint)

    def _check_may_accept(self) -> None:
        if self._handler is not None:
            raise RuntimeError("this listener has a handler, which gets every connection")
        self._check_process()

    def _can_accept(self) -> bool:
        return bool(self._unaccepted) or self._is_stopped

    def _accept_now(self) -> AnyFace:
        if self._is_stopped:
            raise EndpointClosed(f"the listener on {self.address} has stopped")
        return self._unaccepted.popleft()

    def _finish_stopping(self) -> None:
        """Once the acceptor has stopped."""
        self._binding.close()
        self._is_stopped = True
        while self._unaccepted:
            self._unaccepted.popleft()._abort(delivers=False)
        self._notify()

    def _has_finished(self) -> bool:
        return self._is_stopped and not self._drains

    @contextlib.contextmanager
    def _holding_serve_forever(self) -> Iterator[None]:
        """Its return would end the program's `with` block, which closes with no drain."""
        self._drains.append(None)
        try:
            yield
        finally:
            self._drains.pop()
            self._notify()

    def _check_process(self) -> None:
        if self._is_inherited:
            raise RuntimeError("this listener belongs to the parent process: listen after a fork")

    def _disown(self) -> None:
        self._is_inherited = True


def check_drain(seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"drain must be a number of seconds, not {seconds!r}")
    if not float(seconds) >= 0:
        raise ValueError(f"drain must be 0 or more seconds, not {seconds}")


def draining(endpoints: Collection[Face], seconds: float) -> Iterator[float]:
    """Let the calls in progress finish, and refuse the rest. The caller sleeps what it yields."""
    deadline = monotonic() + seconds
    while sum([each._drain(False) for each in endpoints]) and monotonic() < deadline:
        yield _DRAIN_POLL_SECONDS
    for each in endpoints:
        each._drain(True)


@contextlib.contextmanager
def until_closed() -> Iterator[None]:
    """Around a handler, which may end by letting EndpointClosed out."""
    try:
        yield
    except* EndpointClosed:
        pass


@contextlib.contextmanager
def logging_loss() -> Iterator[None]:
    """Around the close that follows a handler."""
    try:
        yield
    except Error as error:
        logger.warning("after its handler returned: %s", error)


def log_failure(endpoint: Face, error: BaseException) -> None:
    while isinstance(error, ExceptionGroup) and error.split(ConnectionLost)[1] is None:
        error = error.exceptions[0]
    # A peer that dies is no fault of the handler's, so its traceback would be noise.
    is_peer_gone = isinstance(error, ConnectionLost) and endpoint.closed
    logger.error(
        "the handler for %s failed: %s",
        endpoint.peer_address,
        str(error) or type(error).__name__,
        exc_info=None if is_peer_gone else error,
    )


def _check_exposure(binding: Binding, options: Options) -> None:
    if binding.is_loopback() or options.authenticates or not options.allow_pickle:
        return
    if options.ssl is None:
        cause = "allow_pickle on a network would let strangers run code: set token= or ssl="
        raise listen_error(binding.address, errno.EACCES, cause)
    if options.allow_anyone:
        logger.warning(
            "%s has allow_pickle, so anyone who can reach it can run code: "
            "require client certificates, or set token=",
            binding.address,
        )
