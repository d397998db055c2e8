"""A stand-in for `multiprocessing.Pipe`: a queue in each direction.

Any number of threads and processes can use an end at once. As with a socket, an end is over when
its last copy is closed.
"""

import contextlib
import pickle
import select
from multiprocessing import BufferTooShort, reduction
from multiprocessing.connection import Connection
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from msgxfer.errors import SerializationError
from msgxfer.options import MAX_SIZE, parse_options
from msgxfer.queues import items, ports

if TYPE_CHECKING:
    from msgxfer.queues import _ports

_OPTIONS = ("allow_pickle", "max_buffered", "max_message_size", "spin")
_CLOSED = "handle is closed"
# Closing a descriptor doesn't wake a thread that is polling it.
_CLOSE_CHECK_SECONDS = 0.25


def Pipe(duplex: bool = True, **options: Any) -> tuple["PipeEnd", "PipeEnd"]:
    """Return two connected ends. Unless `duplex`, the first only receives and the second sends."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"unknown option {name!r}: a pipe's are {', '.join(_OPTIONS)}")
    arguments: Any = {"allow_pickle": True, "max_message_size": MAX_SIZE} | options
    settings = parse_options(arguments, is_listener=False)
    first, second = ports.port_pair(settings.spin, most_bytes=settings.max_buffered)
    rules = settings.allow_pickle, settings.max_message_size
    return PipeEnd(first, True, bool(duplex), *rules), PipeEnd(second, bool(duplex), True, *rules)


class PipeEnd(Connection):
    """It derives from `Connection` only for `isinstance` and annotations."""

    def __init__(
        self,
        port: "_ports.Port",
        is_readable: bool,
        is_writable: bool,
        allows_pickle: bool = True,
        max_message_size: int = MAX_SIZE,
    ) -> None:
        self._port: _ports.Port | None = port
        self._is_readable, self._is_writable = is_readable, is_writable
        self._allows_pickle, self._max_message_size = allows_pickle, max_message_size

    @property
    def closed(self) -> bool:
        return self._port is None

    @property
    def readable(self) -> bool:
        return self._is_readable

    @property
    def writable(self) -> bool:
        return self._is_writable

    def send(self, obj: Any) -> None:
        """Send anything that can be pickled."""
        port = self._port if self._is_writable else None  # The call is only for its error.
        items.put(
            port or self._for_writing(), obj, None, 0, self._max_message_size, self._allows_pickle
        )

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        port = self._for_writing()
        view = memoryview(buf)
        if offset < 0 or (size is not None and size < 0):
            raise ValueError("offset is negative" if offset < 0 else "size is negative")
        end = view.nbytes if size is None else offset + size
        if offset > view.nbytes or end > view.nbytes:
            raise ValueError(f"buffer length < offset{' + size' if offset <= view.nbytes else ''}")
        if end - offset > self._max_message_size:
            raise items.too_large(end - offset, self._max_message_size)
        if not (view.c_contiguous and view.nbytes):
            view = memoryview(view.tobytes())
        port.put([view.cast("B")[offset:end]], 0, end - offset, 0, 0, None)

    def recv(self) -> Any:
        """Return the next object. Raises EOFError once the other end is over and none is left."""
        port = self._port if self._is_readable else None
        item: Any = (port or self._for_reading()).get(None, True, items.Landing, MAX_SIZE)
        if not self._allows_pickle and (item[1] or not item[0]):
            raise SerializationError("recv would unpickle what send_bytes sent: use recv_bytes")
        return items.rebuild(item)

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        """Return what `send_bytes` sent, or the pickle of what `send` did."""
        port = self._for_reading()
        if maxlength is not None and maxlength < 0:
            raise ValueError("negative maxlength")
        most = MAX_SIZE if maxlength is None else min(maxlength, MAX_SIZE)
        item: Any = port.get(None, True, items.Landing, most)
        if item is not None:
            data: bytes = pickle.dumps(items.rebuild(item)) if item[0] else item[1]
            if len(data) <= most:
                return data
        if self._is_writable:
            self._is_readable = False
        else:
            self.close()
        raise OSError("bad message length")

    def recv_bytes_into(self, buf: Any, offset: int = 0) -> int:
        """Return the message's length. If it doesn't fit, BufferTooShort holds the message."""
        self._for_reading()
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
        """Whether a message has arrived, or the other end is over."""
        port = self._for_reading()
        try:
            return port.poll(timeout)
        except OSError:
            if self.closed:  # By another thread, meanwhile.
                return True
            raise

    def fileno(self) -> int:
        """A descriptor that is readable when `poll` is true. It is only for waiting on."""
        return self._open_port().watch()

    def close(self) -> None:
        """Close this copy, without waiting. What was sent stays readable at the other end."""
        port, self._port = self._port, None
        if port is not None:
            port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an end of a pipe can travel only through multiprocessing or another Pipe")

    def _observe(self, waker: object, has_events: bool) -> tuple[bool, dict[int, int], float]:
        """For `sync.wait`: whether it is ready, what to poll, and when to ask again."""
        port, due = self._port, monotonic() + _CLOSE_CHECK_SECONDS
        with contextlib.suppress(OSError):  # Another thread has just closed it.
            if port is not None and not port.poll(0):
                return False, {port.watch(): select.POLLIN}, due
        return True, {}, due

    def _keep_up(self, deadline: float) -> bool:
        return False

    def _ignore(self, waker: object) -> None:
        pass

    def _for_reading(self) -> "_ports.Port":
        port = self._port
        if port is None or not self._is_readable:
            raise OSError(_CLOSED if port is None else "connection is write-only")
        return port

    def _for_writing(self) -> "_ports.Port":
        port = self._port
        if port is None or not self._is_writable:
            raise OSError(_CLOSED if port is None else "connection is read-only")
        return port

    def _open_port(self) -> "_ports.Port":
        port = self._port
        if port is None:
            raise OSError(_CLOSED)
        return port

    def _copy_for_process(self) -> tuple[Any, ...]:
        rules = self._is_readable, self._is_writable, self._allows_pickle, self._max_message_size
        return PipeEnd, (self._open_port(), *rules)


reduction.register(PipeEnd, PipeEnd._copy_for_process)
