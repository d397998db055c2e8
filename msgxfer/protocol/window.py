"""The receiving half of flow control: the credit that the peer has, and what it is owed."""

from msgxfer.errors import ProtocolError
from msgxfer.protocol.controls import Controls


class Window:
    def __init__(self, size: int, controls: Controls) -> None:
        self.size = size
        # The cost of the messages that have begun and haven't been taken.
        self.buffered = 0
        self.is_closed = False
        self._controls = controls
        self._credit = size
        self._owed = 0

    def charge(self, cost: int, was_pulled: bool) -> None:
        if self._credit < 0 and not was_pulled:
            raise ProtocolError("a message was sent with no credit left")
        self._credit -= cost
        self.buffered += cost

    def return_early(self, cost: int) -> None:
        self._owed += cost
        self.grant()

    def release(self, cost: int, is_owed: bool, is_peer_blocked: bool) -> None:
        self.buffered -= cost
        if is_owed:
            self._owed += cost
        unblocks = is_peer_blocked and self._credit < 0 <= self._credit + self._owed
        if self._owed >= self.size // 4 or unblocks:
            self.grant()

    def grant(self) -> None:
        if self._owed and not self.is_closed:
            self._controls.grant(self._owed)
            self._credit += self._owed
            self._owed = 0
