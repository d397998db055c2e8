"""What an endpoint's receive awaits when its message isn't there yet.

Most such receives nap once, and then find the message first on the wire. A coroutine for each would
slow a server with many clients by 5%. So `Receiver.take` is started only for those that need more,
and this passes the task's steps on to it.
"""

import contextlib
from typing import Any

from msgxfer.protocol.inbox import Receive
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.receiver import Receiver


class Receiving:
    delivery: Delivery | None
    """Set once awaiting this has returned."""
    _receiver: Receiver
    _receive: Any
    _has_begun: bool
    _rest: Any

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> "Receiving":
        return self

    def __next__(self) -> Any:
        if self._rest is None:
            try:
                if self._has_begun:
                    self.delivery = self._receiver.after_nap(self._receive)
                else:
                    self._has_begun = True
                    if (nap := self._receiver.nap(self._receive)) is not None:
                        return next(nap)
            except BaseException as error:
                return self.throw(error)
        if self.delivery is None:
            awaited = self._step(None)
            if self.delivery is None:
                return awaited
        raise StopIteration

    def send(self, value: object) -> Any:
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if value is not None:
            error = value if isinstance(value, BaseException) else error(value)
        traceback = getattr(error, "__traceback__", None)
        try:
            awaited = self._step(error)
        except BaseException as raised:
            # A cancelled task keeps its error, and so all that its frames hold, this included.
            self._receive = self._rest = None
            if raised is error:
                raise error.with_traceback(traceback)  # noqa: B904
            raise
        finally:
            error = value = traceback = None  # They lead back to this frame.
        if self.delivery is None:
            return awaited
        raise StopIteration

    def close(self) -> None:
        with contextlib.suppress(GeneratorExit):
            self.throw(GeneratorExit())

    def _step(self, error: BaseException | None) -> Any:
        try:
            if self._rest is None:
                self._rest, error = self._receiver.take(self._receive, False, error), None
            return self._rest.send(None) if error is None else self._rest.throw(error)
        except StopIteration as end:
            self.delivery = end.value
            return None
        finally:
            error = None


def new_receiving(receiver: Receiver, receive: Receive) -> Receiving:
    made = Receiving.__new__(Receiving)  # Compiled, this is much quicker than calling the class.
    made._receiver, made._receive, made._has_begun = receiver, receive, False
    made.delivery = made._rest = None
    return made
