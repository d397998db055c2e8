"""A call whose time is up goes on with a message that is arriving, while its sender keeps up.

Otherwise each poll would take only what fits in the ring or the socket.
"""

from time import monotonic

from msgxfer.protocol.operation import Operation
from msgxfer.runtime.driver import Driver

_OVERTIME_SECONDS = 0.05
# A sender keeps up if it brings so much in so long. For a slower one, the buffers are enough.
_LEAST_BYTES = 2**18
_CHECK_SECONDS = 5e-3
_NAP_SECONDS = 1e-3


class Overtime:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # The number of the message that the last poll left, and how much had come of it.
        self._left_at = -1, 0

    async def take_in(self, deadline: float) -> bool:
        """Returns whether the message became whole."""
        driver, reader = self._driver, self._driver.session.reader
        message = reader.current
        if message is None:
            return False
        await driver.reactor.turn()
        end = deadline + _OVERTIME_SECONDS
        if (message.number, message.filled) != self._left_at:
            filled, check_at = message.filled, monotonic() + _CHECK_SECONDS
            while reader.current is message and (now := monotonic()) < end:
                if now >= check_at:
                    if message.filled - filled < _LEAST_BYTES:
                        break
                    filled, check_at = message.filled, now + _CHECK_SECONDS
                # The reactor's callbacks do the reading.
                nap = Operation()
                nap.deadline = now + _NAP_SECONDS
                await driver.sleep(nap)
            self._left_at = message.number, message.filled
        return message.complete
