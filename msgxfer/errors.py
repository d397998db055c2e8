"""Every exception that msgxfer raises on purpose.

Error
├── AddressError          (ValueError)
├── ListenError           (OSError)
├── ConnectError          (ConnectionError)
│   └── AuthenticationError
├── EndpointClosed        (ConnectionError)
├── ConnectionLost        (ConnectionError)
├── CloseTimeout          (TimeoutError)
├── ProtocolError
├── SerializationError    (TypeError)
├── MessageTooLarge       (ValueError)
├── BufferMismatch        (ValueError)
├── BufferTorn
├── DeviceError           (RuntimeError)
└── RemoteError
    └── Unavailable       (ConnectionError)
"""

import errno
import reprlib
import resource
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class Error(Exception):
    """The root of msgxfer's exceptions."""


class AddressError(Error, ValueError):
    """The address is malformed."""


class ListenError(Error, OSError):
    """The address can't be bound. `errno` is the operating system's."""


class ConnectError(Error, ConnectionError):
    """The connection was refused or timed out, or its transport can't be had."""


class AuthenticationError(ConnectError):
    """The token or certificate is wrong, or only one side has a token."""


class EndpointClosed(Error, ConnectionError):
    """Either side closed on purpose, and nothing is left to read."""


class ConnectionLost(Error, ConnectionError):
    """The peer died, aborted or vanished, or this side aborted."""


class CloseTimeout(Error, TimeoutError):
    """`close()` stalled, so some messages may not have arrived."""


class ProtocolError(Error):
    """The peer, or the input of `deserialize`, broke the format."""


class SerializationError(Error, TypeError):
    """An object can't be sent, or a message can't be rebuilt here.

    In the second case the message is consumed, and `tag` is its tag. `serialized` is then its
    header and frames, for `deserialize`, unless there was no memory for them.
    """

    tag: object = None
    serialized: tuple[bytes, list[Any]] | None = None
    _is_from_users_code = False


class MessageTooLarge(Error, ValueError):
    """The message is over the receiver's `max_message_size`. Nothing was sent."""


class BufferMismatch(Error, ValueError):
    """`out` can't take the message, which stays queued. A request's is in `answer`."""

    answer: Any = None


class BufferTorn(Error):
    """A receive had to end while `out` held only a part of a message, as when the sender stalled.

    If the message can still arrive, it is kept for the next receive.
    """


class DeviceError(Error, RuntimeError):
    """The device is missing or full. The message stays queued."""


class RemoteError(Error):
    """The served function raised, or a request or its answer couldn't travel.

    `type_name` and `message` are those of the original exception.
    """

    type_name = ""
    message = ""


class Unavailable(RemoteError, ConnectionError):
    """Serving ended before the call did, as when the server is shutting down."""


class RemoteTraceback(Exception):
    """The `__cause__` of a RemoteError: the text of the traceback on the serving side."""


class _TornAndLost(BufferTorn, ConnectionLost):
    pass


class _TornAndClosed(BufferTorn, EndpointClosed):
    pass


class _TornByPeer(BufferTorn, ProtocolError):
    pass


class _TornAndMismatched(BufferTorn, BufferMismatch):
    pass


class _TornOnDevice(BufferTorn, DeviceError):
    pass


class _TornAndInterrupted(BufferTorn, KeyboardInterrupt):
    pass


def torn_by(cause: BaseException) -> BufferTorn:
    """It is also of the cause's kind, where a program may be relying on that."""
    kinds = [each for each in BufferTorn.__subclasses__() if each.__module__ == __name__]
    kind = next((each for each in kinds if isinstance(cause, each.__bases__[1])), BufferTorn)
    why = str(cause) if isinstance(cause, Error) else "the sender stalled, and the call had to end"
    return kind(f"out holds only a part of a message, and must be filled again: {why}")


def call_name(call: str, tag: object) -> str:
    return call if tag is None else f"{call} with tag {_brief.repr(tag)}"


def name_call(error: Error, call: str, tag: object = None) -> None:
    """Have the error say which call it ended."""
    error.args = (f"{error} (in {call_name(call, tag)})",)


def unavailable(reason: str) -> ConnectError:
    """For a transport that can't be had. Its `errno` says that trying again won't help."""
    error = ConnectError(reason)
    error.errno = errno.EPROTONOSUPPORT
    return error


def quote_peer(value: object, limit: int = 200) -> str:
    """Render something that a peer sent, so that it is safe in a log line or an error."""
    text = ascii(value[:limit] if isinstance(value, (str, bytes)) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def describe_os_error(error: OSError) -> str:
    """The error's own words, and for a lack of descriptors, which limit to raise."""
    text = error.strerror or str(error) or type(error).__name__
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"{text}: the limit is {limit} file descriptors (RLIMIT_NOFILE); see ulimit -n"
    if error.errno == errno.ENFILE:
        return f"{text}: the limit on file descriptors is the sysctl fs.file-max"
    return text
