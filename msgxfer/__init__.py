"""Fast asyncio point-to-point messaging for typed arrays."""

from msgxfer.channels.segments import shared_empty
from msgxfer.codec.registry import register
from msgxfer.connector import connect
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
from msgxfer.listener import Listener, listen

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
