"""TLS over a socket stream.

It works through memory buffers, so that a failed write can't stop OpenSSL from decrypting what
has already arrived.
"""

import socket
import ssl
from collections.abc import Sequence
from typing import Any

from msgxfer.protocol.wire import Contiguous, StreamEnded
from msgxfer.transports.sockets import SocketStream

_BATCH_BYTES = 256 * 1024


class TlsFailed(StreamEnded):
    """OpenSSL refused what the peer sent, or the peer sent an alert."""


class TlsStream(SocketStream):
    def __init__(
        self,
        sock: socket.socket,
        peer_timeout: float,
        context: ssl.SSLContext,
        server_hostname: str | None,
    ) -> None:
        SocketStream.__init__(self, sock, peer_timeout)
        self.name = "tls"
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_hostname is None, server_hostname
        )
        # Noted after the handshake, since OpenSSL won't tell once the connection has failed.
        self.peer_certificate: dict[str, Any] | None = None
        self.cipher: tuple[str, str, int] | None = None
        self._ciphertext: Contiguous = b""
        # Plain bytes that are encrypted, but don't count as written until all of that has left.
        self._encrypted = 0

    @property
    def is_clogged(self) -> bool:
        return bool(self._ciphertext)

    def shake_hands(self) -> bool:
        """Take TLS's handshake as far as it can go, and return whether it is done."""
        while self._flush():
            try:
                self._tls.do_handshake()
                self.peer_certificate = self._tls.getpeercert()
                self.cipher = self._tls.cipher()
                return self._flush()
            except ssl.SSLWantReadError:
                if self._flush() and not self._feed():
                    break
            except ssl.SSLError as error:
                raise self._failed(error) from error
        self._starved = True
        return False

    def write(self, buffers: Sequence[Contiguous]) -> int:
        if not self._encrypted:
            plain = _batch(buffers)
            try:
                while self._encrypted < len(plain):
                    rest = memoryview(plain)[self._encrypted :] if self._encrypted else plain
                    self._encrypted += self._tls.write(rest)
            except ssl.SSLError as error:
                self._encrypted = 0
                self.break_off(str(self._failed(error)))
        if not self._flush():
            return 0
        count, self._encrypted = self._encrypted, 0
        return count

    def spin(self, reading: bool, writing: bool, seconds: float) -> bool:
        return (reading and not self._starved) or SocketStream.spin(self, reading, writing, seconds)

    def _flush(self) -> bool:
        while self._ciphertext or self._outgoing.pending:
            if not self._ciphertext:
                self._ciphertext = self._outgoing.read()
            count = self._send([self._ciphertext])
            if not count:
                return False
            is_all = count == len(self._ciphertext)
            self._ciphertext = b"" if is_all else memoryview(self._ciphertext)[count:]
        return True

    def _feed(self) -> bool:
        data = SocketStream._receive(self, _BATCH_BYTES)
        if data is not None:
            self._incoming.write(data)
        return data is not None

    def _receive(self, limit: int) -> bytes | None:
        return self._decrypt(limit, None) or None

    def _receive_into(self, view: memoryview) -> int:
        filled: int = self._decrypt(len(view), view)
        # Only whole records that are already here, so that the end of the stream isn't met
        # with bytes in hand.
        while filled and filled < len(view) and self._incoming.pending > 17 * 1024:
            filled += self._decrypt(len(view) - filled, view[filled:])
        return filled

    def _decrypt(self, limit: int, view: Any) -> Any:
        """Returns the bytes, or how many went into `view` if there is one. 0 means none yet."""
        while True:
            try:
                result = self._tls.read(limit, view)
            except ssl.SSLWantReadError:
                if not self._feed():
                    return 0
            except ssl.SSLError as error:
                raise self._failed(error) from error
            else:
                if not result:
                    raise self._ended(None)
                return result

    def _failed(self, error: ssl.SSLError) -> TlsFailed:
        self._flush()  # The alert tells the peer why.
        return TlsFailed(f"TLS failed: {error}")


def _batch(buffers: Sequence[Contiguous]) -> Contiguous:
    pieces: list[Contiguous] = []
    room = _BATCH_BYTES
    for buffer in buffers:
        if buffer and room:
            pieces.append(buffer if len(buffer) <= room else memoryview(buffer)[:room])
            room -= len(pieces[-1])
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)
