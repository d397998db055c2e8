"""What one connection's GPU channel has carried, and why it hasn't carried more."""

import logging
from typing import Any

logger = logging.getLogger("msgxfer")

_MOST_WARNINGS = 8


class Account:
    def __init__(self, peer: str) -> None:
        self.nbytes = 0
        self.fallback: str | None = None
        self._peer = peer
        self._warned: set[str] = set()

    def carried(self, message: Any, nbytes: int) -> None:
        """The bytes count once their message, an Outgoing or an Incoming, is whole."""
        if nbytes:
            message.on_whole = message.on_whole or _Tally(self)
            message.on_whole.nbytes += nbytes

    def fell_back(self, reason: str, is_failure: bool) -> None:
        self.fallback = reason
        is_news = is_failure and reason not in self._warned and len(self._warned) < _MOST_WARNINGS
        if is_news:
            self._warned.add(reason)
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "GPU arrays to or from %s go through the host: %s", self._peer, reason)


class _Tally:
    def __init__(self, account: Account) -> None:
        self.nbytes = 0
        self._account = account

    def __call__(self) -> None:
        self._account.nbytes += self.nbytes
