"""Accepting sockets and seeing them through their handshakes, with strangers in mind."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic

from msgxfer.connection.address import Address
from msgxfer.connection.binding import Binding
from msgxfer.connection.establish import AnyFace, NothingSaid, NotOnThisHost, establish
from msgxfer.errors import describe_os_error
from msgxfer.options import Options
from msgxfer.system import forks
from msgxfer.transports import tcp

logger = logging.getLogger("msgxfer")

_MAX_PENDING = 1024
# How long a handshake may keep its place from a newcomer, even with no connect_timeout.
_LONGEST_PLACE_SECONDS = 5.0
_PAUSE_SECONDS = 0.05
_ACCEPTS_PER_TURN = 32


class Acceptor:
    def __init__(
        self,
        binding: Binding,
        options: Options,
        face: type[AnyFace],
        on_endpoint: Callable[[AnyFace], None],
        has_room: Callable[[], bool],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.tasks: set[asyncio.Task[None]] = set()
        self._binding = binding
        self._options = options
        self._face = face
        self._on_endpoint = on_endpoint
        self._has_room = has_room
        # Oldest first: when each began, and with whom.
        self._pending: dict[asyncio.Task[None], tuple[float, str]] = {}
        self._places = _count_places()
        self._pause: asyncio.TimerHandle | None = None
        self._last_error: int | None = None
        self._has_refused_a_host = False
        self._resume()

    def stop(self) -> None:
        if not self.loop.is_closed():
            self._stop_watching()
            for task in self._pending:
                task.cancel()
        self._pending.clear()

    async def close(self) -> None:
        self.stop()
        if self.tasks:
            await asyncio.wait(self.tasks)

    def _resume(self) -> None:
        self._pause = None
        for sock in self._binding.sockets:
            self.loop.add_reader(sock.fileno(), self._accept_some, sock)

    def _stop_watching(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        for sock in self._binding.sockets:
            self.loop.remove_reader(sock.fileno())

    def _pause_briefly(self) -> None:
        """Newcomers wait in the kernel's backlog meanwhile."""
        self._stop_watching()
        self._pause = self.loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept_some(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            is_full = len(self._pending) >= self._places
            if not self._has_room() or (is_full and not self._has_straggler()):
                self._pause_briefly()
                return
            try:
                sock, name = listening.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._report(error)
                self._pause_briefly()
                return
            self._last_error = None
            if is_full:
                self._evict_oldest()
            self._begin(forks.private(sock), self._binding.address.of_end(name))

    def _report(self, error: OSError) -> None:
        if error.errno != self._last_error:
            self._last_error = error.errno
            cause = describe_os_error(error)
            logger.error("%s can't accept, and will keep trying: %s", self._binding.address, cause)

    def _has_straggler(self) -> bool:
        """Whether the oldest should make room. In a burst, even honest clients take seconds."""
        began, _ = next(iter(self._pending.values()))
        return monotonic() - began > min(self._options.connect_timeout / 2, _LONGEST_PLACE_SECONDS)

    def _evict_oldest(self) -> None:
        task = next(iter(self._pending))
        _, peer = self._pending.pop(task)
        task.cancel()
        self._log_drop(logging.WARNING, peer, "its handshake is the oldest of too many")

    def _begin(self, sock: socket.socket, address: Address) -> None:
        peer = "a local process" if address.is_path else str(address)
        task = self.loop.create_task(self._greet(sock, address, peer), name="msgxfer handshake")
        self._pending[task] = monotonic(), peer
        self.tasks.add(task)
        task.add_done_callback(partial(self._forget, sock))

    def _forget(self, sock: socket.socket, task: asyncio.Task[None]) -> None:
        self._pending.pop(task, None)
        self.tasks.discard(task)
        # A task that is cancelled before it starts never gets to close its socket.
        if task.cancelled():
            sock.close()

    async def _greet(self, sock: socket.socket, address: Address, peer: str) -> None:
        options = self._options
        try:
            async with asyncio.timeout(options.connect_timeout):
                if not address.is_path:
                    tcp.tune(sock, address.host, options.peer_timeout)
                endpoint = await establish(
                    sock, self._binding.address, options, self._face, is_listener=True
                )
        except OSError as error:
            sock.close()
            cause = describe_os_error(error)
            if isinstance(error, TimeoutError):
                seconds = options.connect_timeout
                cause = f"its handshake timed out after {seconds:g} s (connect_timeout)"
            self._log_drop(self._level_of(error), peer, cause)
        else:
            # An eager handler runs in this call, and may stop the listener.
            self._pending.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            self._on_endpoint(endpoint)

    def _level_of(self, error: OSError) -> int:
        if isinstance(error, NotOnThisHost):
            is_first, self._has_refused_a_host = not self._has_refused_a_host, True
            return logging.WARNING if is_first else logging.DEBUG
        return logging.INFO if isinstance(error, NothingSaid) else logging.WARNING

    def _log_drop(self, level: int, peer: str, cause: str) -> None:
        logger.log(level, "%s dropped %s: %s", self._binding.address, peer, cause)


def _count_places() -> int:
    """How many handshakes may be under way. Strangers must not take all the descriptors."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return _MAX_PENDING
    return max(1, min(limit // 4, _MAX_PENDING))
