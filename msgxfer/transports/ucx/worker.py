"""One connection's UCX worker and endpoint, run from a reactor with no thread."""

import secrets
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgxfer.system import forks
from msgxfer.system.reactor import Reactor, Timer
from msgxfer.transports.ucx import library
from msgxfer.transports.ucx.library import Context

# How many of UCX's steps run before the reactor gets a turn. Each moves half a megabyte at most.
_STEPS = 16
# UCX won't sleep while the peer's queue is full, so that case is polled, ever more slowly.
_LONGEST_POLL_SECONDS = 0.05
# Nor does it clear its descriptor then, so watching that through a longer stall would spin.
_BRIEF_STALL_SECONDS = 0.001


class Request:
    """A send or a receive that UCX has been given, and the memory that it needs until it ends."""

    def __init__(self, handle: Any, memory: Any) -> None:
        self.handle = handle
        self.memory = memory


# Each connection has its own, so that one peer's death can't harm another's connection.
class Worker:
    """Once UCX fails, `on_failure` gets the reason, and no request ever ends again."""

    def __init__(self, context: Context, reactor: Reactor) -> None:
        self.context: Context | None = context
        self.tag = secrets.randbits(64)
        self.failure: str | None = None
        self.on_progress: Callable[[], None] = _nothing
        self.on_failure: Callable[[str], None] = _nothing
        self._api = library.load()
        self._reactor = reactor
        self._handle: Any = self._api.UCXWorker(context.handle)
        self._handle.init_blocking_progress_mode()
        self._descriptor: int = self._handle.epoll_file_descriptor
        self._endpoint: Any = None
        self._own_tag = self._api.UCXXTag(self.tag)
        self._peer_tag: Any = None
        self._requests: set[Request] = set()
        self._is_armed = False
        self._is_watching = False
        self._poll: Timer | None = None
        self._stalled_since: float | None = None
        forks.in_child(self, library.abandon)
        self._watch(True)

    @property
    def address(self) -> bytes:
        return bytes(self._handle.address.tobytes())

    def connect(self, address: bytes, tag: int) -> None:
        peer = self._api.UCXAddress.create_from_buffer(address)
        self._endpoint = self._handle.create_endpoint_from_worker_address(peer, True)
        self._peer_tag = self._api.UCXXTag(tag)

    def move_to(self, reactor: Reactor) -> None:
        self._watch(False)
        if self._poll is not None:
            self._poll.cancel()
        self._reactor, self._is_armed = reactor, False

    def send(self, memory: Any) -> Request:
        return self._start(self._endpoint.tag_send, memory, self._peer_tag)

    def receive(self, memory: Any) -> Request:
        """Only for what `next_size` has seen: ucxx has no way to take a receive back."""
        return self._start(self._endpoint.tag_recv, memory, self._own_tag)

    def next_size(self) -> int | None:
        """The size of the message that `receive` would get, if the peer has sent one."""
        probe = self._handle.tag_probe(self._own_tag)
        return probe.length if self.failure is None and probe.matched else None

    def has_ended(self, request: Request) -> bool:
        if self.failure is None and request in self._requests:
            if not request.handle.completed:
                return False
            try:
                request.handle.check_error()
            except self._api.UCXError as error:
                self._fail(error)
            # A handle keeps the worker alive, so none outlives its use.
            request.handle = None
            self._requests.remove(request)
        return self.failure is None

    def progress(self) -> bool:
        """Let UCX work for a while, and return whether it had anything to do."""
        self._is_armed = False
        step = self._handle.progress_once
        if not step():
            return False
        self._stalled_since = None
        for _ in range(_STEPS):
            if not step():
                break
        return True

    def rest(self) -> None:
        """Have the reactor carry on for UCX. This can end requests without `on_progress`."""
        if self._is_armed:
            return
        if self._poll is not None:
            self._poll.cancel()
        self.progress()
        self._check_endpoint()
        # The first refusal may only be clearing the last wake-up.
        self._is_armed = self._handle.arm() or (not self.progress() and self._handle.arm())
        if self._is_armed:
            self._stalled_since = None
            self._watch(True)
        else:
            self._poll_later()

    def close(self) -> None:
        if self._handle is None:
            return
        self.on_progress = self.on_failure = _nothing
        self.failure = self.failure or "it was closed"
        self._watch(False)
        if self._poll is not None:
            self._poll.cancel()
        if self._endpoint is not None:
            self._endpoint.close_blocking()
            self._handle.progress()
            library.release_cancelled(self._endpoint)
        for request in self._requests:
            if request.handle.completed:
                request.handle = request.memory = None
            else:
                # A device could still be reading or writing that memory.
                library.abandon(request)
        self._requests.clear()
        self._endpoint = self._handle = self.context = None

    def _poll_later(self) -> None:
        now = monotonic()
        if self._stalled_since is None:
            self._stalled_since = now
        stall = now - self._stalled_since
        self._poll = self._reactor.call_later(min(stall, _LONGEST_POLL_SECONDS), self._on_event)
        self._watch(stall < _BRIEF_STALL_SECONDS)

    def _watch(self, is_wanted: bool) -> None:
        if is_wanted != self._is_watching:
            self._reactor.watch_reads(self._descriptor, self._on_event if is_wanted else None)
        self._is_watching = is_wanted

    def _start(self, call: Callable[[Any, Any], Any], memory: Any, tag: Any) -> Request:
        request = Request(None, memory)
        self._is_armed = False
        if self._check_endpoint():
            try:
                request.handle = call(self._api.Array(memory), tag)
                self._requests.add(request)
            except self._api.UCXError as error:
                self._fail(error)
        return request

    def _check_endpoint(self) -> bool:
        if self.failure is None and self._endpoint is not None:
            try:
                self._endpoint.raise_on_error()
            except self._api.UCXError as error:
                self._fail(error)
        return self.failure is None

    def _fail(self, error: Exception) -> None:
        self.failure = f"UCX failed: {error}"
        self.on_failure(self.failure)

    def _on_event(self) -> None:
        self._is_armed = False
        self.rest()
        self.on_progress()


def _nothing(*_: object) -> None:
    pass
