"""The blocking publisher and subscriber."""

from typing import Any, Self, TypeVar, Unpack

from msgxfer.codec.targets import target_in, target_on
from msgxfer.connection.address import AddressLike
from msgxfer.errors import EndpointClosed
from msgxfer.options import ConnectArguments, ListenArguments
from msgxfer.publishing.publisher import PublisherFace
from msgxfer.publishing.subscriber import SubscriberFace
from msgxfer.publishing.waits import Waits, run_blocking
from msgxfer.runtime.driver import TimedOut
from msgxfer.sink import Target
from msgxfer.sync.calls import deadline_of, timed_out
from msgxfer.sync.waiting import wait_elsewhere
from msgxfer.system.bells import Bell
from msgxfer.system.deadlines import seconds_until

_Out = TypeVar("_Out")


class _SubscriberWaits(Waits):
    async def rung(self, bell: Bell, rings: int, deadline: float) -> None:
        def has_rung(seconds: float) -> bool:
            bell.wait(rings, seconds)
            return bell.rings() != rings

        wait_elsewhere(has_rung, deadline)


_BLOCKING = _SubscriberWaits()


class Publisher(PublisherFace):
    """Listens for subscribers, with the options of `listen`, and gives each the newest value.

    Leaving `with` normally closes it. After an exception, subscribers get ConnectionLost.
    """

    def __init__(self, address: AddressLike, **options: Unpack[ListenArguments]) -> None:
        super().__init__(address, options)

    def publish(self, obj: object, *, timeout: float | None = None) -> None:
        """Take one copy of `obj` as the newest value, without waiting for any subscriber.

        Only a GPU can make it wait. If the call raises, the value before it stays the newest.
        """
        try:
            run_blocking(self._hub.publish(obj, Waits(deadline_of(timeout))))
        except TimedOut:
            raise timed_out("publish", timeout, "the GPU hadn't finished its work") from None

    def close(self, *, timeout: float | None = None) -> None:
        """Deliver the last value, and end. A timeout or Ctrl-C aborts."""
        hub, deadline = self._hub, deadline_of(timeout)
        if not hub.is_inherited:
            try:
                hub.begin_close()
                if not hub.thread.done.wait(seconds_until(deadline)):
                    raise timed_out("close", timeout, "a subscriber may lack the last value")
            finally:
                hub.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        elif not self._hub.is_inherited:
            self._hub.abort()


class Subscriber(SubscriberFace):
    """Connects to a publisher, with the options of `connect`. It works with `with`.

    With `retry_for`, it also waits that long for a new publisher whenever one has ended.
    """

    def __init__(
        self,
        address: AddressLike,
        *,
        timeout: float | None = None,
        **options: Unpack[ConnectArguments],
    ) -> None:
        deadline = deadline_of(timeout)
        super().__init__(address, options)
        try:
            if not run_blocking(self._feed.connected(_BLOCKING, deadline)):
                raise TimeoutError(
                    f"connecting to {self._feed.address} timed out after {timeout} s"
                )
        except BaseException:
            self.close()
            raise

    def recv(self, *, device: str | None = None, timeout: float | None = None) -> Any:
        """Return the newest value that this subscriber hasn't had. A timeout loses nothing."""
        return self._receive("recv", target_on(device), timeout)

    def recv_into(self, out: _Out, *, timeout: float | None = None) -> _Out:
        """Like `recv`, but fill `out`, as an endpoint's `recv_into` does.

        After a timeout `out` is as it was. A value that is there is copied whole, however large.
        """
        return self._receive("recv_into", target_in(out), timeout)  # type: ignore[no-any-return]

    def close(self, *, timeout: float | None = None) -> None:
        """End the subscription, which never has to wait. Waiting calls raise EndpointClosed."""
        deadline_of(timeout)
        feed = self._feed
        feed.close()
        if not (feed.is_inherited or feed.is_in_use()):
            feed.thread.finish()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except EndpointClosed:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _receive(self, call: str, target: Target, timeout: float | None) -> Any:
        try:
            return run_blocking(self._feed.receive(target, _BLOCKING, deadline_of(timeout)))
        except TimedOut:
            raise timed_out(call, timeout, f"{self._feed.address} has no new value") from None
