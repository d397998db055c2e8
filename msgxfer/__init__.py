"""Fast point-to-point messaging for typed arrays. `msgxfer.sync` is for blocking code."""

from msgxfer.codec.registry import register
from msgxfer.connection.connector import connect
from msgxfer.connection.listener import Listener, listen
from msgxfer.endpoint import Endpoint
from msgxfer.errors import (
    AddressError,
    AuthenticationError,
    BufferMismatch,
    CloseTimeout,
    ConnectError,
    ConnectionLost,
    DeviceError,
    EndpointClosed,
    Error,
    ListenError,
    MessageTooLarge,
    ProtocolError,
    SerializationError,
)
from msgxfer.frames import deserialize, serialize
from msgxfer.transports.shm.segments import shared_empty

__all__ = [
    "AddressError",
    "AuthenticationError",
    "BufferMismatch",
    "CloseTimeout",
    "ConnectError",
    "ConnectionLost",
    "DeviceError",
    "Endpoint",
    "EndpointClosed",
    "Error",
    "ListenError",
    "Listener",
    "MessageTooLarge",
    "ProtocolError",
    "SerializationError",
    "connect",
    "deserialize",
    "listen",
    "register",
    "serialize",
    "shared_empty",
]
