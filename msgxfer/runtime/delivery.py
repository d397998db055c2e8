"""A message that a receive has taken, on its way to the program."""

from functools import partial
from typing import Any

from msgxfer.errors import ProtocolError, SerializationError
from msgxfer.frames import attach_serialized, build
from msgxfer.protocol.call_tags import users_tag
from msgxfer.protocol.incoming import Incoming
from msgxfer.runtime.driver import Driver
from msgxfer.sink import Sink


class Delivery:
    """Until it is committed it can be put back, so an interruption costs no message."""

    tag: bytes
    label: int
    """A request's number, or the kind of an answer."""
    error: Exception | None
    """Set if the message couldn't be kept, in place of a sink."""
    sink: Sink | None
    _driver: Driver
    _number: int
    _value: Any

    def build(self, allow_pickle: bool, with_tag: bool) -> "Delivery":
        """Make the message, which needs no lock. One that can't be made here is consumed."""
        sink = self.sink
        if sink is None:
            error, self.error = self.error, None
            assert error is not None
            raise error
        try:
            value = build(sink, allow_pickle)
            self._value = (users_tag(self.tag), value) if with_tag else value
        except SerializationError as error:
            self._give_up(error, sink)
            raise
        except ProtocolError as error:
            self.sink = None
            self._driver.reactor.call_locked(partial(self._driver.fail, error))
            raise
        except BaseException:
            self.put_back()
            raise
        return self

    @property
    def committed(self) -> Any:
        """The message, for good.

        Python looks for signals after a call, but not after reading an attribute. So a handler that
        raises as the receive returns finds this still to be done.
        """
        return self.commit()

    def commit(self) -> Any:
        value, self._value, self.sink = self._value, None, None
        return value

    def put_back(self) -> None:
        if self.sink is not None:
            self._driver.reactor.call_locked(self._restore)

    def __del__(self) -> None:
        if self.sink is not None:
            self.put_back()

    def _give_up(self, error: SerializationError, sink: Sink) -> None:
        error.tag = users_tag(self.tag)
        attach_serialized(error, sink)
        self.sink = None

    def _restore(self) -> None:
        sink, self.sink, self._value = self.sink, None, None
        assert sink is not None
        session = self._driver.session
        message = Incoming(self._number, self.tag, self.label, 0, sink.plan.nbytes, None)
        message.set_whole(sink)
        (session.inbox if self.label < 0 else session.requests).restore(message)
        self._driver.schedule()


def new_delivery(
    driver: Driver, tag: bytes, label: int, number: int, sink: Sink | None
) -> Delivery:
    made = Delivery.__new__(Delivery)  # Compiled, this takes half the time of calling the class.
    made._driver, made.tag, made.label, made._number, made.sink = driver, tag, label, number, sink
    made.error = made._value = None
    return made
