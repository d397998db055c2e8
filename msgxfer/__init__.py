"""Fast point-to-point messaging for typed arrays. `msgxfer.sync` is for blocking code."""

from msgxfer.codec.registry import register
from msgxfer.connection.connector import connect
from msgxfer.connection.listener import Listener, listen
from msgxfer.endpoint import Endpoint
from msgxfer.errors import (
    AddressError,
    AuthenticationError,
    BufferMismatch,
    BufferTorn,
    CloseTimeout,
    ConnectError,
    ConnectionLost,
    DeviceError,
    EndpointClosed,
    Error,
    ListenError,
    MessageTooLarge,
    ProtocolError,
    RemoteError,
    SerializationError,
    Unavailable,
)
from msgxfer.frames import deserialize, serialize
from msgxfer.protocol.inbox import MessageInfo
from msgxfer.publishing.faces import Publisher, Subscriber
from msgxfer.runtime.asyncio_items import AnswerStream
from msgxfer.runtime.face import Stats
from msgxfer.tags import Tag
from msgxfer.transports.shm.segments import shared_empty

__version__ = "0.3.0"

__all__ = [
    "AddressError",
    "AnswerStream",
    "AuthenticationError",
    "BufferMismatch",
    "BufferTorn",
    "CloseTimeout",
    "ConnectError",
    "ConnectionLost",
    "DeviceError",
    "Endpoint",
    "EndpointClosed",
    "Error",
    "ListenError",
    "Listener",
    "MessageInfo",
    "MessageTooLarge",
    "ProtocolError",
    "Publisher",
    "RemoteError",
    "SerializationError",
    "Stats",
    "Subscriber",
    "Tag",
    "Unavailable",
    "connect",
    "deserialize",
    "listen",
    "register",
    "serialize",
    "shared_empty",
]
