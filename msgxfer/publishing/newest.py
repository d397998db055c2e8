"""Where a subscriber's newest value is. Its thread keeps this up to date, and its calls read it."""

import copy
from time import monotonic
from typing import Any

from msgxfer.publishing.memory import NO_SLOT, Page, Value, value_in
from msgxfer.system.bells import Bell, ThreadBell
from msgxfer.system.signals import Guard
from msgxfer.transports.shm.segments import Segment

# How long even a poll waits, once, for a value that is known to exist and is being handed over.
_HANDOVER_SECONDS = 0.25


class Newest:
    """A value's position is its version, plus those of the publishers before its own."""

    def __init__(self) -> None:
        self.lock = Guard()
        self.bell: Bell = ThreadBell()
        self.has_connected = False
        self.expected_until = 0.0
        self._ending: BaseException | None = None
        self._identity = b""
        self._first_position = self._last_position = 0
        # With a publisher on this host.
        self._page: Page | None = None
        self._slots: dict[int, Segment] = {}
        self._expected_slot = NO_SLOT
        # Otherwise, and until a new publisher has a value.
        self._held: tuple[int, Value | None] = 0, None
        self._claimed_page: Page | None = None
        self._claimed_value: Value | None = None

    # For the calls, which hold the lock.

    def claim(self) -> tuple[int, Value | None]:
        """The value stays as it is until `release`. Without one, the position is 0."""
        self._claimed_page = page = self._page
        number = NO_SLOT if page is None else page.claim_newest()
        if number in self._slots:
            self.expected_until = 0.0
            return self._positioned(value_in(self._slots[number]))
        if number != NO_SLOT:
            if number != self._expected_slot:
                self._expected_slot, self.expected_until = number, monotonic() + _HANDOVER_SECONDS
            return 0, None
        self._claimed_value = value = self._held[1]
        return self._held if value is not None and value.is_intact() else (0, None)

    def release(self) -> None:
        if self._claimed_page is not None:
            self._claimed_page.release()
        self._claimed_page = self._claimed_value = None

    def raise_if_ended(self) -> None:
        if self._ending is not None:
            raise copy.copy(self._ending) from self._ending.__cause__

    # For the thread.

    def connect(self, identity: bytes, version: int, page: Page | None) -> None:
        with self.lock:
            if identity != self._identity:
                self._identity, self._first_position = identity, self._last_position
            if page is None and self._first_position + version > self._held[0]:
                self.expected_until = monotonic() + _HANDOVER_SECONDS if version else 0.0
            self.has_connected, self._expected_slot = True, NO_SLOT
            self._use(page)

    def add_slot(self, number: int, segment: Segment, numbers: list[Any]) -> None:
        with self.lock:
            self._slots = {each: slot for each, slot in self._slots.items() if each in numbers}
            self._slots[number], self._held = segment, (0, None)
            self.bell.ring()

    def hold(self, value: Value) -> Any:
        """Return the memory of the value that it replaces, if that can be used again."""
        with self.lock:
            old, self._held = self._held[1], self._positioned(value)
            self.expected_until = 0.0
            self.bell.ring()
            is_free = old is not None and old.segment is None and old is not self._claimed_value
            return old.data if old is not None and is_free else None

    def stop_sharing(self) -> None:
        """Copies will come instead, from a publisher that goes on rewriting its slots."""
        with self.lock:
            if self._page is not None:
                self._use(None)

    def disconnect(self) -> bool:
        """Keep only the newest slot. Returns False if that is one which never arrived."""
        with self.lock:
            if self._page is None:
                return True
            number = self._page.newest()
            segment = self._slots.get(number)
            if segment is not None:
                self._held = self._positioned(value_in(segment))
            self.expected_until = 0.0
            self._use(None)
            return segment is not None or number == NO_SLOT

    def end(self, ending: BaseException, keeps_value: bool) -> None:
        with self.lock:
            self._ending = ending
            if not keeps_value:
                self._held = 0, None
            self._use(None)

    def _positioned(self, value: Value | None) -> tuple[int, Value | None]:
        if value is None:
            return 0, None
        position = self._first_position + value.version
        self._last_position = max(self._last_position, position)
        return position, value

    def _use(self, page: Page | None) -> None:
        old, self.bell = self.bell, ThreadBell() if page is None else page
        self._page, self._slots = page, {}
        old.ring()
