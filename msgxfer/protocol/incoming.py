"""One received message, and the memory that it is landing in."""

import threading
from collections.abc import Callable

from msgxfer.codec.landings import HostLanding
from msgxfer.errors import BufferMismatch, DeviceError
from msgxfer.gpu.landing import DeviceLanding
from msgxfer.payload import Landing, Plan, Target
from msgxfer.protocol.moves import Moved
from msgxfer.protocol.wire import Loan
from msgxfer.transfer import Transfer

# Up to this much is moved at once when a receive comes for a message that is half there.
_REDIRECT_BYTES = 4 * 2**20
# Made in advance, since a lack of memory is the usual reason to drop a payload.
_DISCARD = memoryview(bytearray(65536))


class Incoming:
    def __init__(self, number: int, tag: bytes, plan: Plan, cost: int) -> None:
        self.number = number
        self.tag = tag
        self.plan = plan
        self.cost = cost
        self.landing: Landing | None = None
        # What is filling the landing past `filled`, from other threads.
        self.loan: Loan | None = None
        self.filled = 0
        self.complete = False
        self.cancelled_copies = 0
        # Why the payload couldn't be kept. The rest of it is read and dropped.
        self.failure: Exception | None = None
        self._borrowed = self._is_moved = False

    def is_for(self, target: Target) -> bool:
        return self.landing is not None and self.landing.serves(target)

    def land_for(self, target: Target) -> Exception | None:
        """Land where `target` wants it, if that is cheap. Returns why it can never be done."""
        if self.failure is not None or self.complete or self.filled > _REDIRECT_BYTES:
            return None
        old = self.landing
        if self._is_moved or self.is_for(target):
            return None
        try:
            new = self.plan.land(target)
            if old is not None and self.filled:
                with Transfer(old.contents(), new) as transfer:
                    while not transfer.done and transfer.step():
                        pass
                if not transfer.done:
                    new.close()
                    return None
        except (BufferMismatch, DeviceError) as error:
            return error
        except MemoryError:
            return None
        self._replace(new, target.out is not None)
        return None

    def land_anywhere(self) -> None:
        if self.landing is None and self.failure is None:
            try:
                self.landing = self.plan.land(None)
            except MemoryError as error:
                self.fail(error)

    def land_moved(self, moved: Moved) -> None:
        self._is_moved = True
        if moved.failure is not None:
            self.fail(moved.failure)
            return
        try:
            self.landing = self.plan.land_around(moved.frames)
        except MemoryError as error:
            self.fail(error)

    def window(self, retry: Callable[[], None]) -> memoryview | None:
        """The place for the next bytes. None means that `retry` must be awaited."""
        self.land_anywhere()
        landing = self.landing
        if landing is not None:
            try:
                window = landing.window()
                if window is None:
                    landing.notify(retry)
                return window
            except Exception as error:
                self.fail(error)
        return _DISCARD

    def advance(self, count: int, on_device: bool) -> None:
        """Note that `count` more bytes have come, into the landing's last window."""
        if self.landing is not None:
            try:
                if on_device and isinstance(self.landing, DeviceLanding):
                    self.landing.advance_device()
                else:
                    self.landing.advance(count)
            except Exception as error:
                self.fail(error)
        self.filled += count

    def lasting_landing(self) -> Landing | None:
        """The landing, if a late write to its window would harm nothing even once it is closed."""
        is_own = not self._borrowed and isinstance(self.landing, HostLanding)
        return self.landing if is_own else None

    def leave_out(self) -> None:
        """Save what has landed in a caller's `out`, which must not be touched again."""
        old = self.landing
        if not self._borrowed or old is None:
            return
        try:
            new = self.plan.land(None)
            with Transfer(old.contents(), new) as transfer:
                while not transfer.done:
                    if not transfer.step():
                        possible = threading.Event()
                        transfer.notify(possible.set)
                        possible.wait()
        except (MemoryError, DeviceError) as error:
            self.fail(error)
        else:
            self._replace(new, False)

    def fail(self, error: Exception) -> None:
        self.failure = error
        self.discard()

    def discard(self) -> None:
        self._replace(None, False)

    def _replace(self, landing: Landing | None, borrowed: bool) -> None:
        if self.loan is not None:
            self.loan.close()
        if self.landing is not None:
            self.landing.close()
        self.landing = landing
        self._borrowed = borrowed
