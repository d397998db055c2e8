"""A stand-in for `multiprocessing.Pipe`, over shared memory.

Until a process sends or receives on an end, it is only descriptors, which can be copied freely.
It has no close of its own on the wire: as with a socket, it is over when its last copy is closed.
"""

import contextlib
import errno
import os
import select
import socket
import threading
import weakref
from multiprocessing import BufferTooShort, reduction
from sys import is_finalizing
from typing import Any, Self

from msgxfer import frames
from msgxfer.errors import ConnectionLost, SerializationError, unavailable
from msgxfer.options import MAX_SIZE, Options, Peer, parse_options
from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import ANY_TAG, Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.runtime.thread_reactor import ThreadReactor
from msgxfer.sync.calls import Calls, Outlook
from msgxfer.sync.pipe_messages import BYTES, PICKLED, PLAIN, as_bytes, as_object, is_plain, pickled
from msgxfer.sync.pipe_status import Status
from msgxfer.sync.waiting import wait
from msgxfer.system import forks
from msgxfer.system.interrupts import Interrupts
from msgxfer.system.waker import Waker
from msgxfer.transports.shm import stream

_OPTIONS = ("allow_pickle", "max_buffered", "max_message_size", "spin")
_PEER = "the other end of the pipe"
_CLOSED = "handle is closed"
_FOREIGN = (
    "this end of the pipe belongs to the first process that sent or received on it, and to the "
    "copy that it used: make a new Pipe for each process or task"
)


def Pipe(duplex: bool = True, **options: Any) -> tuple["PipeEnd", "PipeEnd"]:
    """Return two connected ends. Unless `duplex`, the first only receives and the second sends."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"unknown option {name!r}: a pipe's are {', '.join(_OPTIONS)}")
    arguments: Any = {"allow_pickle": True, "max_message_size": MAX_SIZE} | options
    settings = parse_options(arguments, is_listener=False)
    if stream.UNAVAILABLE is not None:
        raise unavailable(f"a Pipe needs shared memory, which can't be had: {stream.UNAVAILABLE}")
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, memory := stream.create_memory())
        doorbells = [undo.enter_context(each) for each in socket.socketpair()]
        notices = [undo.enter_context(each) for each in socket.socketpair()]
        undo.callback(os.close, copy := os.dup(memory))
        undo.pop_all()
    return (
        PipeEnd(0, True, bool(duplex), settings, notices[0], doorbells[0], memory),
        PipeEnd(1, bool(duplex), True, settings, notices[1], doorbells[1], copy),
    )


class PipeEnd:
    """Behaves as `multiprocessing.connection.Connection` does."""

    def __init__(
        self,
        side: int,
        is_readable: bool,
        is_writable: bool,
        options: Options,
        notices: socket.socket,
        doorbell: socket.socket | None,
        memory: int | None,
    ) -> None:
        self._side, self._options = side, options
        self._is_readable, self._is_writable = is_readable, is_writable
        self._allows_pickle = options.allow_pickle
        self._doorbell, self._memory = doorbell, memory
        self._calls: Calls | None = None
        self._is_watched = False
        self._sending = 0
        self._observers: set[Waker] = set()
        self._status = Status(notices, memory, side)
        self._renew_lock()
        self._is_open = True
        notices.setblocking(False)
        # Kept from the collector, which would warn of each socket before `__del__` has closed it.
        self._kept: list[object] = [notices, doorbell]
        weakref.finalize(self, self._kept.clear)

    @property
    def closed(self) -> bool:
        return not self._is_open

    @property
    def readable(self) -> bool:
        return self._is_readable

    @property
    def writable(self) -> bool:
        return self._is_writable

    def send(self, obj: Any) -> None:
        """Send anything that can be pickled."""
        self._check_writable()
        if not self._allows_pickle or is_plain(obj):
            self._send(obj, PLAIN)
        else:
            self._send(pickled(obj), PICKLED)

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        self._check_writable()
        view = memoryview(buf)
        if offset < 0 or (size is not None and size < 0):
            raise ValueError("offset is negative" if offset < 0 else "size is negative")
        end = view.nbytes if size is None else offset + size
        if offset > view.nbytes or end > view.nbytes:
            raise ValueError(f"buffer length < offset{' + size' if offset <= view.nbytes else ''}")
        if not (view.c_contiguous and view.nbytes):
            view = memoryview(view.tobytes())
        is_whole = type(buf) is bytes and end - offset == len(buf)
        self._send(buf if is_whole else view.cast("B")[offset:end].tobytes(), BYTES)

    def recv(self) -> Any:
        """Return the next object. Raises EOFError once the other end is over and none is left."""
        tag, content = self._receive()
        if tag is not PLAIN and not self._allows_pickle:
            raise SerializationError("recv would unpickle what send_bytes sent: use recv_bytes")
        return as_object(tag, content)

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        self._check_readable()
        if maxlength is not None and maxlength < 0:
            raise ValueError("negative maxlength")
        data: bytes = as_bytes(*self._receive())
        if maxlength is not None and len(data) > maxlength:
            if self._is_writable:
                self._is_readable = False
            else:
                self.close()
            raise OSError("bad message length")
        return data

    def recv_bytes_into(self, buf: Any, offset: int = 0) -> int:
        """Return the message's length. If it doesn't fit, BufferTooShort holds the message."""
        self._check_readable()
        with memoryview(buf) as view:
            if not 0 <= offset <= view.nbytes:
                raise ValueError("negative offset" if offset < 0 else "offset too large")
            if view.readonly or not view.c_contiguous:
                raise TypeError("recv_bytes_into needs a writable, contiguous buffer")
            data = self.recv_bytes()
            if offset + len(data) > view.nbytes:
                raise BufferTooShort(data)
            if data:
                view.cast("B")[offset : offset + len(data)] = data
            return len(data)

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Whether a message has begun to arrive, or the other end is over."""
        self._check_readable()
        if self._is_ready():
            return True
        return timeout != 0 and bool(wait([self], timeout))

    def fileno(self) -> int:
        """A descriptor that is readable when `poll` is true. It is only for waiting on."""
        self._check_open()
        self._is_watched = True
        self._settle()
        return self._status.socket.fileno()

    def close(self) -> None:
        """Close this copy, without waiting. What was sent stays readable at the other end."""
        with self._lock:
            if not self._is_open:
                return
            if self._calls is not None:
                self._calls.abort()
            self._is_open = False
            self._close_memory()
            if self._doorbell is not None:
                self._doorbell.close()
            self._status.close()
        for waker in list(self._observers):
            waker.ring()
        if self._is_owned():
            self._driver.session.inbox.drop_unread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __del__(self) -> None:
        try:
            if hasattr(self, "_is_open") and not self.closed:
                self.close()
        except Exception:
            # At exit the modules that closing needs may be gone, and the kernel closes everything.
            if not is_finalizing():
                raise

    def __reduce__(self) -> Any:
        raise TypeError("an end of a pipe can travel only through multiprocessing or another Pipe")

    def _send(self, content: object, tag: int | None) -> None:
        calls = self._own_calls()
        self._sending += 1
        try:
            if self._status.has_seen_close():
                calls.catch_up()
            calls.send(content, tag, False, None)
        except ConnectionLost as error:
            self._check_open()
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        finally:
            self._sending -= 1
            if not self._sending:
                self._status.withdraw_all_but(self._driver.session.writer.messages_sent)

    def _receive(self) -> tuple[Any, Any]:
        self._check_readable()
        calls = self._own_calls()
        try:
            return calls.receive(ANY_TAG, None, None, None)  # type: ignore[no-any-return]
        except ConnectionLost:
            self._check_open()
            if not self._rings.wire.peer_gone:
                raise
            raise EOFError from None
        finally:
            if self._is_watched:
                self._settle()

    def _is_ready(self) -> bool:
        if not self._is_owned() and self._status.is_claimed():
            with self._lock:  # Another thread may be claiming it.
                if not self._is_owned():
                    raise RuntimeError(_FOREIGN)
        if self._settle():
            return True
        poller = select.poll()
        poller.register(self._status.socket, select.POLLIN)
        return bool(poller.poll(0))

    def _settle(self) -> bool:
        return self._is_owned() and self._status.settle(self._receiver.taken)

    def _observe(self, waker: Waker, has_events: bool) -> Outlook:
        self._observers.add(waker)
        if not self._is_open or self._is_ready():
            return True, {}, NEVER
        return False, {self._status.socket.fileno(): select.POLLIN}, NEVER

    def _ignore(self, waker: Waker) -> None:
        self._observers.discard(waker)

    def _check_open(self) -> None:
        if not self._is_open:
            raise OSError(_CLOSED)

    def _check_readable(self) -> None:
        self._check_open()
        if not self._is_readable:
            raise OSError("connection is write-only")

    def _check_writable(self) -> None:
        self._check_open()
        if not self._is_writable:
            raise OSError("connection is read-only")

    # Belonging to a process.

    def _is_owned(self) -> bool:
        return self._calls is not None and not self._driver.is_inherited

    def _own_calls(self) -> Calls:
        if self._calls is None:
            with self._lock, Interrupts():
                self._check_open()
                if self._calls is None and self._status.claim():
                    self._start()
        if self._calls is None or self._driver.is_inherited:
            raise RuntimeError(_FOREIGN)
        return self._calls

    def _start(self) -> None:
        assert self._doorbell is not None and self._memory is not None
        options = self._options
        try:
            self._doorbell.setblocking(False)
            self._rings = stream.RingStream(self._doorbell, self._memory, bool(self._side))
            reactor = ThreadReactor()
        except OSError:
            self._status.give_up_claim()
            raise
        self._kept.append(reactor)
        features = frozenset([frames.FEATURE, *stream.features()])
        peer = Peer(options.max_message_size, options.max_buffered, False, ("shm",), features)
        self._driver = Driver(reactor, self._rings, _PEER, options, peer)
        self._driver.send_timers.warns = False
        self._receiver = Receiver(self._driver, False)
        sender = Sender(self._driver, False, peer)
        sender.announce = self._status.announce
        self._calls = Calls(reactor, self._driver, sender, self._receiver)
        self._close_memory()

    def _close_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            os.close(memory)

    def _renew_lock(self) -> None:
        # A fork can copy it while it is held.
        self._lock = threading.RLock()
        forks.in_child(self, PipeEnd._renew_lock)

    def _copy_for_process(self) -> tuple[Any, ...]:
        self._check_open()
        sockets = [self._status.socket, self._doorbell]
        numbers = [-1 if each is None else each.fileno() for each in sockets]
        numbers.append(-1 if self._memory is None else self._memory)
        copies = [None if each < 0 else reduction.DupFd(each) for each in numbers]
        return _rebuild, ((self._side, self._is_readable, self._is_writable, self._options), copies)


def _rebuild(settings: tuple[int, bool, bool, Options], copies: list[Any]) -> PipeEnd:
    notices, doorbell, memory = numbers = [each and each.detach() for each in copies]
    for number in numbers:
        if number is not None:
            os.set_inheritable(number, False)
    bell = None if doorbell is None else socket.socket(fileno=doorbell)
    return PipeEnd(*settings, socket.socket(fileno=notices), bell, memory)


reduction.register(PipeEnd, PipeEnd._copy_for_process)
